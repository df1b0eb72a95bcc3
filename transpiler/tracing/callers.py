"""Tells the user's code, which includes model libraries, from Paddle's, Python's and ours."""

import functools
import os
import sys
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any

from transpiler.frontend.attributes import short_path

_NOT_THE_USERS = frozenset(("paddle", "numpy", "transpiler", "passes", *sys.stdlib_module_names))


@functools.cache
def is_users_module(name: str) -> bool:
    package = name.partition(".")[0]
    if package in sys.stdlib_module_names:  # a script may have such a name too, like `code`
        file = getattr(sys.modules.get(package), "__file__", None)
        return file is not None and not file.startswith(os.path.dirname(os.__file__))
    return package not in _NOT_THE_USERS


def is_users_class(kind: Any) -> bool:
    """Or function. One that `exec` or `type` has made may have no module."""
    module = getattr(kind, "__module__", None)
    return is_users_module(module if isinstance(module, str) else "")


def is_users(frame: FrameType) -> bool:
    is_ours = frame.f_code.co_name == "_detour"  # which runs in a function of the user's
    return not is_ours and is_users_module(frame.f_globals.get("__name__") or "")


def users_line(frames: Iterable[tuple[FrameType, int]] | None = None) -> str | None:
    """The first of the frames that is the user's, as "train.py:41". By default, the caller."""
    if frames is None:
        frames = traceback.walk_stack(sys._getframe())
    for frame, line in frames:
        if is_users(frame):
            return f"{short_path(frame.f_code.co_filename)}:{line}"
    return None
