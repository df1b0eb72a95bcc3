from collections import defaultdict
from dataclasses import dataclass, replace

from passes.analysis.parameters import parameters_of
from passes.analysis.tensor.following import (
    ANY_SPREAD,
    following,
    passes_partial_sums,
    splits_among,
)
from passes.analysis.tensor.gradients import Gradients
from passes.analysis.tensor.propagation import Propagation, Strategy
from passes.analysis.tensor.search import TensorPlan
from passes.ir import BACKWARD, FORWARD, Op, Program, Type
from passes.ops.inserted import softmax_statistics
from passes.ops.registry import rule_of
from passes.rewrites.builder import at
from passes.rewrites.tensor.conversions import Conversions
from passes.sections import ONCE, Section
from passes.splits import PARTIAL, WHOLE, Split, Spread


@dataclass(frozen=True)
class SplitTensors:
    """Gives each tensor rank its part of the planned values, and adds up their partial sums.

    Types and the sizes in attributes stay those of the whole values. Gradients that are partial
    are added to each other first, so that several products share one allreduce.

    Before: h = matmul(x, a)    y = matmul(h, b)    x@GRAD, a@GRAD = matmul_grad(x, a, h@GRAD)
    After:  h = matmul(x, a)    y = matmul(h, b)    all_reduce(y, ring_id=0)
            x@GRAD, a@GRAD = matmul_grad(x, a, h@GRAD)    all_reduce(x@GRAD, ring_id=0)
    """

    plan: TensorPlan
    graph: Program

    def __call__(self, program: Program) -> Program:
        return _Splitter(program, self.plan, self.graph).run()


