"""Lays tensors out for a device's all-gather and reduce-scatter, which need equal parts."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from transpiler.bindings import device_memory as memory
from transpiler.comm.group import Parts, Tensor

_PACK_UP_TO_BYTES = 1 << 20  # a larger tensor is worth a call of its own, with no copy


def batches(tensors: Sequence[Parts]) -> list[list[Parts]]:
    """The tensors that share each call. Those that have no elements need none."""
    large, small = [], dict[int, list[Parts]]()
    for each in tensors:
        dtype, _ = signature = memory.signature(each.tensor)
        if memory.byte_count(signature) > _PACK_UP_TO_BYTES:
            large.append([each])
        elif sum(each.counts):
            small.setdefault(dtype, []).append(each)
    return [*large, *small.values()]


class EvenParts:
    """`whole` has a row for each rank, with that rank's part of every tensor, padded with zeros."""

    def __init__(self, tensors: Sequence[Parts], own: int, place: Any) -> None:
        self._tensors, self._own, self._place = tensors, own, place
        self._ranks, self._widths = len(tensors[0].counts), [max(each.counts) for each in tensors]
        padded = [self._padded(each) for each in tensors]
        if len(padded) == 1:
            self.whole = memory.reshaped(padded[0], [self._ranks * self._widths[0]])
        else:
            joined = memory.join_columns(padded, self._ranks, place)
            self.whole = memory.reshaped(joined, [joined._numel()])

    def row_of(self, whole: Tensor) -> Tensor:
        """This rank's, in `self.whole` or in a converted copy of it."""
        width = sum(self._widths)
        return memory.elements(whole, self._own * width, (self._own + 1) * width)

    def unpack_all(self) -> None:
        matrices = [self.whole]
        if len(self._tensors) > 1:
            matrices = memory.split_columns(self.whole, self._widths, self._place)
        for each, matrix, width in zip(self._tensors, matrices, self._widths):
            for start, row, count in _runs(each.counts):
                _copy(each.tensor, start, matrix, row * width, count)

    def unpack_own(self, row: Tensor) -> None:
        for each, offset in zip(self._tensors, accumulate(self._widths, initial=0)):
            _copy(each.tensor, sum(each.counts[: self._own]), row, offset, each.counts[self._own])

    def _padded(self, each: Parts) -> Tensor:
        width = max(each.counts)
        if min(each.counts) == width:
            return each.tensor
        dtype, _ = memory.signature(each.tensor)
        matrix = memory.zeros((dtype, [self._ranks, width]), self._place)
        for start, row, count in _runs(each.counts):
            _copy(matrix, row * width, each.tensor, start, count)
        return matrix


def _runs(counts: Sequence[int]) -> list[tuple[int, int, int]]:
    """The start, the first rank and the size of each run of parts with no padding between them."""
    runs, width = list[tuple[int, int, int]](), max(counts)
    for rank, (start, count) in enumerate(zip(accumulate(counts, initial=0), counts)):
        if rank and counts[rank - 1] == width:
            runs[-1] = *runs[-1][:2], runs[-1][2] + count
        else:
            runs.append((start, rank, count))
    return runs


def _copy(target: Tensor, at: int, source: Tensor, start: int, count: int) -> None:
    if count:
        into = memory.elements(target, at, at + count)
        memory.copy_into(into, memory.elements(source, start, start + count))
