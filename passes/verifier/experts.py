"""The placements with which an op may run where replicas have dealt out the experts."""

import functools
from collections.abc import Mapping
from typing import TypeGuard

from passes.analysis.dataflow import gradients_in
from passes.analysis.phases import Phases
from passes.analysis.sharding.experts import (
    constants_in,
    count_of,
    keeps_rows_apart,
    placements_for,
)
from passes.analysis.sharding.propagation import Strategy
from passes.analysis.sharding.updates import PlainPropagation
from passes.ir import BACKWARD, OPTIMIZE, Op, Program
from passes.mesh import Ring
from passes.ops.experts import BY_EXPERT, experts_of, weights_of
from passes.ops.inserted import ROUTING, TRANSFERS, axis_of
from passes.planner.plan import Plan
from passes.sections import ONCE
from passes.sharding import PARTIAL, REPLICATED, Dispatched, Owned, Placement, Shard
from passes.verifier.axes import AxisRules, Placements, Strategies


class ExpertRules(AxisRules):
    """Rows must take one route there and back, and meet no other rows on the way."""

    axis, has_own_rows = "expert", True

    def __init__(self, program: Program, plan: Plan, phases: Phases) -> None:
        super().__init__(program, plan, PlainPropagation(program, program.types))
        self.parts = plan.experts.degree
        self.makers = {name: op for op in program.ops for name in op.outputs if op.type in _TRACKED}

    @staticmethod
    def concerns(op: Op) -> bool:
        return op.type in ROUTING

    def held(self) -> Mapping[str, Placement]:
        return self.plan.experts.weights

    def misfit_on(self, ring: Ring, op: Op, given: Placements) -> str | None:
        """For a collective in place, on a ring that is not that of one group."""
        for name, placement in zip(op.inputs, given):
            parts = placement.parts if isinstance(placement, Owned | Shard) else 0
            if ring.across_replicas and placement is not REPLICATED:
                if not parts or (ring.axes, ring.across) != (("expert",), parts):
                    return f"joins the replicas' `{name}`, which are of different experts."
            elif "expert" in ring.axes:
                return f"joins only some replicas' `{name}`, which is no expert's."
        return None

    def strategies(self, op: Op, given: Placements, declared: Placements) -> Strategies:
        if op.key is None and op.type in ROUTING:
            yield self._routing(op)
        elif op.key is None and op.type in TRANSFERS:
            yield None if any(map(_is_there, given)) else Strategy(given, declared)
        elif op.type == "reshard" and axis_of(op) == self.axis and isinstance(given[0], Owned):
            yield Strategy(given, (PARTIAL,)) if op.attrs.get("partial") else None
        elif op.type == "reshard" and op.section is None and isinstance(declared[0], Owned):
            yield Strategy((REPLICATED,), declared) if axis_of(op) != self.axis else None
        else:
            yield from super().strategies(op, given, declared)

    def _fits(self, name: str, placement: Placement) -> bool:
        if isinstance(placement, Owned):
            return placement.part in range(self.parts) and placement.parts == self.parts
        if isinstance(placement, Dispatched):
            is_given = name in self.program.state or name in self.program.feeds
            return not is_given and not self.program.sharding_of(name).is_by_tokens
        return super()._fits(name, placement)

    def _routing(self, op: Op) -> Strategy | None:
        if op.section in ONCE:
            return None
        if op.type == "route":
            is_whole = op.attrs["replicas"] == self.parts and len(op.outputs) == 2
            return (
                Strategy((REPLICATED,), (REPLICATED, Dispatched(op.outputs[0])))
                if is_whole
                else None
            )
        route, x = op.inputs
        maker, there, scaling = self.makers.get(route), Dispatched(route), self.program.scaling
        if maker is None or maker.type != "route" or maker.outputs[0] != route:
            return None
        if op.type == "combine":
            return Strategy((REPLICATED, there), (REPLICATED,))
        gate = self.makers.get(x, op)
        is_gated = (gate.type, gate.inputs[1:]) == ("gated", (scaling.factor,))
        needs_gate = scaling.may_be_zero and x in self._gradients
        return Strategy((REPLICATED, REPLICATED), (there,)) if is_gated or not needs_gate else None

    def _computing(self, op: Op, given: Placements, declared: Placements) -> Strategies:
        types, names = self.program.types, op.inputs + op.outputs
        if there := next(filter(_is_there, given), None):
            rows = [there if name and not types[name].is_static else REPLICATED for name in names]
            if op.type in BY_EXPERT:
                yield self._by_expert(op, there, dict(zip(names, rows)))
            elif self._may_run_there(op):
                yield Strategy(tuple(rows[: len(given)]), tuple(rows[len(given) :]))
        elif owner := next((each for each in given + declared if isinstance(each, Owned)), None):
            if op.type == "add_scalars" and all(
                isinstance(x, Owned) or x is PARTIAL for x in given
            ):
                yield Strategy(given, (PARTIAL,))
            if op.key is None or op.role == OPTIMIZE or op.section is None:
                inputs = tuple(each if each == owner else REPLICATED for each in given)
                is_own = op.type != "accumulate" or op.role != BACKWARD or inputs == (owner, owner)
                yield Strategy(inputs, (owner,) * len(declared)) if is_own else None
        elif (
            op.type != "accumulate"
            or given[0] is REPLICATED
            or op.role != BACKWARD
            or len(given) == 2
        ):
            yield from super()._computing(op, given, declared)

    def _by_expert(self, op: Op, there: Dispatched, found: dict[str, Placement]) -> Strategy | None:
        types = self.program.types
        held = placements_for(op, types, self.parts)
        is_routed = self.makers.get(experts_of(op), op).outputs == (there.route, experts_of(op))
        if not (held and is_routed) or types[there.route].shape != (count_of(op, types),):
            return None
        found.update(zip(weights_of(op), held))
        for name, place in zip(op.outputs, op.attrs.get("operands", ())):
            found[name] = found[op.inputs[place]]
        return Strategy(*(tuple(map(found.__getitem__, each)) for each in (op.inputs, op.outputs)))

    def _may_run_there(self, op: Op) -> bool:
        """A gradient op goes by its forward op, and one that a pass has made by its own rule."""
        original = self.gradients.forward.get(op.key if op.forward is None else op.forward)
        if original is not None:
            return keeps_rows_apart(original, self.plan.placed.types, self._constants)
        return keeps_rows_apart(op, self.program.types, ())

    @functools.cached_property
    def _constants(self) -> set[str]:
        return constants_in(self.plan.placed)

    @functools.cached_property
    def _gradients(self) -> set[str]:
        return gradients_in(self.program)


_TRACKED = ("route", "gated")


def _is_there(placement: Placement) -> TypeGuard[Dispatched]:
    return isinstance(placement, Dispatched)
