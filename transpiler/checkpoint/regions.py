"""Parts of a tensor: those that ranks hold, and those that a checkpoint's files have."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from passes.splits import Ranges, Split
from transpiler.bindings.arrays import take

RowSlice = tuple[int, int] | None  # start and stop on axis 0, or all rows
Part = tuple[int, Ranges] | None  # a tensor rank's: an axis, and the ranges along it, in order
Slices = tuple[slice, ...]


@dataclass(frozen=True)
class Region:
    """If the part is on axis 0, there are no `rows`."""

    rows: RowSlice = None
    part: Part = None

    def ranges(self, shape: tuple[int, ...]) -> list[Ranges]:
        found: list[Ranges] = [((0, size),) for size in shape]
        if self.rows:
            found[0] = (self.rows,)
        if self.part:
            found[self.part[0]] = self.part[1]
        return found

    def shape_in(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(sum(stop - start for start, stop in each) for each in self.ranges(shape))

    def of(self, array: np.ndarray) -> np.ndarray:
        rows = array[slice(*self.rows)] if self.rows else array
        return take(rows, *self.part) if self.part else rows

    def inside(self, other: "Region", array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """This region, from the array of another that has all of it."""
        if self == other:
            return array
        found = np.empty(self.shape_in(shape), array.dtype)
        for own, theirs in self.shared_with(other, shape):
            found[own] = array[theirs]
        return found

    def shared_with(
        self, other: "Region", shape: tuple[int, ...]
    ) -> Iterator[tuple[Slices, Slices]]:
        """Where each block that both have lies in this one, and in the other."""
        along = [list(_overlaps(*pair)) for pair in zip(self.ranges(shape), other.ranges(shape))]
        for block in product(*along):
            yield tuple(own for own, _ in block), tuple(theirs for _, theirs in block)


def region_of(
    split: Split | None, tensor_rank: int, shape: tuple[int, ...], rows: RowSlice = None
) -> Region:
    """What a tensor rank holds of a tensor, or of the rows that sharding has given its replica."""
    if split is None:
        return Region(rows)
    ranges = split.ranges(tensor_rank, shape[split.axis])
    if rows and not split.axis:
        return Region(None, (0, _within(ranges, *split.local_rows(tensor_rank, *rows))))
    return Region(rows, (split.axis, ranges))


def _within(ranges: Ranges, start: int, stop: int) -> Ranges:
    """What is left of some ranges, laid end to end, from `start` to `stop`."""
    cut = (
        (first, at, max(start, at), min(stop, at + last - first))
        for first, last, at in _laid(ranges)
    )
    return tuple((first + a - at, first + b - at) for first, at, a, b in cut if a < b)


def _laid(ranges: Ranges) -> Iterator[tuple[int, int, int]]:
    """Each range, and where it starts when they are laid end to end."""
    at = 0
    for start, stop in ranges:
        yield start, stop, at
        at += stop - start


def _overlaps(own: Ranges, other: Ranges) -> Iterator[tuple[slice, slice]]:
    for (a, b, here), (c, d, there) in product(_laid(own), _laid(other)):
        if (start := max(a, c)) < (stop := min(b, d)):
            yield (
                slice(here + start - a, here + stop - a),
                slice(there + start - c, there + stop - c),
            )
