"""Sorts a program's ops by rank, in the order in which one micro-batch meets them."""

import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from passes.analysis.sharding.experts import ops_at
from passes.analysis.sharding.search import TensorPlan
from passes.errors import TranspileError
from passes.ir import Op, Program, Trait
from passes.mesh import Mesh, Ring
from passes.ops.inserted import TRANSFERS
from passes.schedules.tasks import Transfer
from passes.sections import AFTER_TASKS, BEFORE_TASKS, TASKS, Section, SectionKey, name_stages
from passes.sharding import Owned

_BACKWARDS = (Section.RECV, Section.B, Section.BW, Section.SEND, Section.W)


class ListedSection(NamedTuple):
    key: SectionKey  # its section is None until the graph is cut
    ops: tuple[Op, ...]

    @property
    def title(self) -> str:
        section, stage, peer = self.key
        if section not in TASKS:
            return section or "main"
        way = {Section.SEND: f" to stage {peer}", Section.RECV: f" from stage {peer}"}
        return f"stage {stage} {section}{way.get(section, '')}"


class Issued(NamedTuple):
    """A task, or a transfer with its ring and the global rank at its other end."""

    kind: Section
    stage: int
    micro_batch: int
    ring_id: int | None = None
    peer: int | None = None


@dataclass(frozen=True)
class RankListing:
    rank: int
    replica: int | None  # None until the graph is cut
    stages: tuple[int, ...]
    sections: tuple[ListedSection, ...]  # the startup program, and then the step
    order: tuple[Issued, ...]
    same_as: int | None  # an earlier rank of the listing that runs the same ops
    hides_startup: bool = False
    tensor_rank: int | None = None  # these two if there are several
    context_rank: int | None = None

    @property
    def shown_sections(self) -> tuple[ListedSection, ...]:
        return self.sections[self.hides_startup :]

    @property
    def title(self) -> str:
        if self.replica is None:
            return f"rank {self.rank}: the whole graph, not yet cut"
        part = "" if self.context_rank is None else f", context rank {self.context_rank}"
        part += "" if self.tensor_rank is None else f", tensor rank {self.tensor_rank}"
        return f"rank {self.rank}: replica {self.replica}, {name_stages(self.stages)}{part}"


@dataclass(frozen=True)
class Listing:
    program: Program
    rings: tuple[tuple[Ring, tuple[int, ...]], ...]  # one for each group, with its global ranks
    ranks: tuple[RankListing, ...]
    tensors: TensorPlan

    @property
    def distinct_ranks(self) -> list[RankListing]:
        return [rank for rank in self.ranks if rank.same_as is None]

    def only(self, names: Collection[str], stage: int | None) -> "Listing":
        """Of a stage it keeps the ranks and the tasks, and the other sections that are named."""
        if not names and stage is None:
            return self

        def kept(section: ListedSection) -> ListedSection:
            name = section.key.section
            is_wanted = name in names or not names
            has_stages = name in TASKS or name is None
            ops = (
                op
                for op in section.ops
                if is_wanted and (stage is None or (op.stage == stage if has_stages else names))
            )
            return section._replace(ops=tuple(ops))

        ranks = []
        for rank in self.ranks:
            startup, *step = map(kept, rank.sections)
            order = [
                task
                for task in rank.order
                if stage in (None, task.stage) and (task.kind in names or not names)
            ]
            sections = (startup, *(section for section in step if section.ops))
            if (stage in (None, *rank.stages) or not rank.stages) and any(s.ops for s in sections):
                shown = replace(rank, sections=sections, order=tuple(order))
                ranks.append(replace(shown, hides_startup=not startup.ops))
        if not ranks:
            present = {section.title for rank in self.ranks for section in rank.sections}
            raise TranspileError(
                f"--section and --stage leave no op. There are: {', '.join(sorted(present))}."
            )
        return replace(self, ranks=tuple(ranks))


def shown_attrs(op: Op) -> dict[str, Any]:
    """Its attributes, and then what the compiler has noted of it."""
    peer = {} if op.peer_stage is None else {"peer_stage": op.peer_stage}
    return {**op.attrs, **{trait.value: True for trait in Trait if trait in op.traits}, **peer}


