"""Memory that one host's ranks share, which is far quicker than their sockets, and collectives."""

from __future__ import annotations

import itertools
import mmap
import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

SLOT_BYTES = 2 << 20  # more takes several turns, each of which stays in the cache
_ALIGNMENT = 64
Meet = Callable[[Any], list[Any]]  # an all-gather among the ring's ranks
Barrier = Callable[[], None]  # returns once they have all come to it


class SharedSlots:
    """Each rank writes to its own two slots in turn, and reads everyone's.

    One meeting for each turn is enough: whoever comes to the next has finished reading.
    """

    def __init__(self, buffers: list[mmap.mmap], own: int) -> None:
        self._buffers, self._own, self._turn = buffers, own, 0

    @staticmethod
    def among(meet: Meet, own: int) -> SharedSlots | None:
        """None on all ranks unless each can open the others' memory."""
        with os.fdopen(os.memfd_create("transpiler"), "r+b") as file:
            file.truncate(2 * SLOT_BYTES)
            opened = opened_by_all(meet, [file.fileno()])
        if opened is None:
            return None
        buffers = [mmap.mmap(theirs, 0) for (theirs,) in opened]
        for (theirs,) in opened:
            os.close(theirs)
        return SharedSlots(buffers, own)

    def all_reduce(self, values: np.ndarray, op: str, barrier: Barrier) -> None:
        """All ranks add in the same order, and so get the same bits."""
        for part, slots in self._turns(values):
            slots[self._own][:] = part
            barrier()
            total, *others = slots
            for slot in others:
                total = (np.add if op == "sum" else np.maximum)(total, slot, out=part)

    def broadcast(self, values: np.ndarray, root: int, barrier: Barrier) -> None:
        for part, slots in self._turns(values):
            if self._own == root:
                slots[root][:] = part
            barrier()
            if self._own != root:
                part[:] = slots[root]

    @property
    def lane_bytes(self) -> int:
        """The most that one turn of `all_to_all` carries from one rank to another."""
        return SLOT_BYTES // (len(self._buffers) - 1) // _ALIGNMENT * _ALIGNMENT

    def all_to_all(
        self, sent: Sequence[Sequence[np.ndarray]], sizes: Sequence[int], barrier: Barrier
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Yields the `sizes[rank]` bytes that each other rank has for this one, in its own slot."""
        others = [rank for rank in range(len(self._buffers)) if rank != self._own]
        for rank in others:
            if sent[rank]:
                size = sum(piece.size for piece in sent[rank])
                np.concatenate(sent[rank], out=self._lane(self._own, rank, size))
        barrier()
        arrived = [(rank, self._lane(rank, self._own, sizes[rank])) for rank in others]
        self._turn ^= 1
        return iter(arrived)

    def _lane(self, source: int, target: int, size: int) -> np.ndarray:
        offset = self._turn * SLOT_BYTES + (target - (target > source)) * self.lane_bytes
        return np.frombuffer(self._buffers[source], np.uint8, size, offset)

    def _turns(self, values: np.ndarray) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
        """Parts of the values, each with all ranks' slots for it."""
        step = SLOT_BYTES // values.itemsize
        for start in range(0, values.size, step):
            part, offset = values[start : start + step], self._turn * SLOT_BYTES
            yield part, [np.frombuffer(b, part.dtype, part.size, offset) for b in self._buffers]
            self._turn ^= 1


def opened_by_all(meet: Meet, files: Sequence[int]) -> list[list[int]] | None:
    """Each rank's files, opened anew and not to block. None on all unless all can open them."""
    is_wanted = os.environ.get("TRANSPILER_SHARED_MEMORY", "1") != "0"
    opened: list[list[int]] = []
    # Another host, or container, may have a process of the same number.
    with os.fdopen(os.memfd_create(name := f"transpiler-{secrets.token_hex(8)}")) as proof:
        offers = meet([f"/proc/{os.getpid()}/fd", name, proof.fileno(), list(files)])
        try:
            is_open = is_wanted and all(n in os.readlink(f"{at}/{fd}") for at, n, fd, _ in offers)
            if is_open:
                for folder, _, _, theirs in offers:
                    opened.append([])
                    for each in theirs:
                        opened[-1].append(os.open(f"{folder}/{each}", os.O_RDWR | os.O_NONBLOCK))
        except OSError:
            is_open = False
        if all(meet(is_open)):
            return opened
    for each in itertools.chain.from_iterable(opened):
        os.close(each)
    return None
