"""Finds the process's accelerator."""

from __future__ import annotations

from functools import cache

from passes.errors import TranspileError
from transpiler.devices.base import Accelerator
from transpiler.devices.kinds import Cpu


@cache
def accelerator(name: str | None = None) -> Accelerator:
    """The device that this process trains on or, given a name, that kind of device."""
    if name is None:
        return accelerator("cpu")
    if name != "cpu":
        raise TranspileError(f"There is no {name!r} device here.")
    return Cpu()
