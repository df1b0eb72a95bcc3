"""Follows parts and partial sums on each axis through each rank's step.

The rest of the verifier takes every name for the whole value that it stands for, and so sees
through the ops that only reshard. This shows that it may: each op gets operands with placements
that its rule allows. Within a replica, all that is read as whole is also the same on every rank.
Replicas have rows of their own, so on the data axis that is left to the terms.
"""

from collections.abc import Iterable

from passes.analysis.phases import Phases
from passes.analysis.sharding.following import shards_among
from passes.analysis.sharding.propagation import Strategy
from passes.analysis.sharding.summary import describe
from passes.errors import VerificationError
from passes.ir import FORWARD, Op, Program
from passes.mesh import AXIS_RINGS, EXPERT_RING
from passes.ops.inserted import (
    COLLECTIVES,
    IN_PLACE_COLLECTIVES,
    RESHARDING,
    ROUTING,
    SYNCS,
    axis_of,
    is_sum,
)
from passes.planner.plan import Plan
from passes.sections import Section
from passes.sharding import OWN, PARTIAL, REPLICATED, Placement
from passes.verifier.axes import RULES_BY_AXIS, AxisRules, Placements
from passes.verifier.experts import ExpertRules
from passes.verifier.orders import Timetable
from passes.verifier.sections import Rank, RankSection

Completed = set[tuple[int, str]]  # the id of a collective, and a partial sum that it adds up


def check_shardings(
    program: Program, plan: Plan, phases: Phases, tables: list[Timetable]
) -> Completed:
    """Returns the partial sums on the data axis, which stand for their whole already."""
    mesh, completed = plan.layout.mesh, Completed()
    ops = (*program.startup, *program.ops)
    resharded = {axis_of(op) for op in ops if op.type in RESHARDING}
    if not resharded <= AXIS_RINGS.keys():
        raise VerificationError(f"Values can be resharded only on the axes {tuple(AXIS_RINGS)}.")
    for axis, kind in (RULES_BY_AXIS | {"expert": ExpertRules}).items():
        recorded = ((name, each.on(axis)) for name, each in program.shardings.items())
        declared = {name: each for name, each in recorded if each not in (REPLICATED, OWN)}
        is_used = axis in resharded or bool(declared) or any(map(kind.concerns, ops))
        if getattr(mesh, axis) == 1:
            if is_used:
                raise VerificationError(
                    f"The program shards values on an axis of one rank: {axis}."
                )
        elif is_used or not kind.has_own_rows:
            checker = _Checker(kind(program, plan, phases), declared)
            for table in tables:
                checker.check(table.rank, table.rank.once([Section.STARTUP]))
                checker.check(table.rank, table.rank.step(table.first_route))
            completed |= checker.completed if kind.has_own_rows else set()
    return completed


