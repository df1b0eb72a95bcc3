"""The ranks of a job as a grid with named axes, and the rings among them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields
from itertools import count, product

TENSOR_RING, WORLD_RING, REPLICAS_RING, PIPELINE_RING, FIRST_PAIR_RING = 0, 1, 2, 3, 20
# The axes that can shard a value, in the order in which they cut it, and the ring along each.
AXIS_RINGS = {"tensor": TENSOR_RING, "data": REPLICAS_RING}
MOST_RANKS = 2**20


@dataclass(frozen=True)
class Axes:
    """A number for each axis. Consecutive ranks differ on the last."""

    data: int = 1
    pipeline: int = 1
    tensor: int = 1


FIRST = Axes(**{axis.name: 0 for axis in fields(Axes)})  # the coordinates of rank 0
AXES = tuple(axis.name for axis in fields(Axes))


class Mesh(Axes):
    """The size of each axis. All arithmetic on ranks is here."""

    @classmethod
    def filling(cls, world_size: int, **sizes: int) -> Mesh | None:
        """As many replicas as make up the world, if any number does. One rank stands in for all."""
        if world_size == 1:
            return cls()
        replicas, rest = divmod(world_size, math.prod(sizes.values()))
        return None if rest else cls(data=replicas, **sizes)

    @property
    def size(self) -> int:
        return int(math.prod(vars(self).values()))

    def coordinates(self, rank: int) -> Axes:
        found = {}
        for axis in reversed(AXES):
            rank, found[axis] = divmod(rank, getattr(self, axis))
        return Axes(**found)

    def ranks(self, **at: Iterable[int]) -> tuple[int, ...]:
        """The ranks at these coordinates, and anywhere on the other axes."""
        ranks = [0]
        for axis, size in vars(self).items():
            indices = tuple(at.get(axis, range(size)))
            ranks = [rank * size + index for rank in ranks for index in indices]
        return tuple(ranks)

    def rank_at(self, at: Axes) -> int:
        """Coordinates past the end of an axis wrap around."""
        return self.ranks(**{axis: [n % getattr(self, axis)] for axis, n in vars(at).items()})[0]

    def along(self, rank: int, *axes: str) -> tuple[int, ...]:
        """The ranks that differ from this one only on these axes."""
        own = vars(self.coordinates(rank))
        return self.ranks(**{axis: [own[axis]] for axis in AXES if axis not in axes})

    def groups(self, ring: Ring) -> list[tuple[int, ...]]:
        """The ranks of each of a ring's groups."""
        apart = [axis for axis in AXES if axis not in (*ring.axes, "pipeline")]
        places = product(*([[index] for index in range(getattr(self, axis))] for axis in apart))
        return [self.ranks(pipeline=ring.pipeline_ranks, **dict(zip(apart, at))) for at in places]

    def standard_rings(self) -> tuple[Ring, ...]:
        """Rings 0 to 3, without those of one rank."""
        everyone = tuple(range(self.pipeline))
        rings = [
            Ring(WORLD_RING, everyone, tuple(axis for axis in AXES if axis != "pipeline")),
            Ring(PIPELINE_RING, everyone),
            *(Ring(id, (rank,), (axis,)) for axis, id in AXIS_RINGS.items() for rank in everyone),
        ]
        rings.sort(key=lambda ring: ring.id)
        return tuple(ring for ring in rings if self.group_size(ring) > 1)

    def group_size(self, ring: Ring) -> int:
        return len(ring.pipeline_ranks) * int(math.prod(getattr(self, axis) for axis in ring.axes))


@dataclass(frozen=True)
class Ring:
    """Some pipeline ranks, and all of `axes`. It has a group at each place on the other axes."""

    id: int
    pipeline_ranks: tuple[int, ...]
    axes: tuple[str, ...] = ()
    pair: bool = False  # carries messages from its first rank to its second

    @property
    def across_replicas(self) -> bool:
        return "data" in self.axes

    @property
    def axis(self) -> str | None:
        """The one axis along which it runs, unless that is the pipeline's."""
        return self.axes[0] if len(self.axes) == len(self.pipeline_ranks) == 1 else None


class RingTable:
    """Finds the ring that joins the copies of a tensor, and numbers new ones."""

    def __init__(self, rings: Iterable[Ring]) -> None:
        self.rings = list(rings)
        tied = (ring for ring in self.rings if ring.id > PIPELINE_RING and not ring.pair)
        self._tied = {(ring.pipeline_ranks, ring.axes): ring.id for ring in tied}

    def joining(self, pipeline_ranks: tuple[int, ...], across_replicas: bool) -> int | None:
        """The ring's id, or None if it would hold one rank."""
        if len(pipeline_ranks) == 1:
            return REPLICAS_RING if across_replicas else None
        key = pipeline_ranks, ("data",) if across_replicas else ()
        if key not in self._tied:
            taken = {ring.id for ring in self.rings}
            self._tied[key] = next(n for n in count(PIPELINE_RING + 1) if n not in taken)
            self.rings.append(Ring(self._tied[key], *key))
        return self._tied[key]
