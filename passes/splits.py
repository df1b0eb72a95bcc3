"""How the tensor ranks share out a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import accumulate, pairwise

Ranges = tuple[tuple[int, int], ...]  # starts and stops along one axis


@dataclass(frozen=True, slots=True)
class Split:
    """Along `axis` lie these segments, over and over, and each is cut into `parts`.

    A tensor rank has its part of every segment, in order. A fused QKV of 96 columns has the segment
    32 three times, and with grouped keys it may be (32, 16, 16). Where a segment does not divide,
    the first parts take the remainder.
    """

    axis: int
    segments: tuple[int, ...]
    parts: int

    @staticmethod
    def of(axis: int, segments: Sequence[int], parts: int) -> Split:
        """With the shortest pattern, so that equal splits compare equal."""
        given, count = tuple(segments), len(segments)
        shortest = next(n for n in range(1, count + 1) if given[:n] * (count // n) == given)
        return Split(axis, given[:shortest], parts)

    @property
    def period(self) -> int:
        return sum(self.segments)

    @property
    def is_even(self) -> bool:
        return not any(segment % self.parts for segment in self.segments)

    def on_axis(self, axis: int) -> Split:
        return Split(axis, self.segments, self.parts)

    def ranges(self, part: int, size: int | None = None) -> Ranges:
        """Where a part lies in one period, or along an axis of this size."""
        found = []
        for start, stop in pairwise(self.bounds(self.period if size is None else size)):
            each, extra = divmod(stop - start, self.parts)
            first = start + part * each + min(part, extra)
            found.append((first, first + each + (part < extra)))
        return tuple(found)

    def bounds(self, size: int) -> list[int]:
        """Where the segments of an axis of this size start and stop."""
        return list(accumulate(self.segments * (size // self.period), initial=0))

    def local_size(self, part: int, size: int) -> int:
        """How much a part has of the first `size` places, which end on a segment's bound."""
        if size < 0:
            return size
        periods, rest = divmod(size, self.period)
        own = self.ranges(part)
        return sum((stop - start) * (periods + (stop <= rest)) for start, stop in own)

    def local_shape(self, part: int, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.local_size(part, n) if a == self.axis else n for a, n in enumerate(shape))

    def between(self, start: int, stop: int, size: int) -> Split | None:
        """The split of a slice, if that holds whole segments."""
        bounds = self.bounds(size)
        if start >= stop or start not in bounds or stop not in bounds:
            return None
        inside = bounds[bounds.index(start) : bounds.index(stop) + 1]
        return Split.of(self.axis, [b - a for a, b in pairwise(inside)], self.parts)

    def of_rows(self, count: int) -> Split:
        """The split of the rows that a replica updates. They are a share of each part's rows."""
        return self if self.axis else Split(0, (count,), self.parts)

    def local_rows(self, part: int, start: int, stop: int) -> tuple[int, int]:
        """Those rows within a part. `start` is a multiple of `parts`."""
        if self.axis:
            return start, stop
        first = start // self.parts
        return first, first + self.of_rows(stop - start).local_size(part, stop - start)


class Unsplit(Enum):
    WHOLE = "whole"  # every tensor rank has the value
    PARTIAL = "partial"  # the value is the sum of what they have


WHOLE, PARTIAL = Unsplit.WHOLE, Unsplit.PARTIAL
Spread = Split | Unsplit  # how a value lies on the tensor ranks
