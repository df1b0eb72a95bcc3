"""Who has which part of a value: one placement for each axis of the mesh.

As in the rest of the code, an axis is the mesh's and a dim is a tensor's.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from itertools import accumulate, pairwise
from typing import Any

from passes.mesh import AXIS_RINGS, Axes

Ranges = tuple[tuple[int, int], ...]  # starts and stops along one dim
_FOR_TOKENS = ("context", "tensor", "data")  # tensor ranks share out a context rank's


@dataclass(frozen=True, slots=True)
class Shard:
    """`dim` consists of these segments, over and over, and each is cut into `parts`.

    A rank has its part of every segment, in order. A fused QKV of 96 columns has the segment 32
    three times, and with grouped keys it may be (32, 16, 16). Where a segment does not divide, the
    first parts take the remainder, and the last ones may be empty.

    A shard of tokens has one segment, and `length` names that. If only a step's feed tells how long
    it is, the segment is -1, and the name is that of an input's dim, such as "ids:1".
    """

    dim: int
    segments: tuple[int, ...]
    parts: int
    length: str | None = None

    @staticmethod
    def of(dim: int, segments: Sequence[int], parts: int) -> Shard:
        """With the shortest pattern, so that equal shards compare equal."""
        given, count = tuple(segments), len(segments)
        shortest = next(n for n in range(1, count + 1) if given[:n] * (count // n) == given)
        return Shard(dim, given[:shortest], parts)

    @property
    def period(self) -> int:
        return sum(self.segments)

    @property
    def is_even(self) -> bool:
        return not any(segment % self.parts for segment in self.segments)

    def on_dim(self, dim: int) -> Shard:
        return Shard(dim, self.segments, self.parts, self.length)

    def over(self, size: int) -> Shard:
        """For a dim of this size. What another axis has left of a dim is cut as one segment."""
        is_other = size > 0 and (self.period < 0 or size % self.period)
        return Shard(self.dim, (size,), self.parts) if is_other else self

    def ranges(self, part: int, size: int | None = None) -> Ranges:
        """Where a part is in one period, or along a dim of this size.

        The ranks of an axis that is longer than `parts` have the same parts over again.
        """
        found, part = [], part % self.parts
        for start, stop in pairwise(self.bounds(self.period if size is None else size)):
            each, extra = divmod(stop - start, self.parts)
            first = start + part * each + min(part, extra)
            found.append((first, first + each + (part < extra)))
        return tuple(found)

    def bounds(self, size: int) -> list[int]:
        """Where the segments of a dim of this size start and stop."""
        return list(accumulate(self.segments * (size // self.period), initial=0))

    def local_size(self, part: int, size: int) -> int:
        """How much a part has of the first `size` places, which end on a segment's bound."""
        if size < 0:
            return size
        periods, rest = divmod(size, self.period)
        own = self.ranges(part)
        return sum((stop - start) * (periods + (stop <= rest)) for start, stop in own)

    def local_shape(self, part: int, shape: Sequence[int]) -> tuple[int, ...]:
        size = self.over(shape[self.dim]).local_size(part, shape[self.dim])
        return (*shape[: self.dim], size, *shape[self.dim + 1 :])

    def between(self, start: int, stop: int, size: int) -> Shard | None:
        """That of a slice, if the slice holds whole segments."""
        bounds = self.bounds(size)
        if start >= stop or start not in bounds or stop not in bounds:
            return None
        inside = bounds[bounds.index(start) : bounds.index(stop) + 1]
        return Shard.of(self.dim, [b - a for a, b in pairwise(inside)], self.parts)


@dataclass(frozen=True, slots=True)
class Rows:
    """`dim` has a run of places for each row of the batch, and a replica has those of its rows."""

    dim: int


@dataclass(frozen=True, slots=True)
class Scaled:
    """A replica has each element times its share of the rows, to that element's power.

    Such are the sizes of a value with `Rows`, and the gradient of a mean over them.
    """

    powers: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Owned:
    """In each group of `parts` ranks, one has all of it. The others skip the ops that need it."""

    part: int
    parts: int


@dataclass(frozen=True, slots=True)
class Dispatched:
    """Each row is with its expert, where the value `route` has sent it."""

    route: str


