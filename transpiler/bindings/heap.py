"""Keeps what lasts out of the part of glibc's heap that a step's tensors use.

Paddle aligns each tensor to a page, which leaves a gap before it. Small objects settle in those
gaps, and if they last, the holes of dead tensors never join. Each is then too small for another
tensor of its own size, for which glibc wants a page to spare.
"""

import contextlib
import ctypes
import os
from collections.abc import Iterator

_M_MMAP_THRESHOLD = -3
_USUAL_THRESHOLD = 128 << 10


@contextlib.contextmanager
def tensors_apart() -> Iterator[None]:
    """For building executors while tensors are alive. Those get mappings, which is slower.

    glibc cannot be asked for its threshold, so this needs the one that `transpiler run` sets.
    """
    libc, threshold = ctypes.CDLL(None), os.environ.get("MALLOC_MMAP_THRESHOLD_", "")
    if not (threshold.isdecimal() and hasattr(libc, "malloc_trim")):
        yield
        return
    libc.mallopt(_M_MMAP_THRESHOLD, min(int(threshold), _USUAL_THRESHOLD))
    try:
        yield
    finally:
        libc.mallopt(_M_MMAP_THRESHOLD, int(threshold))
