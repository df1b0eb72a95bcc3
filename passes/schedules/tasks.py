"""The vocabulary of schedules."""

from dataclasses import dataclass
from typing import NamedTuple

from passes.sections import Section, SectionKey


class Task(NamedTuple):
    """One pass over one micro-batch: F, B (input gradient), W (weight gradient) or BW (both)."""

    kind: Section
    stage: int
    micro_batch: int

    @property
    def section_key(self) -> SectionKey:
        return SectionKey(self.kind, None if self.kind == Section.WHOLE else self.stage)


class Transfer(NamedTuple):
    """One end, SEND or RECV, of a message between `stage` and `peer_stage` on another rank.

    A message to a later stage leaves an F task and enters one. A message to an earlier stage
    leaves a B or BW task and enters one.
    """

    kind: Section
    stage: int
    micro_batch: int
    peer_stage: int

    @property
    def section_key(self) -> SectionKey:
        return SectionKey(self.kind, self.stage, self.peer_stage)


Order = tuple[Task | Transfer, ...]
Placement = tuple[int, ...]  # the rank of each stage


@dataclass(frozen=True)
class Schedule:
    """The rank of each stage, and each rank's tasks in the order that it runs them."""

    placement: Placement
    ranks: tuple[tuple[Task, ...], ...]

    def forward_first(self) -> "Schedule":
        """With every forward task before the first backward task."""
        ranks = (sorted(tasks, key=lambda task: task.kind != Section.F) for tasks in self.ranks)
        return Schedule(self.placement, tuple(map(tuple, ranks)))
