"""Keeps what is saved, and what a skipped step leaves behind, to whole steps."""

import contextlib
from collections.abc import Collection, Iterator

import numpy as np

from passes import progress
from passes.errors import CheckpointError
from transpiler.bindings import device_memory, tensors
from transpiler.bindings.arrays import widened
from transpiler.bindings.tensors import Tensor
from transpiler.runtime.interpreter import Interpreter

USE_STOP_REQUESTED = "To save on a signal, ask world().stop_requested() between steps."

_running: list[str] = []  # of the process, since all its pipelines share the channels


@contextlib.contextmanager
def running(call: str) -> Iterator[None]:
    """Marks a call that a signal handler or another thread must not cut in on."""
    _running.append(call)
    try:
        yield
    finally:
        _running.remove(call)


@contextlib.contextmanager
def between_steps(call: str) -> Iterator[None]:
    """Refuses without a word to the other ranks, which are waiting for this one elsewhere."""
    for other in _running:
        raise CheckpointError(
            f"{call} was called in the middle of {other}, from a signal handler or another "
            f"thread. {USE_STOP_REQUESTED}"
        )
    with running(call), progress.doing(call):
        yield


@contextlib.contextmanager
def undone_on_overflow(
    interpreter: Interpreter, names: Collection[str], found_inf: str | None, updates: bool
) -> Iterator[None]:
    """Under AMP, puts back the state that the forward pass changed if the step overflows.

    Gradient merge looks for an overflow only on a step that `updates`, too late to undo the
    earlier ones. So on those the state itself is looked at.
    """
    scope = interpreter.scope
    held = {name: tensors.find(scope, name) for name in names} if found_inf else {}
    pairs = [(each, device_memory.copy_of(each)) for each in held.values() if each is not None]
    yield
    if not pairs:
        return
    interpreter.host.drain()
    if updates:
        overflowed = bool(tensors.to_array(interpreter.values[found_inf or ""]).any())
    else:
        overflowed = any(_non_finite(now) > _non_finite(before) for now, before in pairs)
    if overflowed:
        for now, before in pairs:
            device_memory.copy_into(now, before)
        interpreter.device.synchronize()  # before the copies are freed


def _non_finite(tensor: Tensor) -> int:
    return int(np.count_nonzero(~np.isfinite(widened(tensors.to_array(tensor)))))