class Unsharded(Enum):
    REPLICATED = "whole"  # every rank has the value
    PARTIAL = "a partial sum"  # the value is the sum of what the ranks have
    AVERAGE = "a partial mean"  # the value is the mean of what the replicas have, by their rows
    OWN = "each rank's own"  # ranks have unrelated values, as under `is_distributed`


REPLICATED, PARTIAL, AVERAGE, OWN = Unsharded
Placement = Shard | Rows | Scaled | Owned | Dispatched | Unsharded


@dataclass(frozen=True, slots=True)
class Sharding:
    """A partial sum is added up in place, so a value is recorded as what it is after that.

    The rows of a micro-batch are each replica's own. The batch analysis follows those.
    """

    pipeline: tuple[int, ...] = ()  # the ranks that hold state; other values are with their ops
    data: Placement = REPLICATED
    tensor: Placement = REPLICATED
    context: Placement = REPLICATED
    expert: Placement = REPLICATED

    def on(self, axis: str) -> Placement:
        placement: Placement = getattr(self, axis)
        return placement

    def with_placement(self, axis: str, placement: Any) -> Sharding:
        return replace(self, **{axis: placement})

    def shards(self) -> Iterator[tuple[str, Shard]]:
        """The axes that cut the value into fixed parts, in the order in which they do."""
        order = _FOR_TOKENS if isinstance(self.tensor, Shard) and self.tensor.length else AXIS_RINGS
        return ((axis, each) for axis in order if isinstance(each := self.on(axis), Shard))

    def at(self, at: Axes, lengths: Mapping[str, int] | None = None) -> Sharding:
        """With the number of tokens that each axis finds on that rank, where `lengths` tell it."""
        found, left = self, dict(lengths or {})
        for axis, shard in self.shards():
            if shard.length:
                own = replace(shard, segments=(left.get(shard.length, shard.period),))
                left[shard.length] = own.local_size(getattr(at, axis), own.period)
                found = found.with_placement(axis, own)
        return found

    def reaches(self, at: Axes) -> bool:
        """False if the value is an expert's that another replica has."""
        return not isinstance(own := self.expert, Owned) or at.expert % own.parts == own.part

    @property
    def is_sharded(self) -> bool:
        return any(self.shards())

    @property
    def is_by_tokens(self) -> bool:
        return any(shard.length for _, shard in self.shards())

    @property
    def spread_over(self) -> tuple[str, ...]:
        """The axes along which a rank lacks some of the value, or all of it."""
        return *(axis for axis, _ in self.shards()), *["expert"] * isinstance(self.expert, Owned)

    def local_shape(self, at: Axes, shape: Sequence[int]) -> tuple[int, ...]:
        for axis, shard in self.at(at).shards():
            shape = shard.local_shape(getattr(at, axis), shape)
        return tuple(shape)

    def ranges(
        self, at: Axes, shape: Sequence[int], lengths: Mapping[str, int] | None = None
    ) -> dict[int, Ranges]:
        """What the rank at these coordinates has of each dim that is cut."""
        found: dict[int, Ranges] = {}
        for axis, shard in self.at(at, lengths).shards():
            before = found.get(shard.dim, ((0, shape[shard.dim]),))
            size = sum(stop - start for start, stop in before)
            own = shard.over(size).ranges(getattr(at, axis), size)
            found[shard.dim] = tuple(piece for each in own for piece in _within(before, *each))
        return found


UNSHARDED = Sharding()


def length_name(feed: str, dim: int) -> str:
    return f"{feed}:{dim}"


def placed(
    shardings: Mapping[str, Sharding], axis: str, placements: Mapping[str, Any]
) -> dict[str, Sharding]:
    """The shardings, with these placements on one axis."""
    changed = {
        name: shardings.get(name, UNSHARDED).with_placement(axis, placement)
        for name, placement in placements.items()
    }
    return {**shardings, **changed}


def laid_out(ranges: Ranges) -> Iterator[tuple[int, int, int]]:
    """Each range, and where it starts when they are laid end to end."""
    offsets = accumulate((stop - start for start, stop in ranges), initial=0)
    return ((start, stop, offset) for (start, stop), offset in zip(ranges, offsets))


def _within(ranges: Ranges, start: int, stop: int) -> Iterator[tuple[int, int]]:
    """What is left of some ranges, laid end to end, from `start` to `stop`."""
    for first, last, offset in laid_out(ranges):
        low, high = max(first, first + start - offset), min(last, first + stop - offset)
        if low < high:
            yield low, high
