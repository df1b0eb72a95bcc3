"""Builds `reshard`, which changes a value's placement on an axis with no communication."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import paddle

from passes.sharding import Shard
from transpiler.bindings import pir

_ops = pir.ops


def as_first_addend(x: pir.Value, index: int) -> pir.Value:
    return pir.full_like(x, 0.0) if index else _ops.assign(x)


@dataclass(frozen=True)
class LocalPart:
    """A rank's part of a dim, whose size is `size` when it is whole on this axis."""

    shard: Shard
    index: int
    size: int

    def taken_from(self, whole: pir.Value) -> pir.Value:
        return self._by_periods(whole, self.shard.period, self._take)

    def among_zeros(self, part: pir.Value) -> pir.Value:
        own = self.shard.local_size(self.index, self.shard.period)
        return self._by_periods(part, own, self._pad)

    def _by_periods(
        self, x: pir.Value, period: int, change: Callable[[pir.Value, int], pir.Value]
    ) -> pir.Value:
        """`change` gets a value, and the dim of it that holds one period."""
        dim = self.shard.dim
        if self.size == self.shard.period:
            return change(x, dim)
        sizes = paddle.unbind(_ops.shape64(x))
        sizes[dim : dim + 1] = sizes[dim] // period, period
        periods = paddle.reshape(x, sizes)
        pir.set_shape(periods, [*x.shape[:dim], -1, period, *x.shape[dim + 1 :]])
        return paddle.flatten(change(periods, dim + 1), dim, dim + 1)

    def _take(self, x: pir.Value, dim: int) -> pir.Value:
        ranges = self.shard.ranges(self.index)
        return _joined([paddle.slice(x, [dim], [start], [stop]) for start, stop in ranges], dim)

    def _pad(self, x: pir.Value, dim: int) -> pir.Value:
        shard, dtype, pieces = self.shard, x.dtype, []
        bounds = shard.bounds(shard.period)
        if pir.type_of(x).dtype in ("bool", "bfloat16", "float16"):  # which `pad` may lack
            x = x.astype("float32")
        for (start, stop), first, last in zip(shard.ranges(self.index), bounds, bounds[1:]):
            own = [shard.local_size(self.index, bound) for bound in (first, last)]
            sides = [0] * 2 * len(x.shape)
            sides[2 * dim : 2 * dim + 2] = start - first, last - stop
            piece = x if len(bounds) == 2 else paddle.slice(x, [dim], own[:1], own[1:])
            pieces.append(_ops.pad(piece, sides, 0.0))
        return _joined(pieces, dim).astype(dtype)


def _joined(pieces: Sequence[pir.Value], dim: int) -> pir.Value:
    return pieces[0] if len(pieces) == 1 else paddle.concat(pieces, dim)
