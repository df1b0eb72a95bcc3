from collections.abc import Iterable
from dataclasses import dataclass, replace

from passes.analysis.parameters import parameters_of
from passes.analysis.sharding.experts import (
    ExpertPlan,
    Mixture,
    count_of,
    ops_at_the_experts,
    placements_for,
)
from passes.analysis.sharding.propagation import Strategy
from passes.analysis.sharding.updates import PlainPropagation, per_parameter
from passes.errors import TranspileError
from passes.ir import BACKWARD, FORWARD, OPTIMIZE, Op, Program, Type
from passes.mesh import EXPERT_RING, Ring
from passes.ops.experts import BY_EXPERT, experts_of, weights_of
from passes.rewrites.sharding.propagate import Propagator
from passes.rewrites.sharding.redistribute import Redistributor
from passes.sections import ONCE, Section
from passes.sharding import PARTIAL, REPLICATED, Dispatched, Owned, Placement, Shard


@dataclass(frozen=True)
class DealExperts:
    """Gives each replica of a group some of the experts, and sends each row to its expert.

    An expert's gradient then comes from the rows of the whole group, and its update runs where it
    is. Any other op that reads its weights gets them gathered.

    Before: F: y = expert_matmul(x, experts, v, w)
    After:  F: route, experts@THERE = route(experts)    x@THERE = dispatch(route, x)
               y = expert_matmul(x@THERE, experts@THERE, v, w)    y@BACK = combine(route, y)
    """

    plan: ExpertPlan
    graph: Program

    def __call__(self, program: Program) -> Program:
        out = Redistributor(program, "expert")
        held = dict(self.plan.weights)
        held |= {program.gradients[n]: x for n, x in held.items() if n in program.gradients}
        updates = per_parameter([op for op in program.ops if op.section == Section.UPDATE])
        for name, parameter in parameters_of(updates, program).items():
            placement = self.plan.weights.get(parameter)
            is_alike = program.types[name].shape == program.types[parameter].shape
            if name in program.state and placement and (is_alike or isinstance(placement, Owned)):
                held[name] = placement
        for name, placement in held.items():
            out.declare(name, placement)
        dealer = _Dealer(out, program.ops, self)
        startup = tuple(dealer.rewritten(program.startup))
        dealer.rewritten(program.ops)
        own = (
            Ring(EXPERT_RING, (n,), ("expert",), within=self.plan.degree)
            for n in range(program.ranks)
        )
        return out.finish(startup=startup, rings=(*program.rings, *own))


