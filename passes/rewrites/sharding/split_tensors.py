from dataclasses import dataclass, replace

from passes.analysis.parameters import parameters_of
from passes.analysis.sharding.following import passes_partial_sums
from passes.analysis.sharding.gradients import Gradients
from passes.analysis.sharding.propagation import Propagation, Strategy
from passes.analysis.sharding.search import TensorPlan
from passes.analysis.sharding.updates import per_parameter
from passes.ir import BACKWARD, FORWARD, Op, Program, Trait, Type
from passes.ops.inserted import softmax_statistics
from passes.ops.nn import needs_moments
from passes.ops.registry import rule_of
from passes.rewrites.builder import at
from passes.rewrites.sharding.propagate import Propagator
from passes.rewrites.sharding.redistribute import Redistributor
from passes.rewrites.sharding.scatters import fuse_scatters
from passes.sections import Section
from passes.sharding import PARTIAL, REPLICATED, Placement, Shard


@dataclass(frozen=True)
class SplitTensors:
    """Gives each tensor rank its part of the planned values, and adds up their partial sums.

    Types and the sizes in attributes stay those of the whole values. Gradients that are partial
    are added to each other first, so that several products share one allreduce. Where the ops after
    it take each token by itself, that becomes a reduce-scatter, and an all-gather follows them.

    Before: h = matmul(x, a)    y = matmul(h, b)    x@GRAD, a@GRAD = matmul_grad(x, a, h@GRAD)
    After:  h = matmul(x, a)    y = matmul(h, b)    all_reduce(y, ring_id=0)
            x@GRAD, a@GRAD = matmul_grad(x, a, h@GRAD)    all_reduce(x@GRAD, ring_id=0)
    """

    plan: TensorPlan
    graph: Program

    def __call__(self, program: Program) -> Program:
        return Splitter(program, self.plan, self.graph, "tensor").run()


