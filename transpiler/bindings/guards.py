"""Makes `device_guard` leave a mark on PIR ops, which Paddle itself does not."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

from paddle.base.libpaddle import pir

from passes.errors import TranspileError
from passes.ir import EVERYWHERE
from transpiler.bindings.patching import Plain

# The mark is the op's chunk id, which survives cloning, and which nothing else reads
# outside Paddle's auto-parallel mode.
_UNMARKED, _ALL = -1, 2**30


def stage_of(chunk_id: int | None) -> int | None:
    if chunk_id is None or chunk_id == _UNMARKED:
        return None
    return EVERYWHERE if chunk_id == _ALL else chunk_id


def chunk_id_of(device: str | None) -> int:
    """The mark for a device as `device_guard` takes it, such as "gpu:1"."""
    index = (device or "").partition(":")[2]
    if not index:
        return _UNMARKED
    if index == "all":
        return _ALL
    if not index.isdecimal() or int(index) >= _ALL:
        raise TranspileError(
            f'device_guard("{device}") names no stage. Use "gpu:0", "gpu:1", ... or "gpu:all".'
        )
    return int(index)


@contextlib.contextmanager
def unmarked() -> Iterator[None]:
    mark = pir.get_chunk_id()
    pir.set_chunk_id(_UNMARKED)
    try:
        yield
    finally:
        pir.set_chunk_id(mark)


def built_before_install(program: Any) -> list[Any]:
    """The ops that no guard could mark. A program that was loaded with its marks has none."""
    first_seen = first_op_id()
    early = [op for op in program.global_block().ops if op.id() < first_seen]
    return early if all(op.chunk_id == _UNMARKED for op in early) else []


@functools.cache
def first_op_id() -> int:
    """As of the first call: op ids grow with time, and an empty program's module takes one."""
    program = pir.Program()
    return int(program.global_block().parent_op.id())


def switch_device(plain: Plain, device: str | None) -> Any:
    """Paddle's own guards, such as that of `to_tensor`, name a real device and no stage."""
    frame = sys._getframe(3)  # the `__enter__` or `__exit__` of the guard
    user = frame.f_back.f_globals.get("__name__", "") if frame.f_back else ""
    if user.partition(".")[0] != "paddle":
        pir.set_chunk_id(chunk_id_of(device))
    return plain(device)


def build_unmarked(plain: Plain, *args: Any, **kwargs: Any) -> Any:
    with unmarked():
        return plain(*args, **kwargs)
