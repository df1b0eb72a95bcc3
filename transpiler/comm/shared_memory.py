"""Reduces through memory that one host's ranks share, which is far quicker than their sockets."""

from __future__ import annotations

import contextlib
import mmap
import os
import secrets
from collections.abc import Callable
from typing import Any

import numpy as np

MOST_BYTES = 8 << 20
Meet = Callable[[Any], list[Any]]  # an all-gather among the ring's ranks


class SharedSlots:
    """Each rank writes to its own two slots in turn, and reads everyone's.

    One meeting for each call is enough: whoever comes to the next has finished reading.
    """

    def __init__(self, buffers: list[mmap.mmap], own: int) -> None:
        self._buffers, self._own, self._calls = buffers, own, 0

    @staticmethod
    def among(meet: Meet, own: int) -> SharedSlots | None:
        """None on all ranks unless each can open the others' memory."""
        name, buffers = f"transpiler-{secrets.token_hex(8)}", []
        with os.fdopen(os.memfd_create(name), "r+b") as file:
            file.truncate(2 * MOST_BYTES)
            offers = meet([f"/proc/{os.getpid()}/fd/{file.fileno()}", name])
            with contextlib.suppress(OSError):
                if all(theirs in os.readlink(path) for path, theirs in offers):
                    buffers = [_mapped(path) for path, _ in offers]
            return SharedSlots(buffers, own) if all(meet(bool(buffers))) else None

    def all_reduce(self, values: np.ndarray, op: str, meet: Meet) -> None:
        """All ranks add in the same order, and so get the same bits."""
        offset = self._calls % 2 * MOST_BYTES
        slots = [np.frombuffer(each, values.dtype, values.size, offset) for each in self._buffers]
        slots[self._own][:] = values
        meet(None)
        self._calls += 1
        total, *others = slots
        for slot in others:
            total = (np.add if op == "sum" else np.maximum)(total, slot, out=values)


def _mapped(path: str) -> mmap.mmap:
    with open(path, "r+b") as file:
        return mmap.mmap(file.fileno(), 0)
