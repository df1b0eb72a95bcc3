"""Stops a script that the command line runs, if it is about to train without a pipeline."""

import sys
import traceback
from typing import Any

import paddle

from transpiler.bindings.patching import Plain


class PlainTraining(BaseException):
    """Not an Exception, so that it passes through the script's own handlers."""


def minimize(calls: list[str], plain: Plain, *args: Any, **kwargs: Any) -> Any:
    """Adds the line to `calls`, if the script calls Paddle's own minimize."""
    callers = (
        (frame.f_globals.get("__name__", ""), f"{frame.f_code.co_filename}:{line}")
        for frame, line in traceback.walk_stack(sys._getframe(2))
    )
    module, place = next(each for each in callers if not each[0].startswith("paddle."))
    if not module.startswith("transpiler."):
        calls.append(place)
        if paddle.in_dynamic_mode():
            raise PlainTraining
    return plain(*args, **kwargs)


def run(calls: list[str], plain: Plain, *args: Any, **kwargs: Any) -> Any:
    if calls:
        raise PlainTraining
    return plain(*args, **kwargs)