def list_ranks(
    program: Program, mesh: Mesh, ranks: Iterable[int], tensors: TensorPlan | None = None
) -> Listing:
    """Works between any two passes: an op that has no rank yet is on all of them."""
    is_cut = program.schedule is not None
    startup = _by_pipeline_rank(program.startup, program, mesh)
    main = _by_pipeline_rank(program.ops, program, mesh)
    first: dict[tuple[int, int], RankListing] = {}
    owned = (each.expert for each in program.shardings.values() if isinstance(each.expert, Owned))
    owners = next((each.parts for each in owned), 1)
    listed = []
    for rank in ranks:
        at = mesh.coordinates(rank)
        key = at.pipeline if is_cut else 0, at.expert % owners
        if twin := first.get(key):
            sections = twin.sections
        else:
            own = tuple(ops_at(startup[at.pipeline], program, at))
            step = _sections(ops_at(main[at.pipeline], program, at))
            sections = (ListedSection(SectionKey(Section.STARTUP), own), *step)
        same_as = twin.rank if twin else None
        if is_cut:
            stages, order = program.stages_on(at.pipeline), _order(program, mesh, rank, sections)
            listing = RankListing(rank, at.data, tuple(stages), sections, order, same_as)
            listing = replace(listing, context_rank=at.context if mesh.context > 1 else None)
            listed.append(replace(listing, tensor_rank=at.tensor if mesh.tensor > 1 else None))
        else:
            listed.append(RankListing(rank, None, (), sections, (), same_as))
        first.setdefault(key, listed[-1])
    by_id = sorted(program.rings, key=lambda ring: ring.id)
    rings = tuple((ring, group) for ring in by_id for group in mesh.groups(ring))
    return Listing(program, rings, tuple(listed), tensors or TensorPlan())


def _by_pipeline_rank(ops: Iterable[Op], program: Program, mesh: Mesh) -> list[list[Op]]:
    found: list[list[Op]] = [[] for _ in range(mesh.pipeline)]
    for op in ops:
        is_placed = program.schedule is not None and (op.rank, op.stage) != (None, None)
        ranks = [program.rank_of(op)] if is_placed else range(mesh.pipeline)
        for rank in ranks:
            found[rank].append(op)
    return found


def _sections(ops: Iterable[Op]) -> list[ListedSection]:
    grouped: dict[SectionKey, list[Op]] = defaultdict(list)
    for op in ops:
        grouped[op.section_key].append(op)
    return [ListedSection(key, tuple(grouped[key])) for key in sorted(grouped, key=_turn)]


def _turn(key: SectionKey) -> tuple[int, ...]:
    section, stage, peer = key.section, key.stage or 0, key.peer_stage or 0
    if section in BEFORE_TASKS:
        return 0, BEFORE_TASKS.index(section)
    if section in (Section.F, Section.RECV if peer < stage else Section.SEND):
        return 1, stage, TASKS.index(section), peer
    if section == Section.WHOLE:
        return 1, sys.maxsize
    if section in TASKS:
        return 2, -stage, _BACKWARDS.index(section), -peer
    return (3, AFTER_TASKS.index(section)) if section in AFTER_TASKS else (4,)


def _order(
    program: Program, mesh: Mesh, rank: int, sections: Sequence[ListedSection]
) -> tuple[Issued, ...]:
    assert program.schedule is not None
    ops = (op for section in sections for op in section.ops)
    ring_ids = {op.section_key: op.attrs["ring_id"] for op in ops if op.type in TRANSFERS}
    order, pipeline = [], mesh.along(rank, "pipeline")
    for task in (program.orders or program.schedule.ranks)[mesh.coordinates(rank).pipeline]:
        if isinstance(task, Transfer):
            ring_id, peer = ring_ids.get(task.section_key), program.placement[task.peer_stage]
            order.append(Issued(task.kind, task.stage, task.micro_batch, ring_id, pipeline[peer]))
        else:
            order.append(Issued(*task))
    return tuple(order)
