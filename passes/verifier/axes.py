"""The placements with which an op may run, on each axis that can shard a value."""

import functools
from collections.abc import Iterator, Mapping

from passes.analysis.phases import Phases
from passes.analysis.sharding import own_rows
from passes.analysis.sharding.following import ANY_PLACEMENT, passes_partial_sums, shards_among
from passes.analysis.sharding.gradients import Gradients
from passes.analysis.sharding.propagation import Propagation, Strategy
from passes.analysis.sharding.updates import PlainPropagation
from passes.errors import VerificationError
from passes.ir import BACKWARD, FORWARD, GLOBAL_ROWS, OPTIMIZE, REPLICA_ROWS, Op, Program, Trait
from passes.ops.inserted import OFFLOADING, RESHARDING, ROUTING, axis_of, sums_of
from passes.ops.nn import needs_moments
from passes.ops.registry import rule_of
from passes.planner.plan import Plan
from passes.sharding import AVERAGE, PARTIAL, REPLICATED, Placement, Rows, Scaled, Shard

Placements = tuple[Placement, ...]
Strategies = Iterator[Strategy | None]
_FAST_GRADIENTS = ("fast_layer_norm_grad", "fast_gain_grad")  # with their originals' operands


class AxisRules:
    """What holds on any axis. `given` are an op's operands, and `declared` its results."""

    axis: str
    has_own_rows = False  # and so a whole value may differ between the ranks
    addends: Placements = (PARTIAL,)  # what a sum over the axis may take

    def __init__(self, program: Program, plan: Plan, rules: Propagation) -> None:
        self.program, self.plan, self.rules = program, plan, rules
        self.weights = next((each for each in plan.weights if each.group.axis == self.axis), None)
        self.parts = (
            self.weights.group.parts if self.weights else getattr(plan.layout.mesh, self.axis)
        )
        self.gradients = Gradients(plan.placed)

    @staticmethod
    def concerns(op: Op) -> bool:
        """Whether an op that reshards nothing relies on this axis's placements."""
        return False

    def held(self) -> Mapping[str, Placement]:
        """The parts of weights that the runtime gives each rank."""
        return self.weights.weights if self.weights else {}

    def check_declared(self, declared: Mapping[str, Placement]) -> None:
        for name, placement in declared.items():
            if not self._fits(name, placement):
                type = self.program.types[name]
                raise VerificationError(f"`{name}` is {type}, and has no {placement}.")
        for name, state in self.plan.placed.state.items():
            if state.kind != "optimizer" and declared.get(name) != self.held().get(name):
                raise VerificationError(f"`{name}` is not split as the ranks hold it.")

    def strategies(self, op: Op, given: Placements, declared: Placements) -> Strategies:
        """Those that the op's rule allows, and that have something of what it was given."""
        if op.key is None and op.type in RESHARDING:
            is_own = axis_of(op) == self.axis
            yield self._resharding(op, given, declared) if is_own else self._passing(op, given)
        elif op.key is None and op.type in ROUTING:
            yield (
                Strategy.all(op)
                if op.type == "route"
                else Strategy((REPLICATED, given[1]), given[1:])
            )
        elif op.key is None and op.type in OFFLOADING:
            sources = given[-len(op.outputs) :]
            yield Strategy(sources * (len(given) // len(sources)), sources)
        elif op.key is None and op.type in ANY_PLACEMENT:
            yield None if PARTIAL in given else Strategy(given, declared)
        else:
            yield from self._computing(op, given, declared)

    def _fits(self, name: str, placement: Placement) -> bool:
        if not isinstance(placement, Shard):
            return False
        return placement.parts == self.parts and self.rules.fits(name, placement)

    def _computing(self, op: Op, given: Placements, declared: Placements) -> Strategies:
        yield Strategy.all(op)
        if passes_partial_sums(op, self.program):
            yield Strategy.all(op, PARTIAL)
        if op.key is None and op.type == "accumulate" and given[0] is PARTIAL:
            yield Strategy((PARTIAL, PARTIAL, REPLICATED)[: len(given)], (PARTIAL,))
        if op.key is None and op.type == "addend":
            yield Strategy((PARTIAL, REPLICATED)[: len(given)], (PARTIAL,))
        if op.key is None or op.role == OPTIMIZE:
            for position, shard in shards_among(given + declared):
                yield self.rules.around(op, position, shard)

    def _passing(self, op: Op, given: Placements) -> Strategy | None:
        """An axis that cuts later would cut what this op changes, and so must leave it whole."""
        sources, changed = given[-len(op.outputs) :], axis_of(op) or ""
        for name in (*op.inputs, *op.outputs):
            order = [axis for axis, _ in self.program.sharding_of(name).shards()]
            own, other = (self.program.sharding_of(name).on(x) for x in (self.axis, changed))
            is_later = changed in order and self.axis in order[order.index(changed) :]
            is_apart = isinstance(own, Shard) and isinstance(other, Shard) and own.dim != other.dim
            if is_later and not is_apart:
                return None
        targets = given[: len(op.outputs)] if op.overwrites else sources
        return Strategy(given, sources) if targets == sources else None

    def _resharding(self, op: Op, given: Placements, declared: Placements) -> Strategy | None:
        is_of_tokens = any(each.length for _, each in shards_among(given + declared))
        if op.type == "reshard" and op.attrs.get("tokens", False) != is_of_tokens:
            return None
        if op.attrs.get("partial"):
            is_known = given[0] is REPLICATED or isinstance(given[0], Shard)
            return Strategy(given, (PARTIAL,)) if is_known else None
        pairs = zip(given[-len(op.outputs) :], declared)
        is_allowed = all(self._changes(op.type, source, result) for source, result in pairs)
        return Strategy(given, declared) if is_allowed else None

    def _changes(self, type: str, source: Placement, result: Placement) -> bool:
        """Whether an op of this type turns the one placement into the other."""
        if not isinstance(result, Shard):
            is_gather = type in ("all_gather", "all_gather_into") and result is REPLICATED
            return is_gather and isinstance(source, Shard)
        if isinstance(source, Shard):
            return type == "all_to_all" and source.dim != result.dim
        if type == "reduce_scatter":
            return source in self.addends
        return type in ("reshard", "view_shards") and source is REPLICATED


class TensorRules(AxisRules):
    axis = "tensor"

    def __init__(self, program: Program, plan: Plan, phases: Phases) -> None:
        extents = plan.splits(self.axis).extents
        super().__init__(program, plan, Propagation(plan.placed, program.types, extents))

    def held(self) -> Mapping[str, Placement]:
        return self.plan.tensors.shards

    def _computing(self, op: Op, given: Placements, declared: Placements) -> Strategies:
        if op.key is None and op.type in ("softmax_statistics", "split_cross_entropy"):
            *rest, classes = self.program.types[op.inputs[0]].shape
            shard = Shard(len(rest), (classes,), self.parts)
            results = (PARTIAL,) if op.type == "softmax_statistics" else (shard, REPLICATED)
            yield Strategy((shard, REPLICATED, REPLICATED)[: len(given)], results)
        else:
            yield from self._as_planned(op, given, declared)

    def _as_planned(self, op: Op, given: Placements, declared: Placements) -> Strategies:
        yield from super()._computing(op, given, declared)
        if op.key is None and op.type in _FAST_GRADIENTS:
            yield Strategy((*[REPLICATED] * (len(given) - 1), PARTIAL), (PARTIAL,) * len(declared))
            for key in self.gradients.of(op.forward):
                original = self.gradients.backward[key]
                yield from self._of_original(original, given + declared)
        elif op.key is not None and op.role != OPTIMIZE:
            count = len(given) - sums_of(op)  # the sums are split as the first operand is
            for found in filter(None, self._of_original(op, given[:count] + declared)):
                yield Strategy(found.inputs + given[count:], found.outputs)

    def _of_original(self, op: Op, placements: Placements) -> Strategies:
        gradients = self.gradients
        if op.role != BACKWARD or op.forward is None:
            original = gradients.forward.get(op.key) or gradients.backward.get(op.key, op)
            for position, shard in shards_among(placements):
                found = self.rules.around(original, position, shard)
                # Paddle's own cross entropy would take the softmax of a rank's classes alone.
                is_by_classes = found and rule_of(op.type).vocabulary == 0 and not shard.length
                yield None if is_by_classes and found and found.inputs[1] is REPLICATED else found
            return
        yield gradients.on_partial_sums(op.key)
        if counterparts := gradients.counterparts(op.key):
            forward = gradients.forward[gradients.backward[op.key].forward]
            for position, shard in shards_among(placements):
                for place in counterparts[position].positions:
                    found = self.rules.around(forward, place, shard)
                    yield found and gradients.strategy(op.key, found)


class ContextRules(TensorRules):
    """For tokens and heads, and under sharding for the parts of the state."""

    axis = "context"

    @functools.cached_property
    def plain(self) -> Propagation:
        return PlainPropagation(self.program, self.program.types)

    def held(self) -> Mapping[str, Placement]:
        return AxisRules.held(self)

    def _fits(self, name: str, placement: Placement) -> bool:
        if not isinstance(placement, Shard) or placement.parts != self.parts:
            return False
        return self.rules.fits(name, placement) or self.plain.fits(name, placement)

    def _computing(self, op: Op, given: Placements, declared: Placements) -> Strategies:
        yield from self._as_planned(op, given, declared)
        if op.key is None or op.role == OPTIMIZE:
            yield from (self.plain.around(op, *each) for each in shards_among(given + declared))


class DataRules(AxisRules):
    """For the shards of the update, and for the rows of the ops that run on the whole batch."""

    axis, has_own_rows, addends = "data", True, (PARTIAL, REPLICATED)

    def __init__(self, program: Program, plan: Plan, phases: Phases) -> None:
        super().__init__(program, plan, PlainPropagation(program, program.types))
        self.phases = phases

    @staticmethod
    def concerns(op: Op) -> bool:
        return op.type == "keep_own_rows" or Trait.SYNCHRONISED in op.traits

    @functools.cached_property
    def row_rules(self) -> own_rows.RowRules:
        return own_rows.RowRules(self.phases)

    def _fits(self, name: str, placement: Placement) -> bool:
        if isinstance(placement, Rows):
            return name not in self.program.state and name not in self.program.feeds
        if isinstance(placement, Scaled) or placement is AVERAGE:
            return name not in self.plan.placed.types  # which might be fetched
        return super()._fits(name, placement)

    def _computing(self, op: Op, given: Placements, declared: Placements) -> Strategies:
        rows = [(n, each) for n, each in enumerate(given) if isinstance(each, Rows)]
        if not rows and not self.concerns(op):
            yield from super()._computing(op, given, declared)
        if op.key is None and op.type == "no_rows" and op.attrs["blocks"] == 1:
            yield Strategy((), (Rows(op.attrs["axis"]),))
        elif op.key is None and op.type == "collect_rows":
            yield Strategy((given[0], REPLICATED), given[:1])
        elif op.key is None and op.type in _FAST_GRADIENTS:
            for key in self.gradients.of(op.forward):
                yield from self._of_gradient(key)
        elif op.key is None or (op.role == BACKWARD and op.forward is None):
            yield from (own_rows.following(op, *each, self.program.types) for each in rows)
        elif op.role != OPTIMIZE:
            yield from self._of_original(op, rows)

    def _of_original(self, op: Op, rows: list[tuple[int, Rows]]) -> Strategies:
        forward = self.gradients.forward.get(op.key if op.role == FORWARD else op.forward)
        if not forward or needs_moments(forward, self.program.types) != self.concerns(op):
            return
        if op.role == FORWARD:
            found: Strategies = (self.row_rules.around(forward, *each) for each in rows)
        else:
            found = self._of_gradient(op.key)
        for each in filter(None, found):
            yield Strategy(each.inputs + (REPLICATED,) * sums_of(op), each.outputs)

    def _of_gradient(self, key: int | None) -> Strategies:
        """It may read none of the forward op's operands, so each of those is tried."""
        forward = self.gradients.forward[self.gradients.backward[key].forward]
        for position, name in enumerate(forward.inputs):
            if rows := self.row_rules.rows_of(name):
                found = self.row_rules.around(forward, position, rows)
                yield found and self.gradients.strategy(key, found)

    def _resharding(self, op: Op, given: Placements, declared: Placements) -> Strategy | None:
        if op.type == "own_share":
            return Strategy((PARTIAL,), (REPLICATED,))
        if op.type != "rescale":
            return super()._resharding(op, given, declared)
        scaled, counts = Scaled(op.attrs["powers"]), (REPLICATED, REPLICATED)
        if op.inputs[:2] == (GLOBAL_ROWS, REPLICA_ROWS):
            return Strategy((*counts, scaled), (REPLICATED,))
        if op.inputs[:2] != (REPLICA_ROWS, GLOBAL_ROWS):
            return None
        if given[-1] is AVERAGE and scaled.powers == (1,):
            return Strategy((*counts, AVERAGE), (PARTIAL,))
        return Strategy((*counts, REPLICATED), (scaled,))

    def _changes(self, type: str, source: Placement, result: Placement) -> bool:
        if isinstance(result, Rows):
            return type == "cut_rows" and source is REPLICATED
        if isinstance(source, Rows):
            return type == "all_gather" and result is REPLICATED
        return super()._changes(type, source, result)


RULES_BY_AXIS: dict[str, type[TensorRules | DataRules]] = {
    each.axis: each for each in (TensorRules, ContextRules, DataRules)
}
