"""Reads a program as the runtime does: as each rank's sections, and the rings that it is in."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from passes.errors import VerificationError
from passes.ir import Op, Program
from passes.mesh import Mesh, Ring
from passes.ops.inserted import (
    COMMUNICATION,
    GATES,
    IN_PLACE_COLLECTIVES,
    ON_HOST,
    RESHARDING,
    SYNCS,
    TRANSFERS,
    axis_of,
)
from passes.sections import AFTER_TASKS, BEFORE_TASKS, ONCE, TASKS, Section, SectionKey


@dataclass(eq=False)
class RankSection:
    key: SectionKey
    rank: int
    ops: list[Op] = field(default_factory=list)
    calls: list[tuple[Op, Ring]] = field(default_factory=list)  # its transfers and collectives
    reads: set[str] = field(default_factory=set)
    writes: set[str] = field(default_factory=set)
    overwrites: set[str] = field(default_factory=set)
    has_syncs: bool = False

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
    pipeline_rank: int
    sections: dict[SectionKey, RankSection] = field(default_factory=dict)
    rings: dict[int, Ring] = field(default_factory=dict)

    def once(self, kinds: Iterable[Section]) -> list[RankSection]:
        return [self.sections[key] for key in map(SectionKey, kinds) if key in self.sections]

    def step(self, tasks: Iterable[RankSection]) -> list[RankSection]:
        return [*self.once(BEFORE_TASKS), *tasks, *self.once(AFTER_TASKS)]


def read_ranks(program: Program, mesh: Mesh) -> list[Rank]:
    ranks = [Rank(pipeline_rank) for pipeline_rank in range(program.ranks)]
    for ring in program.rings:
        _join(ring, ranks)
    for op in program.startup:
        _add(op, op.rank, SectionKey(Section.STARTUP), ranks)
    placement: dict[int | None, int] = dict(enumerate(program.placement))
    once = {SectionKey(kind) for kind in (*ONCE, Section.COUNT)}
    for op in program.ops:
        key = op.section_key
        where = placement.get(op.stage) if op.rank is None else op.rank
        _add(op, where, key if op.section in TASKS or key in once else None, ranks)
    for rank in ranks:
        for section in rank.sections.values():
            _survey(section, rank, mesh)
    return ranks


def _join(ring: Ring, ranks: list[Rank]) -> None:
    if ring.pair and (len(ring.pipeline_ranks) != 2 or ring.across_replicas):
        raise VerificationError(f"Ring {ring.id} is a pair, but does not hold two ranks.")
    for pipeline_rank in ring.pipeline_ranks:
        if pipeline_rank not in range(len(ranks)) or ring.id in ranks[pipeline_rank].rings:
            raise VerificationError(
                f"Ring {ring.id} holds rank {pipeline_rank} twice, "
                "or the pipeline has no such rank."
            )
        ranks[pipeline_rank].rings[ring.id] = ring


def _add(op: Op, pipeline_rank: int | None, key: SectionKey | None, ranks: list[Rank]) -> None:
    if key is None or pipeline_rank is None or not 0 <= pipeline_rank < len(ranks):
        raise VerificationError(
            f"No rank would run `{op.type}`, which has section={op.section!r}, stage={op.stage} "
            f"and rank={op.rank}. Make new ops with `beside`, from an op that is placed.",
            op.source,
        )
    sections = ranks[pipeline_rank].sections
    if key not in sections:
        sections[key] = RankSection(key, pipeline_rank)
    # Calls are told apart by their identity, and a pass may list one op twice.
    sections[key].ops.append(replace(op) if op.type in COMMUNICATION else op)


def _survey(section: RankSection, rank: Rank, mesh: Mesh) -> None:
    for op in section.ops:
        if op.type in ON_HOST and op.key is not None:
            raise section.refusal(op, "runs on the host, and so must have no key.")
        if op.type in GATES and section.key.section != Section.UPDATE:
            raise section.refusal(op, "is a gate, and only the update may be skipped.")
        if op.type in SYNCS:
            section.has_syncs = True
            if op.type == "c_sync_comm_stream":
                _ring_of(op, section, rank)
            continue
        if op.type in COMMUNICATION:
            ring = _ring_of(op, section, rank)
            _check_call(op, ring, section, mesh)
            section.calls.append((op, ring))
        section.reads.update(op.inputs)
        section.overwrites.update(op.overwrites)
        section.writes.update(op.outputs)
    section.writes.discard("")


def _ring_of(op: Op, section: RankSection, rank: Rank) -> Ring:
    ring_id = op.attrs.get("ring_id")
    if ring_id not in rank.rings:
        raise section.refusal(op, f"uses ring {ring_id}, which this rank is not in.")
    return rank.rings[ring_id]


def _check_call(op: Op, ring: Ring, section: RankSection, mesh: Mesh) -> None:
    size = mesh.group_size(ring)
    if op.type in TRANSFERS:
        end = int(op.type == "recv_v2")
        is_at_its_end = ring.pair and ring.pipeline_ranks[end] == section.rank
        if not is_at_its_end or op.attrs.get("peer") != 1 - end:
            raise section.refusal(op, f"goes against ring {ring.id}, or that ring is not a pair.")
        if op.inputs if end else op.outputs:
            raise section.refusal(op, "has both inputs and outputs.")
    elif ring.pair or size == 1:
        raise section.refusal(op, f"uses ring {ring.id}, which is a pair or holds one rank.")
    elif op.type in RESHARDING and (ring.axis is None or ring.axis != axis_of(op)):
        raise section.refusal(op, f"uses ring {ring.id}, which is not that of one axis.")
    elif op.overwrites != _overwritten(op) or len(set(op.inputs)) < len(op.inputs):
        raise section.refusal(
            op, "must list each tensor once, and those that it overwrites as both."
        )
    elif op.type == "broadcast" and op.attrs.get("root") not in range(size):
        raise section.refusal(op, f"has a root that is not among the {size} ranks of its ring.")


def _overwritten(op: Op) -> tuple[str, ...]:
    """The operands that a collective works on in place."""
    if op.type == "all_gather_into":
        return op.inputs[: len(op.inputs) // 2]
    return op.inputs if op.type in IN_PLACE_COLLECTIVES else ()
