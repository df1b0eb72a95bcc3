"""Follows parts and partial sums on one axis through each rank's step.

The rest of the verifier takes every name for the whole value that it stands for, and so sees
through the ops that only reshard. This shows that it may: each op gets operands with placements
that its rule allows. On the tensor axis, all that is read as whole is also the same on every rank.
Replicas have rows of their own, so on the data axis that is left to the terms.
"""

from collections.abc import Iterable, Iterator

from passes.analysis.sharding.following import ANY_PLACEMENT, passes_partial_sums, shards_among
from passes.analysis.sharding.gradients import Gradients
from passes.analysis.sharding.propagation import Propagation, Strategy
from passes.analysis.sharding.summary import describe
from passes.analysis.sharding.updates import PlainPropagation
from passes.errors import VerificationError
from passes.ir import BACKWARD, FORWARD, OPTIMIZE, Op, Program
from passes.mesh import AXIS_RINGS
from passes.ops.inserted import IN_PLACE_COLLECTIVES, RESHARDING, SYNCS, axis_of, sources_of
from passes.ops.registry import rule_of
from passes.planner.plan import Plan
from passes.sections import Section
from passes.sharding import PARTIAL, REPLICATED, Placement, Shard
from passes.verifier.orders import Timetable
from passes.verifier.sections import Rank, RankSection

Completed = set[tuple[int, str]]  # the id of a collective, and a partial sum that it adds up
Placements = tuple[Placement, ...]


def check_shardings(
    program: Program, plan: Plan, tables: list[Timetable], originals: dict[int, Op]
) -> Completed:
    """Returns the partial sums on the data axis, which stand for their whole already."""
    mesh, completed = plan.layout.mesh, Completed()
    resharded = {axis_of(op) for op in (*program.startup, *program.ops) if op.type in RESHARDING}
    if not resharded <= AXIS_RINGS.keys():
        raise VerificationError(f"Values can be resharded only on the axes {tuple(AXIS_RINGS)}.")
    for axis in AXIS_RINGS:
        is_used = axis in resharded or bool(program.shards_on(axis))
        if getattr(mesh, axis) == 1 and is_used:
            raise VerificationError(f"The program shards values on an axis of one rank: {axis}.")
        if is_used or (axis == "tensor" and mesh.tensor > 1):
            checker = _Checker(program, plan, axis, originals)
            for table in tables:
                checker.check(table.rank, table.rank.once([Section.STARTUP]))
                checker.check(table.rank, table.rank.step(table.first_route))
            completed = checker.completed if axis == "data" else completed
    return completed


