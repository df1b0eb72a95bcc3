"""Parts of a tensor on the host: those that ranks hold, and those that files have."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from passes.mesh import Axes, Mesh
from passes.sharding import Ranges, Sharding, laid_out
from transpiler.bindings.arrays import take

Slices = tuple[slice, ...]


@dataclass(frozen=True)
class Region:
    cuts: tuple[tuple[int, Ranges], ...] = ()  # each dim that is not whole, with its ranges

    @staticmethod
    def held(
        sharding: Sharding, at: Axes, shape: Sequence[int], lengths: Mapping[str, int] | None = None
    ) -> "Region":
        return Region(tuple(sorted(sharding.ranges(at, shape, lengths).items())))

    @property
    def is_empty(self) -> bool:
        return not all(ranges for _, ranges in self.cuts)

    def ranges(self, shape: Sequence[int]) -> list[Ranges]:
        cuts = dict(self.cuts)
        return [cuts.get(dim, ((0, size),)) for dim, size in enumerate(shape)]

    def shape_in(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(sum(stop - start for start, stop in each) for each in self.ranges(shape))

    def transposed(self) -> "Region":
        """For a matrix."""
        return Region(tuple((1 - dim, ranges) for dim, ranges in reversed(self.cuts)))

    def of(self, array: np.ndarray) -> np.ndarray:
        for dim, ranges in self.cuts:
            array = take(array, dim, ranges)
        return array

    def inside(self, other: "Region", array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        """This region, from the array of another that has all of it."""
        return array if self == other else self.assembled([(other, array)], shape, array.dtype)

    def assembled(
        self, pieces: Iterable[tuple["Region", np.ndarray]], shape: Sequence[int], dtype: np.dtype
    ) -> np.ndarray:
        """This region, from the arrays of others that cover it."""
        found = np.empty(self.shape_in(shape), dtype)
        for other, array in pieces:
            for own, theirs in self.shared_with(other, shape):
                found[own] = array[theirs]
        return found

    def shared_with(self, other: "Region", shape: Sequence[int]) -> Iterator[tuple[Slices, Slices]]:
        """Where each block that both have is in this one, and in the other."""
        along = [list(_overlaps(*pair)) for pair in zip(self.ranges(shape), other.ranges(shape))]
        for block in product(*along):
            yield tuple(own for own, _ in block), tuple(theirs for _, theirs in block)


def joined(
    parts: Mapping[int, np.ndarray],
    sharding: Sharding,
    mesh: Mesh,
    declared: Sequence[int],
    lengths: Mapping[str, int] | None = None,
) -> np.ndarray:
    """The whole array, from the ranks' parts of it. Those give the sizes that are not declared."""
    rank, first = next(iter(parts.items()))
    if not sharding.is_sharded:
        return first
    shape, at = list(first.shape), mesh.coordinates(rank)
    for axis, shard in reversed([*sharding.at(at, lengths).shards()]):
        if shard.length:
            shape[shard.dim] //= shard.local_size(getattr(at, axis), shard.period)
            shape[shard.dim] *= shard.period
        else:
            size = declared[shard.dim]
            shape[shard.dim] = size if size >= 0 else shape[shard.dim] * shard.parts
    regions = (Region.held(sharding, mesh.coordinates(rank), shape, lengths) for rank in parts)
    return Region().assembled(zip(regions, parts.values()), shape, first.dtype)


def _overlaps(own: Ranges, other: Ranges) -> Iterator[tuple[slice, slice]]:
    for (a, b, here), (c, d, there) in product(laid_out(own), laid_out(other)):
        if (start := max(a, c)) < (stop := min(b, d)):
            yield (
                slice(here + start - a, here + stop - a),
                slice(there + start - c, there + stop - c),
            )
