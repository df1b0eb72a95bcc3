"""Sums over a run of segments, of things that several segments may use."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from itertools import accumulate, pairwise
from typing import NamedTuple

_BLOCK = 16  # cuts that share one list of links


class Link(NamedTuple):
    """Two uses of a thing, with none between them."""

    before: int
    after: int
    first: int  # the first use of all
    name: str
    size: float


class PrefixSums:
    """A query takes time for the things that cross its start, and not for those inside it."""

    def __init__(
        self, segments: int, uses: Mapping[str, Collection[int]], sizes: Mapping[str, float]
    ) -> None:
        own = [0.0] * segments
        changes = [0.0] * (segments + 1)
        self._blocks: dict[int, list[Link]] = defaultdict(list)
        self._at: dict[int, list[Link]] = {}
        for name, where in uses.items():
            first, size = min(where), sizes[name]
            own[first] += size
            if len(where) > 1:
                for before, after in pairwise(sorted(where)):
                    changes[before + 1] += size
                    changes[after + 1] -= size
                    link = Link(before, after, first, name, size)
                    for block in range((before + 1) // _BLOCK, after // _BLOCK + 1):
                        self._blocks[block].append(link)
        self.before = list(accumulate(own, initial=0.0))  # what is first used before each cut
        self.across = list(accumulate(changes))  # what is used on both sides of each cut

    def entering(self, start: int, end: int) -> list[Link]:
        """The things that segments from `start` up to `end` share with earlier ones."""
        if start not in self._at:
            nearby = self._blocks.get(start // _BLOCK, ())
            self._at[start] = [link for link in nearby if link.before < start <= link.after]
        return [link for link in self._at[start] if link.after < end]

    def within(self, start: int, end: int) -> float:
        """The size of all that these segments use, with each thing counted once."""
        shared = sum([link.size for link in self.entering(start, end)])
        return self.before[end] - self.before[start] + shared
