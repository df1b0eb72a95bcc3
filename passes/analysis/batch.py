"""Reads from the forward graph how each value depends on the rows of the batch."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from passes.analysis import batch_axis
from passes.analysis.batch_facts import STATISTICS, BatchFact, Kind, Statistic
from passes.analysis.combining import combine
from passes.analysis.dataflow import forward_ops
from passes.analysis.sizes import SIZE_ARITHMETIC, powers_after
from passes.ir import OPAQUE, Op, Program

_SELECTING = {"masked_select": 1, "nonzero": 0}  # the input that is the mask
_SHAPES = ("shape", "shape64", "numel")
_SUMS = frozenset(
    "sum nansum squared_l2_norm l1_norm matmul dot einsum count_nonzero count_labels".split()
)
_MEANS = ("mean", "mean_all", "accuracy")
Facts = Sequence[BatchFact]


@dataclass
class BatchAnalysis:
    facts: dict[str, BatchFact] = field(default_factory=dict)
    statistics: dict[str, Statistic] = field(default_factory=dict)
    mixing: list[Op] = field(default_factory=list)  # ops through which rows see each other

    def denominator(self, quotient: Op) -> str:
        """The count that the cause of a QUOTIENT divides by."""
        counter = quotient.type != "divide" and self.statistics[quotient.outputs[0]].counter
        return counter.outputs[0] if counter else quotient.inputs[1]


def likely_batch_inputs(program: Program) -> frozenset[str]:
    """The inputs that have rows. For those of a fixed first size, only a feed can tell."""
    shapes = {name: program.types[name].shape for name in program.feeds}
    first = Counter(s[0] for s in sorted(shapes.values(), key=len, reverse=True) if s)
    rows = -1 if -1 in first or not first else max(first, key=lambda n: (n > 1, first[n]))
    return frozenset(name for name, shape in shapes.items() if shape[:1] == (rows,))


def analyse_batch(program: Program, batch_inputs: Collection[str]) -> BatchAnalysis:
    return _Analyser(program, batch_inputs).run()


class _Analyser:
    def __init__(self, program: Program, batch_inputs: Collection[str]) -> None:
        self.ops, self.types, self.analysis = forward_ops(program), program.types, BatchAnalysis()
        self.facts = self.analysis.facts
        self.differentiated = {op.forward for op in program.ops} - {None}
        written = {name for op in self.ops for name in op.overwrites}
        for name in program.feeds:
            kind = Kind.ROWS if name in batch_inputs else Kind.INVARIANT
            self.facts[name] = BatchFact(kind, axis=0, feed_only=True)
        for name in program.state:
            # A frozen vector, such as class weights, is as good as a constant.
            frozen = name not in written and name not in program.gradients
            is_vector = len(self.types[name].shape) < 2
            self.facts[name] = BatchFact(Kind.INVARIANT, feed_only=frozen and is_vector)

    def run(self) -> BatchAnalysis:
        for op in self.ops:
            inputs = [self.facts[name] for name in op.inputs]
            feed_only = all(fact.feed_only for fact in inputs) and not op.random
            feed_only = feed_only and op.key not in self.differentiated and not op.overwrites
            # State that follows the data moves with each micro-batch. Batch norm may be frozen.
            changes_state = op.overwrites and op.type not in batch_axis.BATCH_NORMS
            if changes_state and any(fact.kind is not Kind.INVARIANT for fact in inputs):
                self.analysis.mixing.append(op)
            for index, name in enumerate(op.outputs):
                if name not in op.inputs:
                    self.facts[name] = self._result(op, inputs, index, feed_only)
        return self.analysis

    def _result(self, op: Op, inputs: Facts, index: int, feed_only: bool) -> BatchFact:
        kinds = {fact.kind for fact in inputs}
        if kinds <= {Kind.INVARIANT}:
            return BatchFact(Kind.INVARIANT, feed_only=feed_only)
        if Kind.ROWS in kinds:
            if index == 0 and kinds & (STATISTICS - {Kind.BATCH_CONSTANT}):
                self.analysis.mixing.append(op)
            return self._from_rows(op, inputs, index, feed_only)
        if Kind.SIZE in kinds:
            return self._from_sizes(op, inputs, index, feed_only)
        fact = combine(op, inputs, self.types)
        if fact.kind is Kind.LINEAR and Kind.PARTIAL_COUNT in kinds:
            self.analysis.statistics[op.outputs[0]] = Statistic(op, mean=False)
        return fact

    def _from_sizes(self, op: Op, inputs: Facts, index: int, feed_only: bool) -> BatchFact:
        result = self.types[op.outputs[index]]
        size = next(fact for fact in inputs if fact.kind is Kind.SIZE)
        if op.type == "cast" and result.is_float:
            if size.powers != (1,):
                return BatchFact(Kind.OPAQUE, cause=op)
            # Scaled up like any sum, a count of rows is the whole batch's exactly.
            self.analysis.statistics[op.outputs[0]] = Statistic(op, mean=False)
            return BatchFact(Kind.BATCH_CONSTANT)
        if op.type in SIZE_ARITHMETIC and not result.is_float and result.is_static:
            powers = powers_after(op, inputs, self.types, index)
            kind = Kind.SIZE if powers is None or any(powers) else Kind.INVARIANT
            return BatchFact(kind, powers=powers, feed_only=feed_only)
        if result.is_scalar:
            return BatchFact(Kind.OPAQUE, cause=op)
        if any(fact.kind in STATISTICS - {Kind.BATCH_CONSTANT} for fact in inputs):
            self.analysis.mixing.append(op)
        axis = self._axis_in_shape(inputs, len(result.shape))
        return BatchFact(Kind.ROWS, axis, positional=op.type == "arange", feed_only=feed_only)

    @staticmethod
    def _axis_in_shape(inputs: Facts, rank: int) -> int | None:
        """The batch axis of a result whose shape is the op's last input, or last `rank` inputs."""
        last = inputs[-1].powers if inputs else None
        if last and len(last) == rank:
            return last.index(1) if 1 in last else None
        places = [i for i, fact in enumerate(inputs[-rank:]) if fact.powers == (1,)]
        if rank == 1:
            return 0
        return places[0] if places and len(inputs) >= rank else None

    def _from_rows(self, op: Op, inputs: Facts, index: int, feed_only: bool) -> BatchFact:
        output = op.outputs[index]
        rows = {name: fact for name, fact in zip(op.inputs, inputs) if fact.kind is Kind.ROWS}
        axes = {name: fact.axis for name, fact in rows.items()}
        first, fact = next(iter(rows.items()))
        selector = next((fact.selector for fact in rows.values() if fact.selector), None)
        if op.type in _SHAPES:
            return self._size_of(op, fact, feed_only)
        if op.type in _SELECTING:
            mask = op.inputs[_SELECTING[op.type]]
            selector = mask if mask in rows else None
            return BatchFact(Kind.ROWS, 0, selector, positional=True, feed_only=feed_only)
        if self._reduces(op, axes, output):
            return self._statistic(op, index, selector, feed_only)
        positional = any(fact.positional for fact in rows.values())
        picks = batch_axis.picks_rows(op, axes, self.types)
        if (picks and not any(fact.positional for fact in inputs[1:])) or (
            index == 0 and batch_axis.mixes_rows(op, axes, self.types)
        ):
            self.analysis.mixing.append(op)
        axis = self._axis_in_shape(inputs[1:], len(self.types[output].shape))
        if axis is None or op.type not in ("reshape", "expand"):
            axis = batch_axis.output_axis(op, op.inputs.index(first), fact.axis, output, self.types)
        positional = positional and not self.types[output].is_float
        return BatchFact(Kind.ROWS, axis, selector, positional, feed_only=feed_only)

    def _size_of(self, op: Op, fact: BatchFact, feed_only: bool) -> BatchFact:
        if op.type == "numel" and fact.selector:
            return BatchFact(Kind.PARTIAL_COUNT)
        if op.type == "numel":
            return BatchFact(Kind.SIZE, powers=(1,), feed_only=feed_only)
        rank = len(self.types[op.inputs[0]].shape)
        powers = tuple(int(axis == fact.axis) for axis in range(rank))
        known = fact.axis is not None and not fact.selector
        return BatchFact(Kind.SIZE, powers=powers if known else None, feed_only=feed_only)

    def _reduces(self, op: Op, axes: dict[str, int | None], output: str) -> bool:
        """Whether the batch axis is gone from the output. `axes` has the inputs with rows.

        Reductions and products say which axes they remove. For any other op the shapes must tell:
        rows of unknown number are gone if the result's size is known, and rows of a fixed number
        only if the result is a single number.
        """
        result = self.types[output]
        name, axis = next(iter(axes.items()))
        shape = self.types[name].shape
        if result.dtype == OPAQUE or op.type in batch_axis.RESHAPES:
            return False
        if axis is not None:
            if op.type in batch_axis.REDUCTIONS and (along := batch_axis.axes_of(op, len(shape))):
                return axis in along
            contracted = batch_axis.is_contracted(op, op.inputs.index(name), axis, len(shape))
            if contracted is not None:
                return contracted
            if shape[axis] != -1:
                return not result.shape or (result.is_scalar and shape[axis] > 1)
        if -1 not in shape:
            return result.is_scalar
        # Beside an input of fixed rows, Paddle infers a static shape although the rows remain.
        pinned = any(a is not None and self.types[n].shape[a] > 0 for n, a in axes.items())
        return result.is_static and not pinned

    def _statistic(self, op: Op, index: int, selector: str | None, feed_only: bool) -> BatchFact:
        output = op.outputs[index]
        reduction = op.attrs.get("reduction")
        mean = (op.type in _MEANS or reduction == "mean") and index == 0
        if op.type == "accuracy" and index:
            return BatchFact(Kind.PARTIAL_COUNT)
        if not mean and (index or not (op.type in _SUMS or reduction == "sum")):
            return BatchFact(Kind.OPAQUE, cause=op)
        counter = self._counter(op, selector) if mean else None
        if feed_only and self.types[output].is_static and counter is None and len(op.outputs) == 1:
            self.analysis.statistics[output] = Statistic(op, mean, feed_only=True)
            return BatchFact(Kind.BATCH_CONSTANT)
        if not self.types[output].is_float:
            return BatchFact(Kind.PARTIAL_COUNT)
        counted = counter is None or all(self.facts[name].feed_only for name in counter.inputs)
        self.analysis.statistics[output] = Statistic(op, mean, counter=counter)
        kind = Kind.LINEAR if counted else Kind.QUOTIENT
        return BatchFact(kind, requires_grad=op.key in self.differentiated, cause=op)

    @staticmethod
    def _counter(op: Op, selector: str | None) -> Op | None:
        name = f"{op.outputs[0]}@COUNT"
        if op.type == "nll_loss":
            ignored = op.attrs["ignore_index"]
            return op.beside("count_labels", op.inputs[1:], name, ignore_index=ignored)
        return op.beside("count_nonzero", [selector], name) if selector else None
