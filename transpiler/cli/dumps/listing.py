"""Sorts a program's ops by rank, in the order in which one micro-batch meets them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from passes.ir import AFTER_TASKS, BEFORE_TASKS, TASKS, Op, Program
from passes.rings import Ring
from passes.schedules.tasks import Transfer


class Section(NamedTuple):
    name: str | None  # None until the graph is cut
    stage: int | None
    peer_stage: int | None
    ops: tuple[Op, ...]

    @property
    def title(self) -> str:
        if self.name not in TASKS:
            return self.name or "main"
        way = {"SEND": f" to stage {self.peer_stage}", "RECV": f" from stage {self.peer_stage}"}
        return f"stage {self.stage} {self.name}{way.get(self.name, '')}"


class Issued(NamedTuple):
    """A task, or a transfer with its ring and the global rank at its other end."""

    kind: str
    stage: int
    micro_batch: int
    ring_id: int | None = None
    peer: int | None = None


@dataclass(frozen=True)
class RankListing:
    rank: int
    replica: int | None  # None until the graph is cut
    stages: tuple[int, ...]
    sections: tuple[Section, ...]  # the startup program, and then the step
    order: tuple[Issued, ...]
    same_as: int | None  # an earlier rank of the listing that runs the same ops

    @property
    def title(self) -> str:
        if self.replica is None:
            return f"rank {self.rank}: the whole graph, not yet cut"
        stages = f"stage{'s' * (len(self.stages) > 1)} {', '.join(map(str, self.stages))}"
        return f"rank {self.rank}: replica {self.replica}, {stages}"


@dataclass(frozen=True)
class Listing:
    program: Program
    rings: tuple[tuple[Ring, tuple[int, ...]], ...]  # one for each group, with its global ranks
    ranks: tuple[RankListing, ...]

    @property
    def distinct_ranks(self) -> list[RankListing]:
        return [rank for rank in self.ranks if rank.same_as is None]


def list_ranks(program: Program, world_size: int, ranks: Iterable[int]) -> Listing:
    """Works between any two passes: an op that has no rank yet is on all of them."""
    is_cut = program.schedule is not None
    size = program.ranks if is_cut else 1
    startup, main = (_by_position(ops, program, size) for ops in (program.startup, program.ops))
    differ = any("replica" in op.attrs for op in (*program.startup, *program.ops))
    first: dict[tuple[int, int], RankListing] = {}
    listed = []
    for rank in ranks:
        replica, position = divmod(rank, size)
        key = position, replica if differ else 0
        if twin := first.get(key):
            sections = twin.sections
        else:
            own_startup = Section("startup", None, None, _of_replica(startup[position], replica))
            sections = (own_startup, *_sections(_of_replica(main[position], replica)))
        same_as = twin.rank if twin else None
        if is_cut:
            stages = tuple(s for s, where in enumerate(program.placement) if where == position)
            order = _order(program, rank, sections)
            listed.append(RankListing(rank, replica, stages, sections, order, same_as))
        else:
            listed.append(RankListing(rank, None, (), sections, (), same_as))
        first.setdefault(key, listed[-1])
    rings = tuple(
        (ring, group)
        for ring in sorted(program.rings, key=lambda ring: ring.id)
        for group in ring.groups(size, world_size // size)
    )
    return Listing(program, rings, tuple(listed))


def _by_position(ops: Iterable[Op], program: Program, size: int) -> list[list[Op]]:
    found: list[list[Op]] = [[] for _ in range(size)]
    for op in ops:
        is_placed = program.schedule is not None and (op.rank, op.stage) != (None, None)
        for position in [program.rank_of(op)] if is_placed else range(size):
            found[position].append(op)
    return found


def _of_replica(ops: Iterable[Op], replica: int) -> tuple[Op, ...]:
    return tuple(op for op in ops if op.attrs.get("replica", replica) == replica)


def _sections(ops: Iterable[Op]) -> list[Section]:
    grouped: dict[tuple[str | None, int | None, int | None], list[Op]] = defaultdict(list)
    for op in ops:
        stage = op.stage if op.section in TASKS else None
        grouped[op.section, stage, op.attrs.get("peer_stage")].append(op)
    return sorted((Section(*key, tuple(own)) for key, own in grouped.items()), key=_turn)


def _turn(section: Section) -> tuple[int, ...]:
    name, stage, peer = section.name, section.stage or 0, section.peer_stage or 0
    if name in BEFORE_TASKS:
        return 0, BEFORE_TASKS.index(name)
    if name == "F" or (name == "RECV" and peer < stage) or (name == "SEND" and peer > stage):
        return 1, stage, ("RECV", "F", "SEND").index(name), peer
    if name in TASKS:
        return 2, -stage, ("RECV", "B", "BW", "SEND", "W").index(name), -peer
    return (3, AFTER_TASKS.index(name)) if name in AFTER_TASKS else (4,)


def _order(program: Program, rank: int, sections: Sequence[Section]) -> tuple[Issued, ...]:
    assert program.schedule is not None
    position = rank % program.ranks
    ring_ids = {
        (section.name, section.stage, section.peer_stage): op.attrs["ring_id"]
        for section in sections
        if section.peer_stage is not None
        for op in section.ops
        if op.type in ("send_v2", "recv_v2")
    }
    order = []
    for task in (program.orders or program.schedule.ranks)[position]:
        if isinstance(task, Transfer):
            ring_id = ring_ids.get((task.kind, task.stage, task.peer_stage))
            peer = rank - position + program.placement[task.peer_stage]
            order.append(Issued(task.kind, task.stage, task.micro_batch, ring_id, peer))
        else:
            order.append(Issued(*task))
    return tuple(order)
