"""The kinds of device that Paddle itself knows."""

from __future__ import annotations

from typing import Any

import paddle

from transpiler.devices.base import Accelerator


class Cpu(Accelerator):
    """The host. All ranks of a machine share it, and its work is done when a call returns."""

    name = "cpu"
    backend = "gloo"

    def place_of(self, index: int) -> Any:
        return paddle.CPUPlace()

    @property
    def count(self) -> int:
        return 1

    def synchronize(self) -> None:
        pass


class CustomDevice(Accelerator):
    """A device that a Paddle plug-in provides."""

    backend = "xccl"

    def place_of(self, index: int) -> Any:
        return paddle.CustomPlace(self.name, index)