class _Checker:
    def __init__(self, rules: AxisRules, declared: dict[str, Placement]) -> None:
        self.rules, self.program, self.axis = rules, rules.program, rules.axis
        self.declared, self.completed = declared, Completed()
        rules.check_declared(declared)

    def check(self, rank: Rank, sections: Iterable[RankSection]) -> None:
        self.rank = rank
        self.partial: dict[str, tuple[Op, RankSection]] = {}  # with where each arose
        self.zeros: set[str] = set()  # as good as a partial sum
        self.flags: set[str] = set()  # each rank has looked only at its own parts
        self.seed: Op | None = None
        for section in sections:
            for op in section.ops:
                if op.type not in SYNCS:
                    self._visit(op, section)
        lasting = {*self.program.state, *self.program.gradients.values()}
        for name, (op, section) in self.partial.items():
            may_be_fetched = op.role == FORWARD and op.type not in RESHARDING
            if may_be_fetched or name in lasting:
                way_out = f"Add it up on ring {AXIS_RINGS[self.axis]}."
                raise section.refusal(op, f"leaves `{name}` a partial sum. {way_out}")

    def _placement(self, name: str) -> Placement:
        return PARTIAL if name in self.partial else self.declared.get(name, REPLICATED)

    def _visit(self, op: Op, section: RankSection) -> None:
        given = tuple(map(self._placement, op.inputs))
        ring = self.rank.rings[op.attrs["ring_id"]] if op.type in IN_PLACE_COLLECTIVES else None
        if op.type in COLLECTIVES and not self._has_all_parts(op, given):
            raise section.refusal(op, "uses a ring that does not have each part once.")
        if ring and isinstance(self.rules, ExpertRules) and ring.id != EXPERT_RING:
            if problem := self.rules.misfit_on(ring, op, given):
                raise section.refusal(op, problem)
            if ring.across_replicas and not (ring.within or ring.across):
                self.flags.difference_update(op.inputs if op.type == "all_reduce" else ())
            return
        if ring and self.axis in ring.axes:
            self._collective(op, given, section)
            return
        if unsure := self.flags.intersection(op.inputs):
            problem = f"reads `{min(unsure)}`, which differs between {self.axis} ranks."
            raise section.refusal(op, problem)
        if ring and ring.axis and is_sum(op):  # it is linear, and its ranks all run the same ops
            self.zeros.difference_update(op.outputs)
            return
        declared = tuple(self.declared.get(name, REPLICATED) for name in op.outputs)
        if op.type == "accumulate" and op.inputs[0] in self.zeros and given[1] is PARTIAL:
            given = (PARTIAL if given[0] is REPLICATED else given[0], *given[1:])
        for strategy in self.rules.strategies(op, given, declared):
            if strategy and strategy.inputs == given and _gives(strategy, op, declared):
                self._check_seed(op, section, declared)
                self._note(op, section, strategy)
                return
        raise section.refusal(op, self._misfit(op, given, declared))

    def _has_all_parts(self, op: Op, given: Placements) -> bool:
        """Within groups of replicas, parts belong together, and across them their copies do."""
        ring = self.rank.rings[op.attrs["ring_id"]]
        if self.axis == "expert" and (ring.id == EXPERT_RING or op.type in ROUTING):
            return ring.axis == "expert" and ring.within == self.rules.parts
        if self.axis != "data" or "data" not in ring.axes:
            return True
        results = [self.declared.get(name, REPLICATED) for name in op.outputs]
        parts = {shard.parts for _, shard in shards_among((*given, *results))}
        if ring.across:
            return parts == {ring.across} and len(shards_among(given)) == len(given)
        if PARTIAL in given and op.section == Section.UPDATE:
            parts.add(self.rules.parts)
        size = ring.within or self.rules.plan.layout.mesh.data
        return parts == {size} or not (parts or ring.within)

    def _note(self, op: Op, section: RankSection, strategy: Strategy) -> None:
        self.zeros.difference_update(op.outputs)
        if op.type == "zero_bucket" or (op.type == "fill_constant" and not op.attrs["value"]):
            self.zeros.update(op.outputs)
        if op.type == "check_finite_and_unscale" and shards_among(strategy.inputs):
            self.flags.add(op.outputs[-1])
        if op.type == "reduce_scatter" and axis_of(op) == self.axis:
            self._complete(op)
        for name, placement in zip(op.outputs, strategy.outputs):
            self.partial.pop(name, None)
            if name and placement is PARTIAL:
                self.partial[name] = op, section

    def _complete(self, op: Op) -> None:
        for name in op.inputs:
            if self.partial.pop(name, None):
                self.completed.add((id(op), name))

    def _collective(self, op: Op, given: Placements, section: RankSection) -> None:
        is_alone = self.rank.rings[op.attrs["ring_id"]].axis == self.axis
        if op.type == "broadcast" and not (is_alone or self.rules.has_own_rows):
            raise section.refusal(
                op,
                f"reaches {self.axis} ranks and others. Use their own ring.",
            )
        allowed = self.rules.addends if is_sum(op) else (REPLICATED,)
        if self.rank.rings[op.attrs["ring_id"]].across:
            return
        if op.type == "all_gather_rows" and not self.rules.has_own_rows:
            allowed = ()
        for name, placement in zip(op.inputs, given):
            if placement not in allowed:
                problem = f"joins the {self.axis} ranks' `{name}`, which is {describe(placement)}."
                raise section.refusal(op, problem)
            if name in self.flags and op.type != "all_reduce":
                raise section.refusal(op, f"keeps only one {self.axis} rank's `{name}`.")
        self.flags.difference_update(op.inputs)
        self._complete(op)

    def _check_seed(self, op: Op, section: RankSection, declared: Placements) -> None:
        if op.type == "seed":
            self.seed = op
        draws = op.random and section.key.section != Section.STARTUP and self.axis != "data"
        is_split = bool(shards_among(declared))
        if draws and self.seed and (self.axis in self.seed.attrs.get("split", ())) != is_split:
            problem = f"must draw alike on the {self.axis} ranks if it is whole, and apart if not."
            raise section.refusal(op, problem)

    def _misfit(self, op: Op, given: Placements, declared: Placements) -> str:
        if partial := next((name for name in op.inputs if name in self.partial), None):
            return f"reads `{partial}`, of which each {self.axis} rank has only a partial sum."
        pairs = zip(op.inputs + op.outputs, given + declared)
        listed = ", ".join(f"`{name}` {describe(placement)}" for name, placement in pairs if name)
        return f"cannot work with {listed} on the {self.axis} axis."


def _gives(strategy: Strategy, op: Op, declared: Placements) -> bool:
    made = (REPLICATED if each is PARTIAL else each for each in strategy.outputs)
    return all(not name or own == wanted for name, own, wanted in zip(op.outputs, made, declared))
