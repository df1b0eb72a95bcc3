"""Reads a program as the runtime does: as each rank's sections, and the rings that it is in."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from passes.errors import VerificationError
from passes.ir import AFTER_TASKS, BEFORE_TASKS, COMMUNICATION, GATES, SYNCS, TASKS, Op, Program
from passes.rings import Ring

STARTUP = "startup"
ON_HOST = frozenset((*COMMUNICATION, *SYNCS, *GATES, "seed"))
Key = tuple[str | None, int | None, int | None]  # the section, its stage and its peer's stage


@dataclass(eq=False)
class Section:
    key: Key
    rank: int
    ops: list[Op] = field(default_factory=list)
    calls: list[tuple[Op, Ring]] = field(default_factory=list)  # its transfers and collectives
    reads: set[str] = field(default_factory=set)
    writes: set[str] = field(default_factory=set)
    overwrites: set[str] = field(default_factory=set)
    has_syncs: bool = False

    @property
    def repeats(self) -> bool:
        return self.key[0] in TASKS or self.key[0] == "count"

    def __str__(self) -> str:
        kind, stage, peer = self.key
        if stage is None:
            return f"the {kind} section"
        direction = "" if peer is None else f" {'to' if kind == 'SEND' else 'from'} stage {peer}"
        return f"{kind} of stage {stage}{direction}"

    def refusal(self, op: Op, problem: str) -> VerificationError:
        return VerificationError(f"On rank {self.rank}, `{op.type}` in {self} {problem}", op.source)


@dataclass
class Rank:
    position: int
    sections: dict[Key, Section] = field(default_factory=dict)
    rings: dict[int, Ring] = field(default_factory=dict)

    def once(self, kinds: Iterable[str]) -> list[Section]:
        keys = ((kind, None, None) for kind in kinds)
        return [self.sections[key] for key in keys if key in self.sections]

    def step(self, tasks: Iterable[Section]) -> list[Section]:
        return [*self.once(BEFORE_TASKS), *tasks, *self.once(AFTER_TASKS)]


def read_ranks(program: Program, replicas: int) -> list[Rank]:
    ranks = [Rank(position) for position in range(program.ranks)]
    for ring in program.rings:
        _join(ring, ranks)
    for op in program.startup:
        _section(op, op.rank, (STARTUP, None, None), ranks).ops.append(op)
    placement = dict(enumerate(program.placement))
    once = {kind: (kind, None, None) for kind in (*BEFORE_TASKS, *AFTER_TASKS)}
    for op in program.ops:
        position = placement.get(op.stage) if op.rank is None else op.rank  # type: ignore[arg-type]
        peer = op.attrs.get("peer_stage")
        key: Key | None = op.section, op.stage, peer
        if op.section not in TASKS:
            key = once.get(op.section or "") if peer is None else None
        _section(op, position, key, ranks).ops.append(op)
    for rank in ranks:
        for section in rank.sections.values():
            _survey(section, rank, replicas)
    return ranks


def _join(ring: Ring, ranks: list[Rank]) -> None:
    if ring.pair and (len(ring.positions) != 2 or ring.across_replicas):
        raise VerificationError(f"Ring {ring.id} is a pair, but does not hold two ranks.")
    for position in ring.positions:
        if position not in range(len(ranks)) or ring.id in ranks[position].rings:
            raise VerificationError(
                f"Ring {ring.id} holds rank {position} twice, or the pipeline has no such rank."
            )
        ranks[position].rings[ring.id] = ring


def _section(op: Op, position: int | None, key: Key | None, ranks: list[Rank]) -> Section:
    if key is None or position is None or not 0 <= position < len(ranks):
        raise VerificationError(
            f"No rank would run `{op.type}`, which has section={op.section!r}, stage={op.stage} "
            f"and rank={op.rank}. Make new ops with `beside`, from an op that is placed.",
            op.source,
        )
    sections = ranks[position].sections
    if key not in sections:
        sections[key] = Section(key, position)
    return sections[key]


def _survey(section: Section, rank: Rank, replicas: int) -> None:
    for op in section.ops:
        if op.type in ON_HOST and not (op.key is None and op.attrs.get("replica") is None):
            raise section.refusal(op, "must run on all replicas, and have no key.")
        if op.type in GATES and section.key[0] != "update":
            raise section.refusal(op, "is a gate, and only the update may be skipped.")
        if op.type in SYNCS:
            section.has_syncs = True
            if op.type == "c_sync_comm_stream":
                _ring_of(op, section, rank)
            continue
        if op.type in COMMUNICATION:
            ring = _ring_of(op, section, rank)
            _check_call(op, ring, section, replicas)
            section.calls.append((op, ring))
        section.reads.update(op.inputs)
        for name in op.outputs:
            if name in section.reads and name in op.inputs:
                section.overwrites.add(name)
        section.writes.update(op.outputs)
    section.writes.discard("")


def _ring_of(op: Op, section: Section, rank: Rank) -> Ring:
    ring_id = op.attrs.get("ring_id")
    if ring_id not in rank.rings:
        raise section.refusal(op, f"uses ring {ring_id}, which this rank is not in.")
    return rank.rings[ring_id]


def _check_call(op: Op, ring: Ring, section: Section, replicas: int) -> None:
    size = len(ring.positions) * (replicas if ring.across_replicas else 1)
    if op.type in ("send_v2", "recv_v2"):
        end = int(op.type == "recv_v2")
        if not ring.pair or ring.positions[end] != section.rank or op.attrs.get("peer") != 1 - end:
            raise section.refusal(op, f"goes against ring {ring.id}, or that ring is not a pair.")
        if op.inputs if end else op.outputs:
            raise section.refusal(op, "has both inputs and outputs.")
    elif ring.pair or size == 1:
        raise section.refusal(op, f"uses ring {ring.id}, which is a pair or holds one rank.")
    elif section.repeats:
        raise section.refusal(
            op, "would run for each micro-batch. Collectives belong in sections that run once."
        )
    elif op.inputs != op.outputs or len(set(op.inputs)) < len(op.inputs):
        raise section.refusal(op, "works in place, so must list each tensor once as both.")
    elif op.type == "broadcast" and op.attrs.get("root") not in range(size):
        raise section.refusal(op, f"has a root that is not among the {size} ranks of its ring.")