class _Splitter:
    def __init__(self, program: Program, plan: TensorPlan, graph: Program) -> None:
        self.program, self.plan = program, plan
        self.lasting = _lasting_splits(program, plan)
        self.out = Conversions(program, dict(self.lasting))
        self.rules, self.gradients = (
            Propagation(graph, self.out.types, plan.extents),
            Gradients(graph),
        )
        self.readers: dict[str, list[Op]] = defaultdict(list)
        for op in program.ops:
            for name in op.inputs:
                self.readers[name].append(op)
        self.accumulators = set(program.gradients.values())
        self.summing: set[str] = set()  # partial sums that a product has made go no further
        self.rows_of = {s.name: name for name, shards in program.shards.items() for s in shards}

    def run(self) -> Program:
        out = self.out
        for op in self.program.startup:
            self._visit(op)
        startup, out.ops = tuple(out.ops), []
        partly: set[tuple[int, str]] = set()  # the whole accumulators that get partial sums
        for op in self.program.ops:
            if self._accumulates_whole(op) and out.spread(op, op.inputs[1]) is not WHOLE:
                partly.add((self.program.rank_of(op), op.inputs[0]))
                out.ops.append(op.reading({op.inputs[1]: out.converted(op, op.inputs[1], PARTIAL)}))
            else:
                self._visit(op)
        if partly:
            self._add_up_once(partly)
        return out.finish(startup=startup, splits=out.splits)

    def _add_up_once(self, accumulators: set[tuple[int, str]]) -> None:
        out, rank_of = self.out, self.program.rank_of
        ops, out.ops = out.ops, []
        for op in ops:
            if self._accumulates_whole(op) and (rank_of(op), op.inputs[0]) in accumulators:
                op = op.reading({op.inputs[1]: out.converted(op, op.inputs[1], PARTIAL)})
            out.ops.append(op)
        for rank in sorted({rank for rank, _ in accumulators}):
            out.add_up(at(rank, Section.REDUCE), *sorted(n for r, n in accumulators if r == rank))

    def _accumulates_whole(self, op: Op) -> bool:
        total = op.inputs[0] if op.type == "accumulate" else None
        return total in self.accumulators and total not in self.lasting

    def _visit(self, op: Op) -> None:
        out = self.out
        if op.key is None and op.type in ANY_SPREAD:
            out.ops.append(op)
            return
        strategy = self._strategy(op, [out.spread(op, name) for name in op.inputs])
        inputs = tuple(
            out.converted(op, name, wanted, own=name in op.outputs)
            for name, wanted in zip(op.inputs, strategy.inputs)
        )
        outputs = tuple(
            self._result(op, inputs, *each) for each in zip(op.outputs, strategy.outputs)
        )
        new = op
        if (inputs, outputs) != (op.inputs, op.outputs):
            new = replace(op, inputs=inputs, outputs=outputs)
        if rule_of(op.type).vocabulary == 0 and _is_by_last_axis(strategy.inputs[0], op, out):
            new = self._cross_entropy(new)
        out.ops.append(new)
        for name, spread in zip(outputs, strategy.outputs):
            out.note(op, name, spread)
        partial = (name for name, spread in zip(inputs, strategy.inputs) if spread is PARTIAL)
        if self._multiplies_by_weight(op) or not self.summing.isdisjoint(partial):
            self.summing.update(outputs)
        for name, own, spread in zip(op.outputs, outputs, strategy.outputs):
            if name and spread is PARTIAL and not (own == name and self._stays_partial(op, name)):
                out.add_up(op, own)
            if own != name:
                self._put_back(op, name, own)

    def _multiplies_by_weight(self, op: Op) -> bool:
        """For a gradient op. Attention's own products have no plain matrix."""
        has_matrix = any(len(self.out.types[name].shape) == 2 for name in op.inputs)
        return has_matrix and self.gradients.is_of_product(op)

    def _result(self, op: Op, inputs: tuple[str, ...], name: str, spread: Spread) -> str:
        """State keeps its split, whatever the op makes."""
        if name in op.inputs:
            return inputs[op.inputs.index(name)]
        is_lasting = name in self.program.state or name in self.lasting
        if is_lasting and self.lasting.get(name, WHOLE) != spread:
            return self.out.fresh(name, "MADE")
        return name

    def _put_back(self, op: Op, name: str, made: str) -> None:
        wanted = (
            self.lasting.get(name, WHOLE) if name not in op.inputs else self.out.spread(op, name)
        )
        if name in op.inputs:
            self.out.emit(
                op, "overwrite", (name, self.out.converted(op, made, wanted)), name, wanted
            )
        elif isinstance(wanted, Split):
            self.out.emit(op, "take_part", (self.out.converted(op, made, WHOLE),), name, wanted)
        else:
            self.out.emit(op, "assign", (self.out.converted(op, made, WHOLE),), name, wanted)

    def _strategy(self, op: Op, found: list[Spread]) -> Strategy:
        whole = Strategy.all(op)
        if planned := self._planned(op):
            return planned
        if op.type == "take_rows" and op.outputs[0] in self.rows_of:
            found = [self.lasting.get(self.rows_of[op.outputs[0]], WHOLE)]
        if all(each is WHOLE for each in found):
            return whole
        if op.role == BACKWARD and op.key is not None and op.forward is not None:
            passing = self.gradients.on_partial_sums(op.key) or whole
            sums = (x is not WHOLE for x, to in zip(found, passing.inputs) if to is PARTIAL)
            return passing if any(sums) else whole
        if split := self._split_of_sum(op):
            return Strategy.all(op, split)
        if passes_partial_sums(op, self.program) and (PARTIAL in found or self._sums_gradients(op)):
            return Strategy.all(op, PARTIAL)
        if op.role == FORWARD and op.key is not None and self.gradients.has_gradient(op):
            return whole
        # What it overwrites decides, and else any operand.
        deciding = op.overwrites or op.inputs
        among = [each if name in deciding else WHOLE for name, each in zip(op.inputs, found)]
        original = self.gradients.forward.get(op.key, op) if op.key is not None else op
        strategies = (following(original, *each, self.rules) for each in splits_among(among))
        return next(filter(None, strategies), whole)

    def _planned(self, op: Op) -> Strategy | None:
        if op.key is None:
            return None
        if op.role == FORWARD:
            return self.plan.strategies.get(op.key)
        forward = self.plan.strategies.get(op.forward) if op.forward is not None else None
        return forward and self.gradients.strategy(op.key, forward)

    def _sums_gradients(self, op: Op) -> bool:
        return op.role == BACKWARD and op.type == "add_n"

    def _split_of_sum(self, op: Op) -> Split | None:
        """A sum of gradients lies as their value does."""
        original = self.gradients.backward.get(op.key) if self._sums_gradients(op) else None
        primal = self.gradients.primals.get(original.outputs[0], "") if original else ""
        return self.plan.splits.get(primal)

    def _stays_partial(self, maker: Op, name: str) -> bool:
        """A forward value is added up at once, since it may be fetched."""
        readers = self.readers[name]
        return maker.role != FORWARD and all(self._takes_partial(op, name, maker) for op in readers)

    def _takes_partial(self, op: Op, name: str, maker: Op) -> bool:
        place, own = ((x.stage, x.rank, x.replica, x.section in ONCE) for x in (op, maker))
        if place != own or self._planned(op):
            return False
        if op.type == "accumulate":
            return self._accumulates_whole(op) and op.inputs.count(name) == 1
        if op.role == BACKWARD and op.key is not None and op.forward is not None:
            passing = self.gradients.on_partial_sums(op.key)
            as_gradient = passing and {to for x, to in zip(op.inputs, passing.inputs) if x == name}
            return as_gradient == {PARTIAL} and (op.type == "cast" or name not in self.summing)
        return passes_partial_sums(op, self.program) and not self._split_of_sum(op)

    def _cross_entropy(self, op: Op) -> Op:
        """Ranks first tell each other their logits' log-sum-exp, and the label's logit."""
        out, attrs = self.out, {"ignore_index": op.attrs["ignore_index"]}
        name, row = out.fresh(op.outputs[1], "STATISTICS"), Type("float32", (self.plan.parts + 1,))
        out.types[name] = softmax_statistics(row, *(out.types[x] for x in op.inputs), **attrs)
        made = replace(op, key=None, slots=(), attrs=attrs, traits=frozenset())
        out.ops.append(replace(made, type="softmax_statistics", outputs=(name,)))
        out.add_up(op, name)
        return replace(made, type="split_cross_entropy", inputs=(*op.inputs, name))


def _is_by_last_axis(spread: Spread, op: Op, out: Conversions) -> bool:
    return isinstance(spread, Split) and spread.axis == len(out.types[op.inputs[0]].shape) - 1


def _lasting_splits(program: Program, plan: TensorPlan) -> dict[str, Split]:
    """Those of the parameters, their accumulators, and optimizer state of their shape."""
    found = {name: split for name, split in plan.splits.items() if name in program.state}
    found.update((program.gradients[n], found[n]) for n in program.gradients if n in found)
    updates = [
        op for op in program.ops if op.section == Section.UPDATE and op.type != "add_scalars"
    ]
    parameter_of = parameters_of([op for op in updates if op.type not in ANY_SPREAD], program)
    wholes = {shard.name: name for name, shards in program.shards.items() for shard in shards}
    for name, state in program.state.items():
        parameter, whole = parameter_of.get(name, ""), wholes.get(name, name)
        if state.kind != "optimizer" or parameter not in found:
            continue
        if program.types[whole].shape == program.types[parameter].shape:
            found[whole] = found[parameter]
            if whole != name:
                found[name] = found[parameter].of_rows(program.types[name].shape[0])
    return found
