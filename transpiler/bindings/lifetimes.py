"""When Paddle's objects end: with their owner, and never in a forked child.

Executors and process groups have threads, which a fork does not copy. A child that destroys one
aborts, hangs, or takes its parent's connections apart.
"""

import atexit
import contextlib
import ctypes
import gc
import io
import os
import weakref
from collections.abc import Callable
from typing import Any

import paddle

from transpiler.bindings.patching import Plain

_collector_was_on: list[bool] = []  # for each fork that is under way


def leak(thing: object) -> None:
    """Python never frees it, not even at exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


def free_with(owner: object, free: Callable[..., None], *things: Any) -> None:
    """Calls `free(*things)` once the owner is unreachable, unless this is a child or the exit."""
    maker = os.getpid()

    def free_unless_inherited() -> None:
        if os.getpid() == maker:
            free(*things)
        else:
            leak(things)

    weakref.finalize(owner, free_unless_inherited).atexit = False


def scope_for(owner: object) -> Any:
    """A new scope, whose tensors go when the owner does. Paddle keeps each scope for ever."""
    scope = paddle.static.Scope()
    free_with(owner, erase_variables, scope)
    return scope


def erase_variables(scope: Any) -> None:
    scope.erase(scope.local_var_names())


def own_arguments(plain: Plain, owner: Any) -> Any:
    """Copies a block's arguments, because Paddle's objects for them point into the block.

    If one outlives it, pybind gives that object out again for the next value at its address.
    """
    return paddle.utils.map_structure(paddle.pir.Value, plain(owner))


def exit_without_destructors() -> None:
    """For a child's exit hook: the rest of its exit spares what it inherited."""
    atexit._clear()  # Paddle's hooks, which would come next
    gc.unfreeze()
    for each in gc.get_objects():
        if issubclass(type(each), paddle.static.Executor):  # the script's, with plain programs
            leak(each)
        elif issubclass(type(each), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):  # closed
                each.flush()  # nothing will close it
    gc.freeze()
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)  # gets the code, and runs before the destructors of C++


def _pause_collector() -> None:
    _collector_was_on.append(gc.isenabled())
    gc.disable()


def _resume_collector() -> None:
    if _collector_was_on.pop():
        gc.enable()


def _spare_inherited_garbage() -> None:
    gc.freeze()
    _resume_collector()


os.register_at_fork(
    before=_pause_collector,
    after_in_parent=_resume_collector,
    after_in_child=_spare_inherited_garbage,
)