class _Dealer(Propagator):
    def __init__(self, out: Redistributor, ops: Iterable[Op], settings: DealExperts) -> None:
        super().__init__(out, ops)
        self.degree, self.rules = settings.plan.degree, PlainPropagation(out.program, out.types)
        self.mixtures = ops_at_the_experts(settings.graph, settings.plan)
        self.backward = {op.key for op in settings.graph.ops if op.role == BACKWARD}
        self.back: dict[tuple[str, int | None], str] = {}  # for the stages that read them
        self.routes: dict[Mixture | None, tuple[str, str]] = {}  # each with the experts of its rows

    def visit(self, op: Op) -> None:
        op = op.reading(
            {x: self.back[x, op.stage] for x in op.inputs if (x, op.stage) in self.back}
        )
        given = [self.out.placement(op, name) for name in op.inputs]
        if op.type == "add_scalars" and any(map(_is_of_experts, given)):
            op = self._with_one_sum_of_experts(op)
        elif op.type in BY_EXPERT and self._is_at_the_experts(op):
            op = op.reading({experts_of(op): self._route(op)[1]})
        elif op.type == "accumulate" and given[0] is not REPLICATED:
            if given[1] != given[0]:
                raise self._refusal(op)
            op = replace(op, inputs=op.inputs[:2])  # the gate of each replica has acted at dispatch
        super().visit(op)
        for name in op.outputs:
            if isinstance(self.out.placement(op, name), Dispatched):
                for stage in {each.stage for each in self.readers[name]} - {op.stage}:
                    self.back[name, stage] = self.out.placed_as(op, name, REPLICATED)

    def strategy(self, op: Op, found: list[Placement]) -> Strategy:
        if self._is_at_the_experts(op):
            return self._on_rows(op, Dispatched(self.routes[self._mixture_of(op)][0]))
        there = {each for each in found if isinstance(each, Dispatched)}
        if len(there) == 1 and self._follows_its_rows(op):
            return self._on_rows(op, there.pop())
        if op.key is not None and op.role != OPTIMIZE and op.section is not None:
            return Strategy.all(op)
        lasting = [self.lasting.get(name) for name in op.outputs if name in self.program.state]
        owners = {each for each in (*found, *lasting) if isinstance(each, Owned)}
        if len(owners) == 1 and owners.issuperset(lasting):
            (owner,) = owners
            inputs = tuple(owner if each == owner else REPLICATED for each in found)
            return Strategy(inputs, (owner,) * len(op.outputs))
        return super().strategy(op, found)

    def around(self, op: Op, position: int, placement: Placement) -> Strategy | None:
        return self.rules.around(op, position, placement) if isinstance(placement, Shard) else None

    def takes_partial(self, op: Op, name: str) -> bool:
        """Sharding makes partial sums over the same replicas, so these must meet no other value."""
        return op.type == "add_scalars"

    def _follows_its_rows(self, op: Op) -> bool:
        """As a cast or a sum of gradients does, which no plan has placed."""
        is_added = op.key is None or (op.forward is None and op.key in self.backward)
        is_by_tokens = any(self.program.sharding_of(name).is_by_tokens for name in op.outputs)
        return is_added and not is_by_tokens and op.type not in ("accumulate", "collect_rows")

    def _mixture_of(self, op: Op) -> Mixture | None:
        return self.mixtures.get(op.key if op.forward is None else op.forward)

    def _is_at_the_experts(self, op: Op) -> bool:
        return op.section not in (None, *ONCE) and self._mixture_of(op) is not None

    def _route(self, op: Op) -> tuple[str, str]:
        out, mixture = self.out, self._mixture_of(op)
        if mixture not in self.routes:
            experts = experts_of(op)
            route, there = out.fresh(experts, "ROUTE"), out.fresh(experts, "THERE")
            out.types[route] = Type("int64", (count_of(op, out.types),))
            results: dict[str, Placement] = {route: REPLICATED, there: Dispatched(route)}
            out.emit(op, "route", [experts], results, ring_id=EXPERT_RING, replicas=self.degree)
            self.routes[mixture] = route, there
        return self.routes[mixture]

    def _on_rows(self, op: Op, rows: Dispatched) -> Strategy:
        types, held = self.out.types, dict[str, Placement]()
        if op.type in BY_EXPERT:
            held = dict(zip(weights_of(op), placements_for(op, types, self.degree)))
            sources = (op.inputs[place] for place in op.attrs.get("operands", ()))
            held |= {name: held[x] for name, x in zip(op.outputs, sources) if x in held}

        def placement_of(name: str) -> Placement:
            return held.get(name) or (rows if name and not types[name].is_static else REPLICATED)

        return Strategy(tuple(map(placement_of, op.inputs)), tuple(map(placement_of, op.outputs)))

    def _with_one_sum_of_experts(self, op: Op) -> Op:
        """A replica adds up what it has, and one collective adds up the replicas' sums."""
        out = self.out
        own = [name for name in op.inputs if _is_of_experts(out.placement(op, name))]
        part = out.fresh(op.outputs[0], "EXPERTS")
        out.emit(op, "add_scalars", own, {part: PARTIAL})
        out.add_up(op, part)
        return replace(op, inputs=(*(name for name in op.inputs if name not in own), part))

    def _refusal(self, op: Op) -> TranspileError:
        weight = next(n for n, total in self.program.gradients.items() if total == op.inputs[0])
        readers = (each for each in self.program.ops if each.role == FORWARD)
        user = next(
            (x for x in readers if weight in x.inputs and not self._is_at_the_experts(x)), op
        )
        how = (
            "once on all rows, after an op that mixes them"
            if user.type in BY_EXPERT
            else "as a whole"
        )
        return TranspileError(
            f"expert_degree deals `{weight}` to some replicas, but this trains it {how}. Leave "
            "expert_degree out, and use sharding at stage 3.",
            user.source,
        )


def _is_of_experts(placement: Placement) -> bool:
    return placement is PARTIAL or isinstance(placement, Owned)
