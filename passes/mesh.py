"""The ranks of a job as a grid with named axes, and the rings among them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from itertools import count, product
from typing import NamedTuple

TENSOR_RING, WORLD_RING, REPLICAS_RING, PIPELINE_RING, FIRST_PAIR_RING = 0, 1, 2, 3, 20
ACROSS_EXPERTS_RING, EXPERT_RING, ACROSS_GROUPS_RING, GROUP_RING, CONTEXT_RING = range(15, 20)
# The axes that can shard a value, in the order in which they cut it, and the ring along each.
AXIS_RINGS = {
    "tensor": TENSOR_RING,
    "context": CONTEXT_RING,
    "data": REPLICAS_RING,
    "expert": EXPERT_RING,
}
# Their ranks all get the same rows, and so must agree on each value that is whole.
WITHIN_REPLICA = ("tensor", "context")
MOST_RANKS = 2**20


@dataclass(frozen=True)
class Axes:
    """A number for each axis. Consecutive ranks differ on the last."""

    data: int = 1
    pipeline: int = 1
    context: int = 1
    tensor: int = 1

    @property
    def expert(self) -> int:
        """Experts are dealt to replicas, so their axis is a second use of that one."""
        return self.data


FIRST = Axes(**{axis.name: 0 for axis in fields(Axes)})  # the coordinates of rank 0
AXES = tuple(axis.name for axis in fields(Axes))


def _in_grid(axis: str) -> str:
    return "data" if axis == "expert" else axis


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
        ranks, at = [0], {_in_grid(axis): indices for axis, indices in at.items()}
        for axis, size in vars(self).items():
            indices = tuple(at.get(axis, range(size)))
            ranks = [rank * size + index for rank in ranks for index in indices]
        return tuple(ranks)

    def rank_at(self, at: Axes) -> int:
        """Coordinates past the end of an axis wrap around."""
        return self.ranks(**{axis: [n % getattr(self, axis)] for axis, n in vars(at).items()})[0]

    def along(self, rank: int, *axes: str) -> tuple[int, ...]:
        """The ranks that differ from this one only on these axes."""
        own, free = vars(self.coordinates(rank)), set(map(_in_grid, axes))
        return self.ranks(**{axis: [own[axis]] for axis in AXES if axis not in free})

    def groups(self, ring: Ring) -> list[tuple[int, ...]]:
        """The ranks of each of a ring's groups."""
        apart = [axis for axis in AXES if axis not in (*map(_in_grid, ring.axes), "pipeline")]
        places = product(*([[index] for index in range(getattr(self, axis))] for axis in apart))
        shares = [{"data": each} for each in ring.replica_sets(self.data)]
        return [
            self.ranks(pipeline=ring.pipeline_ranks, **dict(zip(apart, at)), **share)
            for at in places
            for share in shares or [{}]
        ]

    def standard_rings(self) -> tuple[Ring, ...]:
        """Those along each axis and that of all, without those of one rank."""
        everyone = tuple(range(self.pipeline))
        rings = [
            Ring(WORLD_RING, everyone, tuple(axis for axis in AXES if axis != "pipeline")),
            Ring(PIPELINE_RING, everyone),
            *(
                Ring(id, (rank,), (axis,))
                for axis, id in AXIS_RINGS.items()
                if axis in AXES
                for rank in everyone
            ),
        ]
        rings.sort(key=lambda ring: ring.id)
        return tuple(ring for ring in rings if self.group_size(ring) > 1)

    def group_size(self, ring: Ring) -> int:
        size = len(ring.pipeline_ranks) * int(math.prod(getattr(self, axis) for axis in ring.axes))
        return size // (len(ring.replica_sets(self.data)) or 1)


@dataclass(frozen=True)
class Ring:
    """Some pipeline ranks, and all of `axes`. It has a group at each place on the other axes."""

    id: int
    pipeline_ranks: tuple[int, ...]
    axes: tuple[str, ...] = ()
    pair: bool = False  # carries messages from its first rank to its second
    # Replicas may form groups of consecutive ones, each of which shares one copy of a tensor.
    within: int = 0  # it stays inside groups of this size
    across: int = 0  # it has one replica from each group of this size

    def replica_sets(self, replicas: int) -> list[range]:
        """If it divides the replicas: those of each of its groups."""
        if self.within:
            return [range(first, first + self.within) for first in range(0, replicas, self.within)]
        return [range(first, replicas, self.across) for first in range(self.across)]

    @property
    def across_replicas(self) -> bool:
        return "data" in map(_in_grid, self.axes)

    @property
    def axis(self) -> str | None:
        """The one axis along which it runs, unless that is the pipeline's."""
        return self.axes[0] if len(self.axes) == len(self.pipeline_ranks) == 1 else None


class ShardGroup(NamedTuple):
    """The ranks along an axis that share out one copy of the state."""

    axis: str
    parts: int
    copies: int = 1  # how many such groups the axis has
    stage: int = 1  # of sharding

    @property
    def ring_id(self) -> int:
        return GROUP_RING if self.copies > 1 else AXIS_RINGS[self.axis]

    @property
    def keeps_weights_in_parts(self) -> bool:
        """Between steps. Context ranks always do, so that replicas can cut their parts again."""
        return self.stage == 3 or self.axis == "context"

    def with_rings(self, rings: Iterable[Ring], ranks: int) -> tuple[Ring, ...]:
        """With the group's own, for each of this many pipeline ranks."""
        own = (Ring(GROUP_RING, (n,), ("data",), within=self.parts) for n in range(ranks))
        return tuple(dict.fromkeys((*rings, *own))) if self.copies > 1 else tuple(rings)


class RingTable:
    """Finds the ring that joins the copies of a tensor, and numbers new ones."""

    def __init__(self, rings: Iterable[Ring]) -> None:
        self.rings = list(rings)
        self._ids = {replace(ring, id=0): ring.id for ring in self.rings if ring.id > PIPELINE_RING}

    def joining(
        self, pipeline_ranks: tuple[int, ...], across_replicas: bool, parts: int = 1
    ) -> int | None:
        """The ring's id, or None if it would hold one rank.

        Replicas that hold a tensor in several `parts` have their copies in the other groups.
        """
        has_groups = any(ring.id == GROUP_RING for ring in self.rings)
        across = parts if across_replicas and parts > 1 and has_groups else 0
        axes = ("data",) if across or (across_replicas and parts == 1) else ()
        if len(pipeline_ranks) == 1 and not across:
            return REPLICAS_RING if axes else None
        return self._id_of(Ring(0, pipeline_ranks, axes, across=across), ACROSS_GROUPS_RING)

    def joining_experts(
        self, pipeline_ranks: tuple[int, ...], degree: int, replicas: int
    ) -> int | None:
        """The same for an expert's tensor, which one in every `degree` replicas has."""
        if replicas == degree:
            return self.joining(pipeline_ranks, False)
        return self._id_of(Ring(0, pipeline_ranks, ("expert",), across=degree), ACROSS_EXPERTS_RING)

    def _id_of(self, key: Ring, on_one_rank: int) -> int:
        if key not in self._ids:
            taken = {*range(ACROSS_EXPERTS_RING, FIRST_PAIR_RING), *(x.id for x in self.rings)}
            free = (n for n in count(PIPELINE_RING + 1) if n not in taken)
            self._ids[key] = next(free) if len(key.pipeline_ranks) > 1 else on_one_rank
            self.rings.append(replace(key, id=self._ids[key]))
        return self._ids[key]