class _Checker:
    def __init__(self, program: Program, plan: Plan, axis: str, originals: dict[int, Op]) -> None:
        self.program, self.originals, self.axis = program, originals, axis
        self.parts, self.shards = getattr(plan.layout.mesh, axis), program.shards_on(axis)
        self.has_own_rows, self.completed = axis == "data", Completed()
        self.gradients = Gradients(plan.placed)
        if self.has_own_rows:
            self.rules: Propagation = PlainPropagation(program, program.types)
        else:
            self.rules = Propagation(plan.placed, program.types, plan.tensors.extents)
        for name, shard in self.shards.items():
            if shard.parts != self.parts or not self.rules.fits(name, shard):
                raise VerificationError(f"`{name}` is {program.types[name]}, and has no {shard}.")
        held = {} if self.has_own_rows else plan.tensors.shards
        for name, state in plan.placed.state.items():
            if state.kind != "optimizer" and self.shards.get(name) != held.get(name):
                raise VerificationError(f"`{name}` is not split as the ranks hold it.")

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
            may_be_fetched = op.role == FORWARD and op.type != "reshard"
            if may_be_fetched or name in lasting:
                ring = AXIS_RINGS[self.axis]
                raise section.refusal(
                    op, f"leaves `{name}` a partial sum. Add it up on ring {ring}."
                )

    def _placement(self, name: str) -> Placement:
        return PARTIAL if name in self.partial else self.shards.get(name, REPLICATED)

    def _visit(self, op: Op, section: RankSection) -> None:
        given = tuple(map(self._placement, op.inputs))
        if (
            op.type in IN_PLACE_COLLECTIVES
            and self.axis in self.rank.rings[op.attrs["ring_id"]].axes
        ):
            self._collective(op, given, section)
            return
        if unsure := self.flags.intersection(op.inputs):
            problem = f"reads `{min(unsure)}`, which differs between {self.axis} ranks."
            raise section.refusal(op, problem)
        declared = tuple(self.shards.get(name, REPLICATED) for name in op.outputs)
        if op.type == "accumulate" and op.inputs[0] in self.zeros and given[1] is PARTIAL:
            given = (PARTIAL if given[0] is REPLICATED else given[0], *given[1:])
        for strategy in self._strategies(op, given, declared):
            if strategy and strategy.inputs == given and _gives(strategy, op, declared):
                self._check_seed(op, section, declared)
                self._note(op, section, strategy)
                return
        raise section.refusal(op, self._misfit(op, given, declared))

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

    def _addends(self) -> Placements:
        """What a sum over the axis may take. A replica's own value is an addend too."""
        return (PARTIAL, REPLICATED) if self.has_own_rows else (PARTIAL,)

    def _collective(self, op: Op, given: Placements, section: RankSection) -> None:
        is_alone = self.rank.rings[op.attrs["ring_id"]].axis == self.axis
        if op.type == "broadcast" and not (is_alone or self.has_own_rows):
            raise section.refusal(op, "reaches tensor ranks and others. Use ring 0 for the first.")
        allowed = self._addends() if _adds(op) else (REPLICATED,)
        if op.type == "all_gather_rows" and not self.has_own_rows:
            allowed = ()
        for name, placement in zip(op.inputs, given):
            if placement not in allowed:
                problem = f"joins the {self.axis} ranks' `{name}`, which is {describe(placement)}."
                raise section.refusal(op, problem)
            if name in self.flags and op.type != "all_reduce":
                raise section.refusal(op, f"keeps only one {self.axis} rank's `{name}`.")
        self.flags.difference_update(op.inputs)
        self._complete(op)

    def _strategies(
        self, op: Op, given: Placements, declared: Placements
    ) -> Iterator[Strategy | None]:
        """Those that the op's rule allows, and that have something of what it was given."""
        if op.key is None and op.type in RESHARDING:
            yield self._resharding(op, given, declared)
            return
        if op.key is None and (own := self._inserted(op, given, declared)):
            yield from own
            return
        yield Strategy.all(op)
        if passes_partial_sums(op, self.program):
            yield Strategy.all(op, PARTIAL)
        # An accumulator knows its sizes, where the gradient that it stands for may not.
        original = op if op.key is None or op.role == OPTIMIZE else self.originals[op.key]
        shards = shards_among(given + declared)
        if op.key is None or original.role != BACKWARD or original.forward is None:
            for position, shard in shards:
                found = self.rules.around(original, position, shard)
                # Paddle's own cross entropy would take the softmax of a rank's classes alone.
                is_by_classes = found and rule_of(op.type).vocabulary == 0
                yield None if is_by_classes and found and found.inputs[1] is REPLICATED else found
            return
        yield self.gradients.on_partial_sums(op.key)
        forward = self.gradients.forward[original.forward]
        if counterparts := self.gradients.counterparts(op.key):
            for position, shard in shards:
                for place in counterparts[position].positions:
                    found = self.rules.around(forward, place, shard)
                    yield found and self.gradients.strategy(op.key, found)

    def _resharding(self, op: Op, given: Placements, declared: Placements) -> Strategy | None:
        sources = given[-len(sources_of(op)) :]
        if (axis := axis_of(op)) != self.axis:
            # An axis that cuts later cuts what this op changes, and so must leave it whole.
            order = list(AXIS_RINGS)
            is_nested = order.index(self.axis) > order.index(axis or "") and shards_among(given)
            is_lost = PARTIAL in given and not passes_partial_sums(op, self.program)
            return None if is_nested or is_lost else Strategy(given, sources)
        if op.attrs.get("partial"):
            return None if PARTIAL in given else Strategy(given, (PARTIAL,))
        is_allowed = map(self._changes, [op.type] * len(sources), sources, declared)
        return Strategy(given, declared) if all(is_allowed) else None

    def _changes(self, type: str, source: Placement, result: Placement) -> bool:
        """Whether an op of this type turns the one placement into the other."""
        if not isinstance(result, Shard):
            return type in ("all_gather", "all_gather_into") and isinstance(source, Shard)
        if isinstance(source, Shard):
            return type == "all_to_all" and source.dim != result.dim
        if type == "reduce_scatter":
            return source in self._addends()
        return type in ("reshard", "view_shards") and source is REPLICATED

    def _inserted(self, op: Op, given: Placements, declared: Placements) -> list[Strategy | None]:
        x = next(iter(given), REPLICATED)
        if op.type in ANY_PLACEMENT:
            # A sum along another axis is linear, and all of its ranks run the same ops.
            keeps_sums = _adds(op) and self.rank.rings[op.attrs["ring_id"]].axis
            in_place = tuple(map(self._placement, op.outputs))
            return [Strategy(given, in_place) if keeps_sums or PARTIAL not in given else None]
        match op.type:
            case "convert" if isinstance(x, Shard):
                shapes = {self.program.types[name].shape for name in (*op.inputs, *op.outputs)}
                return [Strategy(given, given) if len(shapes) == 1 else None]
            case "fast_layer_norm_grad" | "fast_gain_grad" if given[-1] is PARTIAL:
                operands = (*[REPLICATED] * (len(given) - 1), PARTIAL)
                return [Strategy(operands, (PARTIAL,) * len(declared))]
            case "accumulate" if x is PARTIAL:
                return [Strategy((PARTIAL, PARTIAL, REPLICATED)[: len(given)], (PARTIAL,))]
            case "softmax_statistics" | "split_cross_entropy" if self.axis == "tensor":
                *rest, classes = self.program.types[op.inputs[0]].shape
                shard = Shard(len(rest), (classes,), self.parts)
                results = (PARTIAL,) if op.type == "softmax_statistics" else (shard, REPLICATED)
                return [Strategy((shard, REPLICATED, REPLICATED)[: len(given)], results)]
        return []

    def _check_seed(self, op: Op, section: RankSection, declared: Placements) -> None:
        if op.type == "seed":
            self.seed = op
        draws = op.random and section.key.section != Section.STARTUP and self.axis == "tensor"
        is_split = bool(shards_among(declared))
        if draws and self.seed and self.seed.attrs.get("split", False) != is_split:
            problem = "must draw alike on the tensor ranks if it is whole, and apart if not."
            raise section.refusal(op, problem)

    def _misfit(self, op: Op, given: Placements, declared: Placements) -> str:
        if partial := next((name for name in op.inputs if name in self.partial), None):
            return f"reads `{partial}`, of which each {self.axis} rank has only a partial sum."
        pairs = zip(op.inputs + op.outputs, given + declared)
        listed = ", ".join(f"`{name}` {describe(placement)}" for name, placement in pairs if name)
        return f"cannot work with {listed} on the {self.axis} axis."


def _adds(op: Op) -> bool:
    return op.type == "all_reduce" and op.attrs.get("reduce", "sum") == "sum"


def _gives(strategy: Strategy, op: Op, declared: Placements) -> bool:
    made = (REPLICATED if each is PARTIAL else each for each in strategy.outputs)
    return all(not name or own == wanted for name, own, wanted in zip(op.outputs, made, declared))