class Splitter(Propagator):
    """For an axis whose ranks have the same rows, and whose forward ops have been planned."""

    def __init__(self, program: Program, plan: TensorPlan, graph: Program, axis: str) -> None:
        out = Redistributor(program, axis)
        for name, shard in _lasting_shards(program, plan).items():
            out.declare(name, shard)
        super().__init__(out, program.ops)
        self.rules = Propagation(graph, out.types, plan.extents)
        self.plan, self.gradients = plan, Gradients(graph)
        self.accumulators = set(program.gradients.values())
        self.partly: set[tuple[int, str]] = set()  # the whole accumulators that get partial sums
        self.summing: set[str] = set()  # partial sums that a product has made go no further

    def run(self) -> Program:
        startup = tuple(self.rewritten(self.program.startup))
        self.rewritten(self.program.ops)
        if self.partly:
            self._add_up_once()
        return fuse_scatters(self.out.finish(startup=startup), self.out.axis)

    def visit(self, op: Op) -> None:
        if self._accumulates_whole(op) and self.out.placement(op, op.inputs[1]) is not REPLICATED:
            self.partly.add((self.program.rank_of(op), op.inputs[0]))
            self._accumulate_partial(op)
        else:
            super().visit(op)

    def add(self, op: Op, strategy: Strategy) -> None:
        partial = (name for name, each in zip(op.inputs, strategy.inputs) if each is PARTIAL)
        if (
            op.type == "head_grad"
            or self._multiplies_by_weight(op)
            or not self.summing.isdisjoint(partial)
        ):
            self.summing.update(op.outputs)
        if (
            rule_of(op.type).vocabulary == 0
            and op.key is not None
            and self._is_by_last_dim(op, strategy.inputs[0])
        ):
            op = self._cross_entropy(op)
        if op.type == "head_statistics" and strategy.outputs[0] is PARTIAL:  # one for each rank
            own = self.out.types[op.outputs[0]]
            self.out.types[op.outputs[0]] = Type(own.dtype, (*own.shape[:-1], self.plan.parts + 1))
        self.out.ops.append(op)

    def strategy(self, op: Op, found: list[Placement]) -> Strategy:
        whole = Strategy.all(op)
        if planned := self._planned(op):
            return planned
        if all(each is REPLICATED for each in found):
            return whole
        if _is_gradient_op(op):
            passing = self._on_partial_sums(op) or whole
            sums = [x for x, to in zip(found, passing.inputs) if to is PARTIAL]
            is_due = any(x is PARTIAL or (isinstance(x, Shard) and not x.length) for x in sums)
            return passing if is_due else whole
        if (shard := self._shard_of_sum(op)) and not (shard.length and PARTIAL in found):
            return Strategy.all(op, shard)
        if _sums_gradients(op) and passes_partial_sums(op, self.program):
            return Strategy.all(op, PARTIAL)
        if op.role == FORWARD and op.key is not None and self.gradients.has_gradient(op):
            return whole
        return super().strategy(op, found)

    def around(self, op: Op, position: int, placement: Placement) -> Strategy | None:
        if not isinstance(placement, Shard):
            return None
        original = op if op.key is None else self.gradients.forward.get(op.key, op)
        return self.rules.around(original, position, placement)

    def takes_partial(self, op: Op, name: str) -> bool:
        if self._planned(op):
            return False
        if op.type == "accumulate":
            return self._accumulates_whole(op) and op.inputs.count(name) == 1
        if Trait.CAST in op.traits:  # else the narrower of the two would be the one to add up
            return self._stays_partial(op, op.outputs[0])
        if _is_gradient_op(op):
            passing = self._on_partial_sums(op)
            as_gradient = passing and {to for x, to in zip(op.inputs, passing.inputs) if x == name}
            return as_gradient == {PARTIAL} and name not in self.summing
        shard = self._shard_of_sum(op)  # by tokens, one reduce-scatter then serves all addends
        return super().takes_partial(op, name) and (not shard or bool(shard.length))

    def _on_partial_sums(self, op: Op) -> Strategy | None:
        """Replicas may come to share a batch norm's sums, which must be of the whole gradient."""
        forward = self.gradients.forward.get(op.forward)
        is_norm = forward and needs_moments(forward, self.out.types)
        return None if is_norm else self.gradients.on_partial_sums(op.key)

    def _add_up_once(self) -> None:
        """All that goes into such an accumulator is made partial, and it is added up at the end."""
        out, rank_of = self.out, self.program.rank_of
        ops, out.ops = out.ops, []
        for op in ops:
            if self._accumulates_whole(op) and (rank_of(op), op.inputs[0]) in self.partly:
                self._accumulate_partial(op)
            else:
                out.ops.append(op)
        for rank in sorted({rank for rank, _ in self.partly}):
            out.add_up(at(rank, Section.REDUCE), *sorted(n for r, n in self.partly if r == rank))

    def _accumulate_partial(self, op: Op) -> None:
        addend = self.out.placed_as(op, op.inputs[1], PARTIAL)
        self.out.ops.append(op.reading({op.inputs[1]: addend}))

    def _accumulates_whole(self, op: Op) -> bool:
        total = op.inputs[0] if op.type == "accumulate" else None
        return total in self.accumulators and total not in self.lasting

    def _multiplies_by_weight(self, op: Op) -> bool:
        """For a gradient op. Attention's own products have no plain matrix."""
        has_matrix = any(len(self.out.types[name].shape) == 2 for name in op.inputs)
        return has_matrix and self.gradients.is_of_product(op)

    def _planned(self, op: Op) -> Strategy | None:
        if op.key is None:
            return None
        if op.key in self.gradients.forward:  # also when it is computed again
            return self.plan.strategies.get(op.key)
        forward = self.plan.strategies.get(op.forward) if op.forward is not None else None
        return forward and self.gradients.strategy(op.key, forward)

    def _shard_of_sum(self, op: Op) -> Shard | None:
        """A sum of gradients is sharded as their value is."""
        original = self.gradients.backward.get(op.key) if _sums_gradients(op) else None
        primal = self.gradients.primals.get(original.outputs[0], "") if original else ""
        return self.plan.shards.get(primal)

    def _is_by_last_dim(self, op: Op, placement: Placement) -> bool:
        last = len(self.out.types[op.inputs[0]].shape) - 1
        return isinstance(placement, Shard) and placement.dim == last

    def _cross_entropy(self, op: Op) -> Op:
        """Ranks first tell each other their logits' log-sum-exp, and the label's logit."""
        out, attrs = self.out, {"ignore_index": op.attrs["ignore_index"]}
        name, row = out.fresh(op.outputs[1], "STATISTICS"), Type("float32", (self.plan.parts + 1,))
        out.types[name] = softmax_statistics(row, *(out.types[x] for x in op.inputs), **attrs)
        made = replace(op, key=None, slots=(), attrs=attrs, traits=frozenset())
        out.ops.append(replace(made, type="softmax_statistics", outputs=(name,)))
        out.add_up(op, name)
        return replace(made, type="split_cross_entropy", inputs=(*op.inputs, name))


def _is_gradient_op(op: Op) -> bool:
    return op.role == BACKWARD and op.key is not None and op.forward is not None


def _sums_gradients(op: Op) -> bool:
    return op.role == BACKWARD and rule_of(op.type).sums_operands


def _lasting_shards(program: Program, plan: TensorPlan) -> dict[str, Shard]:
    """Those of the parameters, their accumulators, and optimizer state of their shape."""
    found = {name: shard for name, shard in plan.shards.items() if name in program.state}
    found.update((program.gradients[n], found[n]) for n in program.gradients if n in found)
    updates = per_parameter([op for op in program.ops if op.section == Section.UPDATE])
    parameter_of = parameters_of(updates, program)
    for name, state in program.state.items():
        parameter = parameter_of.get(name, "")
        is_own = state.kind == "optimizer" and parameter in found
        if is_own and program.types[name].shape == program.types[parameter].shape:
            found[name] = found[parameter]
    return found
