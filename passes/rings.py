"""Rings: the groups of ranks that communicate."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, count

WORLD_RING, REPLICAS_RING, PIPELINE_RING, FIRST_PAIR_RING = 1, 2, 3, 20


@dataclass(frozen=True)
class Ring:
    """Pipeline positions that form one group in each replica, or one group over all replicas."""

    id: int
    positions: tuple[int, ...]
    across_replicas: bool = False
    pair: bool = False  # carries messages from its first position to its second

    def groups(self, ranks: int, replicas: int) -> list[tuple[int, ...]]:
        """The global ranks of each group, for pipelines of `ranks` positions."""
        within = [tuple(r * ranks + p for p in self.positions) for r in range(replicas)]
        return [tuple(chain.from_iterable(within))] if self.across_replicas else within


def standard_rings(ranks: int, replicas: int) -> tuple[Ring, ...]:
    """Rings 1, 2 and 3, without those of one rank."""
    everyone = tuple(range(ranks))
    rings = [Ring(WORLD_RING, everyone, across_replicas=True)] if ranks * replicas > 1 else []
    if replicas > 1:
        rings += [Ring(REPLICAS_RING, (p,), across_replicas=True) for p in everyone]
    if ranks > 1:
        rings.append(Ring(PIPELINE_RING, everyone))
    return tuple(rings)


class RingTable:
    """Finds the ring that joins the copies of a tensor, and numbers new ones."""

    def __init__(self, rings: Iterable[Ring]) -> None:
        self.rings = list(rings)
        self._tied = {
            (ring.positions, ring.across_replicas): ring.id
            for ring in self.rings
            if ring.id > PIPELINE_RING and not ring.pair
        }

    def joining(self, positions: tuple[int, ...], across_replicas: bool) -> int | None:
        """The ring's id, or None if it would hold one rank."""
        if len(positions) == 1:
            return REPLICAS_RING if across_replicas else None
        if (positions, across_replicas) not in self._tied:
            taken = {ring.id for ring in self.rings}
            free = next(n for n in count(PIPELINE_RING + 1) if n not in taken)
            self._tied[positions, across_replicas] = free
            self.rings.append(Ring(free, positions, across_replicas))
        return self._tied[positions, across_replicas]
