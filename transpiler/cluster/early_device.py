"""Gives a rank its device before the script builds its Layer, which Paddle would put on device 0.

It waits for the script to import Paddle, so that a launcher's own process never does.
"""

import contextlib
import importlib.abc
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from typing import Any

from passes.errors import TranspileError
from transpiler.cluster.environment import NARROWED, detect
from transpiler.device_numbers import device_index, selection_variable


def select_with_paddle() -> None:
    """Whatever is wrong with the rank's variables is raised later, when it joins its job."""
    with contextlib.suppress(TranspileError):
        member = detect()
        if member.size == 1 or member.local_is_guess:
            return
        if "paddle" in sys.modules:
            _select(sys.modules["paddle"], member.local_rank)
        else:
            sys.meta_path.insert(0, _AfterPaddle(member.local_rank))


def _select(paddle: Any, local_rank: int) -> None:
    kind = paddle.get_device().partition(":")[0]
    if kind == "cpu" or os.environ.get("TRANSPILER_DEVICE", "").strip().lower() == "cpu":
        return
    count = sum(each.startswith(f"{kind}:") for each in paddle.device.get_available_device())
    with contextlib.suppress(TranspileError):
        index = device_index(kind, count, local_rank)
        # A later `paddle.set_device("gpu")` goes by the variable.
        os.environ[selection_variable(kind)], os.environ[NARROWED] = str(index), "1"
        paddle.set_device(f"{kind}:{index}")


class _AfterPaddle(importlib.abc.MetaPathFinder):
    def __init__(self, local_rank: int) -> None:
        self._local_rank, self._is_looking = local_rank, False

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != "paddle" or self._is_looking:
            return None
        self._is_looking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_looking = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_select(module: Any) -> None:
            execute(module)
            _select(module, self._local_rank)

        vars(spec.loader)["exec_module"] = execute_and_select
        return spec
