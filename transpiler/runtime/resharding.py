"""The host's ops that change a value's placement on an axis."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import paddle

from passes.ops.inserted import axis_of
from passes.sharding import Ranges, Rows, Shard
from transpiler.bindings import device_memory as memory
from transpiler.bindings.tensors import Tensor
from transpiler.comm.group import Parts
from transpiler.runtime.host_ops import HOST_OPS, Host

_FEW_ROWS = 8  # each costs a collective about as much as to copy 100 KiB


@dataclass(frozen=True)
class Cut:
    """How an axis cuts a tensor of this shape. Collectives need the parts one after another."""

    shape: tuple[int, ...]
    dim: int
    ranges: tuple[Ranges, ...]  # those of each rank, in a period that repeats along the dim
    index: int  # of this rank

    @functools.cached_property
    def counts(self) -> list[int]:
        return [math.prod(self.shape_of(part)) for part in range(len(self.ranges))]

    @functools.cached_property
    def is_contiguous(self) -> bool:
        """Whether the parts are one after another in the tensor as it is."""
        return not sum(self.counts) or self._rows * len(self.ranges[0]) == 1

    def shape_of(self, part: int) -> tuple[int, ...]:
        periods = self.shape[self.dim] // (self._period or 1)
        size = periods * sum(stop - start for start, stop in self.ranges[part])
        return (*self.shape[: self.dim], size, *self.shape[self.dim + 1 :])

    def as_rows(self, whole: Tensor, place: Any) -> list[Parts]:
        """Views whose parts are one after another, if the host can do with a few of those."""
        is_simple = len(self.ranges[0]) == 1 and all(self.counts) and self._rows <= _FEW_ROWS
        if self.is_contiguous or not (is_simple and isinstance(place, paddle.CPUPlace)):
            return []
        counts = [count // self._rows for count in self.counts]
        matrix = memory.reshaped(whole, [self._rows, sum(counts)])
        return [Parts(memory.row_of(matrix, row), counts) for row in range(self._rows)]

    def own_columns(self, whole: Tensor) -> np.ndarray:
        """This rank's part, in the same memory, of a tensor that can be had `as_rows`."""
        start, count = sum(self.counts[: self.index]) // self._rows, self.counts[self.index]
        return memory.as_matrix(whole, self._rows)[:, start : start + count // self._rows]

    def by_rank(self, whole: Tensor, place: Any) -> Tensor:
        if self.is_contiguous:
            return whole
        blocks = [each for each in self._blocks if each[1]]
        columns = memory.split_columns(whole, [width for _, width in blocks], place)
        own: dict[int, list[Tensor]] = {}
        for (part, _), column in zip(blocks, columns):
            own.setdefault(part, []).append(column)
        parts = [memory.join_columns(own[part], self._rows, place) for part in sorted(own)]
        return memory.join_columns(parts, 1, place)

    def whole(self, by_rank: Tensor, place: Any) -> Tensor:
        """The reverse."""
        if self.is_contiguous:
            return memory.reshaped(by_rank, self.shape)
        blocks, columns = [each for each in self._blocks if each[1]], {}
        for part in {part for part, _ in blocks}:
            widths = [width for own, width in blocks if own == part]
            columns[part] = memory.split_columns(self._run(by_rank, part), widths, place)
        ordered = [columns[part].pop(0) for part, _ in blocks]
        return memory.reshaped(memory.join_columns(ordered, self._rows, place), self.shape)

    def own_part(self, by_rank: Tensor, place: Any) -> Tensor:
        """In the same memory. Zeros stand in for an empty part, as `Program.types_on` has it."""
        shape = list(self.shape_of(self.index))
        if self.counts[self.index]:
            return memory.reshaped(self._run(by_rank, self.index), shape)
        if self.shape[self.dim]:
            shape[self.dim] = shape[self.dim] or 1
        return memory.zeros((memory.signature(by_rank)[0], shape), place)

    def put(self, by_rank: Tensor, own: Tensor) -> None:
        if count := self.counts[self.index]:
            memory.copy_into(self._run(by_rank, self.index), memory.reshaped(own, [count]))

    @functools.cached_property
    def _period(self) -> int:
        return self.ranges[-1][-1][1]

    @property
    def _rows(self) -> int:
        """Taken for a matrix, the tensor has this many rows, with one period in each."""
        return math.prod(self.shape[: self.dim + 1]) // self._period

    @functools.cached_property
    def _blocks(self) -> list[tuple[int, int]]:
        """The part that each block of that matrix's columns goes to, and its width."""
        inner = math.prod(self.shape[self.dim + 1 :])
        ranges = [(*each, part) for part, own in enumerate(self.ranges) for each in own]
        return [(part, (stop - start) * inner) for start, stop, part in sorted(ranges)]

    def _run(self, by_rank: Tensor, part: int) -> Tensor:
        start = sum(self.counts[:part])
        return memory.elements(by_rank, start, start + self.counts[part])


@functools.lru_cache(maxsize=4096)
def _cut(shard: Shard, shape: tuple[int, ...], index: int) -> Cut:
    shard = shard.over(shape[shard.dim])
    return Cut(shape, shard.dim, tuple(map(shard.ranges, range(shard.parts))), index)


def _cut_by_rows(host: Host, dim: int, shape: tuple[int, ...]) -> Cut:
    rows = host.context.replica_rows
    edges = [each * shape[dim] // sum(rows) for each in accumulate(rows, initial=0)]
    return Cut(shape, dim, tuple((each,) for each in pairwise(edges)), host.at.data)


def _placement_of(host: Host, name: str) -> tuple[Shard | Rows, int]:
    axis = axis_of(host.op) or ""
    sharding, index = host.shardings[name], getattr(host.at, axis)
    placement = sharding.on(axis)
    if isinstance(placement, Rows):
        return placement, index
    assert isinstance(placement, Shard)
    shard = sharding.at(host.at, host.context.lengths).on(axis) if placement.length else placement
    assert isinstance(shard, Shard)
    return shard, index % shard.parts


def _is_of_tokens(host: Host, name: str) -> bool:
    placement, _ = _placement_of(host, name)
    return isinstance(placement, Shard) and bool(placement.length)


def _cut_of_whole(host: Host, shape: Sequence[int], part_name: str) -> Cut:
    placement, index = _placement_of(host, part_name)
    if isinstance(placement, Rows):
        return _cut_by_rows(host, placement.dim, tuple(shape))
    return _cut(placement, tuple(shape), index)


def _cut_of_part(host: Host, part: Tensor, part_name: str, whole_name: str) -> Cut:
    (placement, index), shape = _placement_of(host, part_name), part.shape()
    own, declared = shape[placement.dim], host.types[whole_name].shape[placement.dim]
    if isinstance(placement, Rows):
        rows = host.context.replica_rows
        shape[placement.dim] = own // rows[index] * sum(rows)
    elif placement.length:
        shape[placement.dim] = (
            own // placement.local_size(index, placement.period) * placement.period
        )
    else:
        shape[placement.dim] = declared if declared >= 0 else own * placement.parts
    return _cut_of_whole(host, shape, part_name)


def _cuts_of(host: Host, wholes: Sequence[Tensor]) -> list[Cut]:
    return [_cut_of_whole(host, x.shape(), name) for x, name in zip(wholes, host.op.outputs)]


@HOST_OPS.add
def cut_rows(host: Host, x: Tensor) -> list[Tensor]:
    (view,) = view_shards(host, x, axis="data")
    return [memory.copy_of(view) if view._numel() else view]


@HOST_OPS.add
def reshard(host: Host, x: Tensor, *, axis: str, partial: bool, tokens: bool) -> list[Tensor]:
    place = host.device.place
    if not partial:
        (cut,) = _cuts_of(host, [x := memory.on_place(x, place)])
        own = cut.own_part(cut.by_rank(x, place), place)
        return [memory.copy_of(own)]  # a view would keep all tokens
    cut = _cut_of_part(host, x, *host.op.inputs, *host.op.outputs)
    cut.put(padded := memory.zeros((memory.signature(x)[0], cut.shape), place), x)
    return [cut.whole(padded, place)]


@HOST_OPS.add
def view_shards(host: Host, *wholes: Tensor, axis: str) -> list[Tensor]:
    cuts = _cuts_of(host, wholes)
    place = host.device.place
    return [cut.own_part(cut.by_rank(whole, place), place) for cut, whole in zip(cuts, wholes)]


@HOST_OPS.add
def reduce_scatter(host: Host, *wholes: Tensor, ring_id: int, wire_dtype: str) -> list[Tensor]:
    cuts = _cuts_of(host, wholes)
    place = host.device.place
    if len(cuts) == 1 and (rows := cuts[0].as_rows(wholes[0], place)):
        host.groups[ring_id].reduce_scatter(rows, host.context.task, wire_dtype)
        own = memory.empty((memory.signature(wholes[0])[0], cuts[0].shape_of(cuts[0].index)), place)
        memory.as_matrix(own, len(rows))[...] = cuts[0].own_columns(wholes[0])
        return [own]
    sent = [Parts(cut.by_rank(whole, place), cut.counts) for cut, whole in zip(cuts, wholes)]
    host.await_kernels()
    host.groups[ring_id].reduce_scatter(sent, host.context.task, wire_dtype)
    parts = [cut.own_part(each.tensor, place) for cut, each in zip(cuts, sent)]
    if not _is_of_tokens(host, host.op.outputs[0]):
        return parts
    host.groups[ring_id].wait(host.context.task)
    return [memory.copy_of(each) for each in parts]  # which may be kept for the backward pass


@HOST_OPS.add
def all_gather(host: Host, *parts: Tensor, ring_id: int) -> list[Tensor]:
    return _gathered(host, parts, [None] * len(parts), ring_id)


@HOST_OPS.add
def all_gather_into(host: Host, *tensors: Tensor, ring_id: int) -> None:
    wholes, parts = tensors[: len(tensors) // 2], tensors[len(tensors) // 2 :]
    for whole, gathered in zip(wholes, _gathered(host, parts, wholes, ring_id)):
        memory.copy_into(whole, gathered)


def _gathered(
    host: Host, parts: Sequence[Tensor], targets: Sequence[Tensor | None], ring_id: int
) -> list[Tensor]:
    """In the targets' own memory, where the parts are contiguous in it."""
    names, place = host.op.inputs[-len(parts) :], host.device.place
    cuts = [_cut_of_part(host, *each) for each in zip(parts, names, host.op.outputs)]
    if len(cuts) == 1 and targets[0] is None and not cuts[0].is_contiguous:
        whole = memory.empty((memory.signature(parts[0])[0], cuts[0].shape), place)
        if rows := cuts[0].as_rows(whole, place):
            cuts[0].own_columns(whole)[...] = memory.as_matrix(parts[0], len(rows))
            host.groups[ring_id].all_gather(rows, host.context.task)
            return [whole]
    buffers = []
    for cut, part, buffer in zip(cuts, parts, targets):
        if buffer is None or not cut.is_contiguous:
            buffer = memory.empty((memory.signature(part)[0], cut.shape), place)
        cut.put(buffer, part)
        buffers.append(Parts(buffer, cut.counts))
    host.await_kernels()
    host.groups[ring_id].all_gather(buffers, host.context.task)
    if not all(cut.is_contiguous for cut in cuts):
        host.groups[ring_id].wait(host.context.task)
    return [cut.whole(each.tensor, place) for cut, each in zip(cuts, buffers)]


@HOST_OPS.add
def all_to_all(host: Host, x: Tensor, *, ring_id: int) -> list[Tensor]:
    """Each rank sends every other the block that it has now, and that one has afterwards."""
    (source,), (result,), place = host.op.inputs, host.op.outputs, host.device.place
    before, dtype = _cut_of_part(host, x, source, result), memory.signature(x)[0]
    after, index = _cut_of_whole(host, before.shape, result), before.index
    outgoing = _cut_of_whole(host, before.shape_of(index), result)
    incoming = _cut_of_whole(host, after.shape_of(index), source)
    sent = Parts(outgoing.by_rank(x, place), outgoing.counts)
    received = Parts(memory.empty((dtype, incoming.shape), place), incoming.counts)
    host.await_kernels()
    host.groups[ring_id].all_to_all(sent, received, host.context.task)
    host.groups[ring_id].wait(host.context.task)
    if not after.counts[index]:
        return [after.own_part(x, place)]
    return [incoming.whole(received.tensor, place)]
