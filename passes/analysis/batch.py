"""Reads from the forward graph how each value depends on the rows of the batch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from passes.analysis import batch_axis
from passes.analysis.combining import combine
from passes.analysis.dataflow import forward_ops
from passes.analysis.dependence import STATISTICS, Fact, Kind, Statistic
from passes.analysis.sizes import SIZE_ARITHMETIC, powers_after
from passes.ir import OPAQUE, Op, Program

_SELECTING = {"masked_select": 1, "nonzero": 0}  # the input that is the mask
_SHAPES = ("shape", "shape64", "numel")
_SUMS = frozenset(
    "sum nansum squared_l2_norm l1_norm matmul dot einsum count_nonzero count_labels".split()
)
_MEANS = ("mean", "mean_all", "accuracy")


@dataclass
class Rows:
    facts: dict[str, Fact] = field(default_factory=dict)
    statistics: dict[str, Statistic] = field(default_factory=dict)
    mixing: list[Op] = field(default_factory=list)  # ops through which rows see each other


def likely_batch_inputs(program: Program) -> frozenset[str]:
    """The inputs that have rows. For those of a fixed first size, only a feed can tell."""
    shapes = {name: program.types[name].shape for name in program.feeds}
    first = Counter(s[0] for s in sorted(shapes.values(), key=len, reverse=True) if s)
    rows = -1 if -1 in first or not first else max(first, key=lambda n: (n > 1, first[n]))
    return frozenset(name for name, shape in shapes.items() if shape[:1] == (rows,))


def analyse_rows(program: Program, batch_inputs: Collection[str]) -> Rows:
    return _Analysis(program, batch_inputs).run()


class _Analysis:
    def __init__(self, program: Program, batch_inputs: Collection[str]) -> None:
        self.ops, self.types, self.rows = forward_ops(program), program.types, Rows()
        self.facts = self.rows.facts
        self.differentiated = {op.forward for op in program.ops} - {None}
        written = {name for op in self.ops for name in op.overwrites}
        for name in program.feeds:
            has_rows = name in batch_inputs
            self.facts[name] = Fact(Kind.ROWS if has_rows else Kind.FIXED, axis=0, early=True)
        for name in program.state:
            # A frozen vector, such as class weights, is as good as a constant.
            frozen = name not in written and name not in program.gradients
            self.facts[name] = Fact(Kind.FIXED, early=frozen and len(self.types[name].shape) < 2)

    def run(self) -> Rows:
        for op in self.ops:
            inputs = [self.facts[name] for name in op.inputs]
            early = all(fact.early for fact in inputs) and not op.random
            early = early and op.key not in self.differentiated and not op.overwrites
            if op.overwrites and any(fact.kind is not Kind.FIXED for fact in inputs):
                self._note_changing_state(op)
            for index, name in enumerate(op.outputs):
                if name not in op.inputs:
                    self.facts[name] = self._result(op, inputs, index, early)
        return self.rows

    def _note_changing_state(self, op: Op) -> None:
        """State that follows the data takes one step for each micro-batch."""
        if op.type not in batch_axis.BATCH_NORMS:  # which may be frozen, and are judged below
            self.rows.mixing.append(op)

    def _result(self, op: Op, inputs: Sequence[Fact], index: int, early: bool) -> Fact:
        kinds = {fact.kind for fact in inputs}
        if kinds <= {Kind.FIXED}:
            return Fact(Kind.FIXED, early=early)
        if Kind.ROWS in kinds:
            if index == 0 and kinds & (STATISTICS - {Kind.TOTAL}):
                self.rows.mixing.append(op)
            return self._from_rows(op, inputs, index, early)
        if Kind.SIZE in kinds:
            return self._from_sizes(op, inputs, index, early)
        fact = combine(op, inputs, self.types)
        if fact.kind is Kind.LINEAR and Kind.TALLY in kinds:
            self.rows.statistics[op.outputs[0]] = Statistic(op, mean=False)
        return fact

    def _from_sizes(self, op: Op, inputs: Sequence[Fact], index: int, early: bool) -> Fact:
        result = self.types[op.outputs[index]]
        size = next(fact for fact in inputs if fact.kind is Kind.SIZE)
        if op.type == "cast" and result.is_float:
            if size.powers != (1,):
                return Fact(Kind.OPAQUE, cause=op)
            # Scaled up like any sum, a count of rows is the whole batch's exactly.
            self.rows.statistics[op.outputs[0]] = Statistic(op, mean=False)
            return Fact(Kind.TOTAL)
        if op.type in SIZE_ARITHMETIC and not result.is_float and result.is_static:
            powers = powers_after(op, inputs, self.types, index)
            fixed = powers is not None and not any(powers)
            return Fact(Kind.FIXED if fixed else Kind.SIZE, powers=powers, early=early)
        if result.is_scalar:
            return Fact(Kind.OPAQUE, cause=op)
        if any(fact.kind in STATISTICS - {Kind.TOTAL} for fact in inputs):
            self.rows.mixing.append(op)
        axis = self._axis_in_shape(inputs, len(result.shape))
        return Fact(Kind.ROWS, axis, positional=op.type == "arange", early=early)

    @staticmethod
    def _axis_in_shape(inputs: Sequence[Fact], rank: int) -> int | None:
        """The batch axis of a result whose shape is the op's last input, or last `rank` inputs."""
        last = inputs[-1].powers if inputs else None
        if last and len(last) == rank:
            return last.index(1) if 1 in last else None
        places = [i for i, fact in enumerate(inputs[-rank:]) if fact.powers == (1,)]
        if rank == 1:
            return 0
        return places[0] if places and len(inputs) >= rank else None

    def _from_rows(self, op: Op, inputs: Sequence[Fact], index: int, early: bool) -> Fact:
        output = op.outputs[index]
        rows = {name: fact for name, fact in zip(op.inputs, inputs) if fact.kind is Kind.ROWS}
        axes = {name: fact.axis for name, fact in rows.items()}
        first, fact = next(iter(rows.items()))
        selector = next((fact.selector for fact in rows.values() if fact.selector), None)
        if op.type in _SHAPES:
            return self._size_of(op, fact, early)
        if op.type in _SELECTING:
            mask = op.inputs[_SELECTING[op.type]]
            return Fact(Kind.ROWS, 0, mask if mask in rows else None, True, early=early)
        if self._reduces(op, axes, output):
            return self._statistic(op, index, selector, early)
        positional = any(fact.positional for fact in rows.values())
        picks = batch_axis.picks_rows(op, axes, self.types)
        if (picks and not any(fact.positional for fact in inputs[1:])) or (
            index == 0 and batch_axis.mixes_rows(op, axes, self.types)
        ):
            self.rows.mixing.append(op)
        axis = self._axis_in_shape(inputs[1:], len(self.types[output].shape))
        if axis is None or op.type not in ("reshape", "expand"):
            axis = batch_axis.output_axis(op, op.inputs.index(first), fact.axis, output, self.types)
        positional = positional and not self.types[output].is_float
        return Fact(Kind.ROWS, axis, selector, positional, early=early)

    def _size_of(self, op: Op, fact: Fact, early: bool) -> Fact:
        if op.type == "numel":
            return Fact(Kind.TALLY) if fact.selector else Fact(Kind.SIZE, powers=(1,), early=early)
        rank = len(self.types[op.inputs[0]].shape)
        powers = tuple(int(axis == fact.axis) for axis in range(rank))
        known = fact.axis is not None and not fact.selector
        return Fact(Kind.SIZE, powers=powers if known else None, early=early)

    def _reduces(self, op: Op, axes: dict[str, int | None], output: str) -> bool:
        """Whether the batch axis is gone from the output."""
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
        # An input of fixed rows can pin the size of the batch axis.
        pinned = any(a is not None and self.types[n].shape[a] > 0 for n, a in axes.items())
        return result.is_static and not pinned

    def _statistic(self, op: Op, index: int, selector: str | None, early: bool) -> Fact:
        output = op.outputs[index]
        reduction = op.attrs.get("reduction")
        mean = (op.type in _MEANS or reduction == "mean") and index == 0
        if op.type == "accuracy" and index:
            return Fact(Kind.TALLY)
        if not mean and (index or not (op.type in _SUMS or reduction == "sum")):
            return Fact(Kind.OPAQUE, cause=op)
        counter = self._counter(op, selector) if mean else None
        if early and self.types[output].is_static and counter is None and len(op.outputs) == 1:
            self.rows.statistics[output] = Statistic(op, mean, early=True)
            return Fact(Kind.TOTAL)
        if not self.types[output].is_float:
            return Fact(Kind.TALLY)
        learns = op.key in self.differentiated
        counted = counter is None or all(self.facts[name].early for name in counter.inputs)
        self.rows.statistics[output] = Statistic(op, mean, counter=counter)
        return Fact(Kind.LINEAR if counted else Kind.QUOTIENT, learns=learns, cause=op)

    @staticmethod
    def _counter(op: Op, selector: str | None) -> Op | None:
        name = f"{op.outputs[0]}@COUNT"
        if op.type == "nll_loss":
            counter = op.beside("count_labels", op.inputs[1:], name)
            return replace(counter, attrs={"ignore_index": op.attrs["ignore_index"]})
        return op.beside("count_nonzero", [selector], name) if selector else None
