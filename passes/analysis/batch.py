"""Reads from the forward graph how each value depends on the rows of the batch."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from passes.analysis import sizes
from passes.analysis.batch_facts import (
    KNOWN,
    STATISTICS,
    BatchFact,
    Kind,
    MixesRows,
    Statistic,
    Why,
)
from passes.analysis.combining import combine
from passes.analysis.constants import describe_constant
from passes.analysis.control_flow import ControlFlow
from passes.analysis.gradient_ops import GradientOps
from passes.analysis.own_backward import OwnBackward, gradient_operands
from passes.analysis.pointers import pointers_after
from passes.analysis.rows import RowFlow
from passes.analysis.selections import Selections
from passes.analysis.shapes import Shapes
from passes.analysis.sizes import Extent, has_rows, row_symbol
from passes.ir import FORWARD, ROW_COUNTS, Op, Program, Trait
from passes.ops import structures as s
from passes.ops.dims import Dims
from passes.ops.eager import REGION
from passes.ops.registry import dims_of, is_gradient, rule_of

_SIZE_SLOTS = frozenset("shape repeat_times sections starts ends strides start end step".split())


@dataclass
class BatchAnalysis:
    """Ops go by their index in the program."""

    shapes: Shapes
    facts: dict[str, BatchFact] = field(default_factory=dict)
    statistics: dict[str, Statistic] = field(default_factory=dict)
    mixing: set[int] = field(default_factory=set)  # these need all rows at once
    early: set[int] = field(default_factory=set)  # so do these, but only those of the feed
    reasons: dict[int, Why] = field(default_factory=dict)  # for both
    fixed_rows: set[int] = field(default_factory=set)  # these work only on the declared number
    # By an op's first result, the sizes that it takes for numbers, and so for the whole batch's.
    whole_sizes: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # By key, the backward ops that may not be linear in their gradients, and those operands.
    nonlinear: dict[int | None, tuple[int, ...]] = field(default_factory=dict)

    def denominator(self, quotient: Op) -> str:
        """The count that the cause of a QUOTIENT divides by."""
        is_mean = not rule_of(quotient.type).divides
        counter = is_mean and self.statistics[quotient.outputs[0]].counter
        return counter.outputs[0] if counter else quotient.inputs[1]

    def adds_up(self, name: str) -> bool:
        """Whether the micro-batches' values, as they are, add up to the batch's."""
        return self.facts[name].kind in (Kind.PARTIAL_COUNT, Kind.SIZE)

    def sizes_read_by(self, op: Op) -> tuple[str, ...]:
        return self.whole_sizes.get(op.outputs[0], ()) if op.outputs else ()

    def powers(self, name: str) -> tuple[int, ...] | None:
        """The power of the batch's rows in each element of a size, if it has no other rows."""
        batch, contents = self.shapes.symbols.batch, self.shapes.known.get(name)
        rows = [sizes.as_size(each).rows for each in contents or ()]
        fits = contents and all(each.keys() <= {batch} and each.get(batch, 0) >= 0 for each in rows)
        return tuple(each.get(batch, 0) for each in rows) if fits else None

    def coefficients(self, name: str) -> tuple[int, ...] | None:
        """What those powers are multiplied by, if that is known before the program runs."""
        contents = [sizes.as_size(each) for each in self.shapes.known.get(name, ())]
        fixed = all(not each.lengths and each.coefficient.denominator == 1 for each in contents)
        known = fixed and self.powers(name) is not None
        return tuple(int(each.coefficient) for each in contents) if known else None

    def blocks(self, name: str) -> int | None:
        """If its micro-batches can be joined: how many runs of them lie along its axis."""
        fact = self.facts[name]
        if fact.kind is not Kind.ROWS or fact.axis is None or fact.pointer:
            return None
        shape, outer = self.shapes.of[name], fact.outer or 1
        symbol = row_symbol(shape[fact.axis])
        is_dense = len(shape) == len(self.shapes.types[name].shape)
        return outer if symbol and symbol.ordered and is_dense and isinstance(outer, int) else None

    def has_batch_rows(self, name: str) -> bool:
        """Whether each row of the batch has an equal part of it."""
        axis = self.facts[name].axis
        is_rows = self.blocks(name) is not None and axis is not None
        return is_rows and row_symbol(self.shapes.of[name][axis or 0]) is self.shapes.symbols.batch


def analyse_batch(
    program: Program, batch_inputs: Collection[str], exact: bool = True
) -> BatchAnalysis:
    """Unless `exact`, no op is early, and sums on sizes go by the micro-batch's own rows."""
    return _Analyser(program, batch_inputs, exact).run()


class _Analyser:
    def __init__(self, program: Program, inputs: Collection[str], exact: bool) -> None:
        self.program, self.types, self.exact = program, program.types, exact
        self.shapes = Shapes(program, inputs)
        self.analysis = BatchAnalysis(self.shapes)
        self.facts = facts = self.analysis.facts
        self.selections = Selections(self.shapes, facts)
        self.selections.hidden.update(name for op in program.inner for name in op.outputs)
        self.control = ControlFlow(program, facts, self.shapes, self._visit)
        self.gradient_ops = GradientOps(program, facts, self.shapes)
        self.differentiated = {op.forward for op in program.ops} - {None}
        self.index, self.depth = -1, 0  # the program's op, and how far inside its blocks
        self.in_backward = False
        written = {name for op in program.ops if op.role == FORWARD for name in op.overwrites}
        for name in (*program.feeds, *ROW_COUNTS):
            kind, axis = (
                (Kind.ROWS, program.batch_axis(name)) if name in inputs else (Kind.INVARIANT, None)
            )
            facts[name] = BatchFact(kind, axis, feed_only=True, early=True)
        for name in program.state:
            # A frozen vector, such as class weights, is as good as a constant.
            frozen = name not in written and name not in program.gradients
            constant = frozen and len(self.types[name].shape) < 2
            facts[name] = BatchFact(Kind.INVARIANT, feed_only=constant, early=constant)

    def run(self) -> BatchAnalysis:
        for index, op in enumerate(self.program.ops):
            self.index = index
            if op.role == FORWARD:
                self._visit(op)
            elif Trait.OWN_BACKWARD in op.traits:
                self._check_own_backward(op)
        return self.analysis

    def _visit(self, op: Op) -> None:
        inputs = [self.facts[name] for name in op.inputs]
        dims = dims_of(op, self.types)
        self.shapes.infer(op, dims)
        self.selections.made_by.update(dict.fromkeys(op.outputs, op))
        free = op.key not in self.differentiated and not op.overwrites
        feed_only = free and not op.random and all(fact.feed_only for fact in inputs)
        early = free and all(fact.early for fact in inputs)
        try:
            results = self._results(op, dims, inputs, feed_only, early)
            if op.overwrites and not (dims and dims.unchanged):
                _check_state(op, results)
        except MixesRows as error:
            self._mixes(op, dims, inputs, early, error.why)
            return
        feed_only &= not self.analysis.sizes_read_by(op)
        for name, fact in zip(op.outputs, results):
            if name not in op.inputs:
                is_size = fact.kind is not Kind.BATCH_CONSTANT and name in self.shapes.known
                fixed = is_size and self.analysis.coefficients(name) is not None
                self.facts[name] = replace(
                    fact,
                    feed_only=feed_only and fact.kind not in STATISTICS,
                    early=fixed or (early and not (op.random and fact.kind is Kind.ROWS)),
                )

    def _results(
        self, op: Op, dims: Dims | None, inputs: list[BatchFact], feed_only: bool, early: bool
    ) -> Sequence[BatchFact]:
        kinds, count = {fact.kind for fact in inputs}, len(op.outputs)
        if op.type == REGION and op.key not in self.control.blocks:
            raise MixesRows(Why.EAGER)  # even with no rows, its effects must happen once
        if kinds <= {Kind.INVARIANT}:
            if dims and self.shapes.symbols.batch.declared and not op.overwrites:
                return [describe_constant(op, n, dims, inputs, self.shapes) for n in range(count)]
            return [BatchFact(Kind.INVARIANT)] * count
        if op.key in self.control.blocks:
            return self._through_blocks(op)
        of_sizes = kinds <= {Kind.SIZE, *KNOWN} or (dims and isinstance(dims.structure, s.SizeOf))
        if of_sizes and count and (found := self._sizes(op, inputs)):
            return found
        makes_rows = Kind.SIZE in kinds and any(
            has_rows(size) for name in op.outputs for size in self.shapes.of.get(name, ())
        )
        if Kind.ROWS in kinds or makes_rows:
            if kinds & (STATISTICS - KNOWN):
                raise MixesRows(Why.ROWS_WITH_STATISTIC)
            if dims is None:
                return self._of_gradient_op(op)
            return self._from_rows(op, dims, inputs, feed_only, early)
        is_sized = not all(self.types[name].is_static for name in op.outputs)
        if Kind.SIZE in kinds and is_sized and not self.exact:
            raise MixesRows(
                Why.BATCH_SIZE
            )  # such as eye(n), which must fit the micro-batch that it meets
        inputs = self._as_numbers(op, inputs, early, range(len(inputs)))
        fact = combine(op, dims, inputs, self.types)
        if fact.kind is Kind.LINEAR and any(each.kind is Kind.PARTIAL_COUNT for each in inputs):
            self._add(Statistic(op, mean=False))
        return [fact] * count

    def _sizes(self, op: Op, inputs: Sequence[BatchFact]) -> list[BatchFact] | None:
        """The results, if they are sizes that each micro-batch computes for itself."""
        steady = (
            Kind.BATCH_CONSTANT
            if any(f.kind is Kind.BATCH_CONSTANT for f in inputs)
            else Kind.INVARIANT
        )
        if not self.exact and any(fact.kind is Kind.SIZE for fact in inputs):
            for name in op.outputs:
                if name not in self.shapes.known and (unknown := self.shapes.contents(name)):
                    own = (self.shapes.symbols.rows((each,), 1, additive=False) for each in unknown)
                    self.shapes.known[name] = tuple(own)
        if not all(name in self.shapes.known for name in op.outputs):
            return None
        varying = (any(map(has_rows, self.shapes.known[name])) for name in op.outputs)
        return [BatchFact(Kind.SIZE if each else steady) for each in varying]

    def _as_numbers(
        self, op: Op, inputs: list[BatchFact], early: bool, positions: Collection[int]
    ) -> list[BatchFact]:
        """What the sizes among these operands are to an op that computes with them."""
        numbers, whole = list(inputs), []
        for position in positions:
            if inputs[position].kind is not Kind.SIZE:
                continue
            name = op.inputs[position]
            symbols = [row_symbol(each) for each in self.shapes.known[name]]
            if self.analysis.powers(name) is not None and not self.depth and op.outputs:
                numbers[position] = BatchFact(Kind.BATCH_CONSTANT)
                whole.append(name)
            elif early and self.exact:
                raise MixesRows(Why.BATCH_SIZE)
            elif all(symbol and symbol.additive for symbol in symbols):
                numbers[position] = BatchFact(Kind.PARTIAL_COUNT)
            else:
                numbers[position] = BatchFact(Kind.OPAQUE, cause=op)
        if whole:
            self.analysis.whole_sizes[op.outputs[0]] = tuple(dict.fromkeys(whole))
        return numbers

    def _from_rows(
        self, op: Op, dims: Dims, inputs: list[BatchFact], feed_only: bool, early: bool
    ) -> list[BatchFact]:
        if rule_of(op.type).needs_rows and Trait.MAY_BE_EMPTY in op.traits:
            raise MixesRows(Why.NEEDS_ROWS)
        slots = op.slots or [""] * len(inputs)
        data = [n for n in range(len(inputs)) if not (dims.structure and slots[n] in _SIZE_SLOTS)]
        if (
            Kind.SIZE in {fact.kind for fact in inputs}
            and isinstance(dims.structure, s.Sized)
            and dims.needed
        ):
            raise MixesRows(Why.BY_PLACE)
        computes = any(inputs[n].kind is Kind.SIZE for n in data) and op.outputs
        if computes and not self.exact and not self.types[op.outputs[0]].is_float:
            raise MixesRows(
                Why.BATCH_SIZE
            )  # perhaps on row numbers, which only a micro-batch's size goes with
        inputs = self._as_numbers(op, inputs, early, data)
        if any(fact.kind in STATISTICS - KNOWN for fact in inputs):
            raise MixesRows(Why.ROWS_WITH_STATISTIC)
        flow = RowFlow(op, dims, inputs, self.selections)
        if flow.needs_declared_rows:
            self.analysis.fixed_rows.add(self.index)
        pointers = pointers_after(op, dims, flow.inputs, self.shapes, flow.used_indexes)
        if not (flow.summed and dims.mean):
            self.gradient_ops.row_wise[op.type].append(op)
        # A result that the rule says nothing of is for the op's own gradient.
        rest = BatchFact(Kind.INVARIANT if dims.unchanged else Kind.ROWS)
        results = [
            BatchFact(Kind.ROWS, *rows, pointer) if rows else rest
            for rows, pointer in zip(flow.results, pointers)
        ]
        if flow.summed:
            counter = self.selections.counter(op, flow.summed.size) if dims.mean else None
            if dims.counter:
                counting, name = dims.counter, f"{op.outputs[0]}@COUNT"
                counter = op.beside(counting.type, counting.inputs, name, **counting.attrs)
            feed_only &= not self.analysis.sizes_read_by(op)
            results[0] = self._statistic(
                Statistic(op, dims.mean, counter=counter), feed_only, early
            )
        return results

    def _statistic(self, statistic: Statistic, feed_only: bool, early: bool) -> BatchFact:
        op, counter, result = statistic.op, statistic.counter, self.types[statistic.name]
        if (
            feed_only
            and result.is_static
            and not counter
            and len(op.outputs) == 1
            and not self.depth
        ):
            self._add(replace(statistic, feed_only=True))
            return BatchFact(Kind.BATCH_CONSTANT)
        if early and self.exact and not self.depth:
            raise MixesRows(Why.FEED_STATISTIC)
        if not result.is_float:
            return (
                BatchFact(Kind.OPAQUE, cause=op)
                if statistic.mean
                else BatchFact(Kind.PARTIAL_COUNT)
            )
        self._add(statistic)
        counted = counter is None or all(self.facts[name].feed_only for name in counter.inputs)
        kind = Kind.LINEAR if counted else Kind.QUOTIENT
        return BatchFact(kind, requires_grad=op.key in self.differentiated, cause=op)

    def _add(self, statistic: Statistic) -> None:
        if not self.depth:
            self.analysis.statistics[statistic.name] = statistic
        elif not self.in_backward and (statistic.counter or not statistic.mean):
            raise MixesRows(Why.SUM_IN_BLOCK)  # no pass can scale it in there

    def _of_gradient_op(self, op: Op) -> list[BatchFact]:
        if not is_gradient(op.type):
            raise MixesRows(Why.NO_RULE)
        results = self.gradient_ops.results(op)
        self.gradient_ops.row_wise[op.type].append(op)
        return [each or BatchFact(Kind.OPAQUE, cause=op) for each in results]

    def _through_blocks(self, op: Op) -> list[BatchFact]:
        self.depth += 1
        try:
            results = self.control.results(op)
        finally:
            self.depth -= 1
        learns = op.key in self.differentiated
        return [replace(f, requires_grad=learns and f.kind in STATISTICS) for f in results]

    def _check_own_backward(self, op: Op) -> None:
        """A backward function of the user's can mix rows that its forward function keeps apart."""
        analysis, read = self.analysis, {name for each in self.program.ops for name in each.inputs}
        own = OwnBackward(op, self.program, self.control, read)
        if not own.is_linear():
            analysis.nonlinear[op.key] = gradient_operands(op, self.program)
        forward = {n for n, each in enumerate(self.program.ops) if each.key == op.forward}
        if forward & analysis.mixing:
            return
        self.depth, self.in_backward = 1, True
        try:
            own.check_rows()
        except MixesRows:
            analysis.mixing |= forward
            analysis.reasons.update(dict.fromkeys(forward, Why.OWN_BACKWARD))
            sums_up = any(self.facts[name].kind in STATISTICS for name in own.forward.outputs)
            if sums_up and self.shapes.symbols.batch.declared:  # which it may divide by
                analysis.fixed_rows |= forward
        self.depth, self.in_backward = 0, False

    def _mixes(
        self, op: Op, dims: Dims | None, inputs: list[BatchFact], early: bool, why: Why
    ) -> None:
        """Notes the op, and guesses where a micro-batch's results would have their rows."""
        analysis, batch = self.analysis, self.shapes.symbols.batch
        if op.outputs:
            analysis.whole_sizes.pop(op.outputs[0], None)
        fresh = [name for name in op.outputs if name not in op.inputs]
        rows = [[size for size in self.shapes.of[name] if has_rows(size)] for name in fresh]
        shareable = all(len(own) <= 1 and all(map(self._has_runs, own)) for own in rows)
        is_early = early and self.exact and shareable and not self.depth and dims is not None
        for name in fresh:
            self.shapes.known.pop(name, None)
            fact = self._guess(op, name, inputs, keep_shape=is_early)
            if is_early and fact.kind is not Kind.ROWS:
                fact = BatchFact(Kind.BATCH_CONSTANT)
            self.facts[name] = replace(fact, early=is_early)
        has_results = any(self.facts[name].kind is Kind.ROWS for name in fresh)
        if self.depth:
            if has_results or op.overwrites:
                raise MixesRows(why)
            return
        (analysis.early if is_early else analysis.mixing).add(self.index)
        has_no_rule = (
            dims is None and op.key not in self.control.blocks and not is_gradient(op.type)
        )
        if op.type == REGION:
            why = Why.EAGER
        elif has_no_rule:
            why = Why.NO_RULE
        elif why is Why.NO_RULE:  # of an op inside
            why = Why.BLOCK
        analysis.reasons[self.index] = why
        if batch.declared and self._has_declared_rows_built_in(op, dims, inputs):
            analysis.fixed_rows.add(self.index)

    def _has_runs(self, size: Extent, count: Extent | None = 1) -> bool:
        """Whether a dimension can be cut into so many runs, with equal parts for all rows."""
        return isinstance(count, int) and sizes.may_be_whole(
            sizes.over(size, sizes.times(self.shapes.batch, count))
        )

    def _has_declared_rows_built_in(
        self, op: Op, dims: Dims | None, inputs: Sequence[BatchFact]
    ) -> bool:
        """Whether a constant size, or a constant's, may be the declared number of rows."""
        declared = self.shapes.symbols.batch.declared or 1
        asked = [n for slot in ("shape", "sections") for n in self.shapes.asked(op, slot) or ()]
        if dims is not None:
            given = list(zip(op.inputs, dims.inputs, inputs))
            rows = {
                own[f.axis]
                for _, own, f in given
                if f.kind is Kind.ROWS and f.axis is not None and own
            }
            for name, own, fact in given:
                if fact.kind is not Kind.ROWS and (fact.pointer or rows.intersection(own) - {None}):
                    asked += self.shapes.of.get(name, ())
        return (
            any(isinstance(n, int) and n > 1 and not n % declared for n in asked)
            and -1 not in asked
        )

    def _guess(self, op: Op, name: str, inputs: Sequence[BatchFact], keep_shape: bool) -> BatchFact:
        shape, symbols = self.shapes.of[name], self.shapes.symbols
        axis = next((axis for axis, size in enumerate(shape) if has_rows(size)), None)
        if axis is None and not keep_shape:
            axis = self._likely_row_axis(op, name, inputs)
        if axis is None:
            return BatchFact(Kind.OPAQUE, requires_grad=op.key in self.differentiated, cause=op)
        own, symbol = shape[axis], row_symbol(shape[axis])
        if not symbol or not (
            keep_shape or sizes.may_be_whole(sizes.over(own, sizes.Size.of(symbol)))
        ):
            per_row = symbols.length((name, "per row"), sizes.likely(own) / symbols.batch.likely)
            own = sizes.times(self.shapes.batch, per_row)
        # Only one dimension can have the rows. Any other is taken for a length.
        guessed = [
            symbols.length((name, dim), sizes.likely(size)) if has_rows(size) else size
            for dim, size in enumerate(shape)
        ]
        guessed[axis] = own
        self.shapes.of[name] = tuple(guessed)
        # The whole batch's result may be shared out in any way, and an operand's is likely to fit.
        outers = (f.outer for f in inputs if f.kind is Kind.ROWS and self._has_runs(own, f.outer))
        return BatchFact(Kind.ROWS, axis, next(outers, 1) if keep_shape else None)

    def _likely_row_axis(self, op: Op, name: str, inputs: Sequence[BatchFact]) -> int | None:
        """For a result whose shape does not show one."""
        shape, type = self.shapes.of[name], self.types[name]
        if len(shape) != len(type.shape):
            return None
        given = (self.shapes.of[x] for x, fact in zip(op.inputs, inputs) if fact.kind is Kind.ROWS)
        rows = [sizes.as_declared(size) for each in given for size in each if has_rows(size)]
        as_many = [dim for dim, size in enumerate(shape) if isinstance(size, int) and size in rows]
        unknown = [dim for dim, size in enumerate(shape) if not isinstance(size, int)]
        if as_many or unknown:
            return (as_many or unknown)[0]
        has_fixed_rows = any(isinstance(size, int) for size in rows)
        return 0 if has_fixed_rows and not type.is_scalar else None


def _check_state(op: Op, results: Sequence[BatchFact]) -> None:
    """State that follows the data must move once, by the whole batch."""
    for name, fact in zip(op.outputs, results):
        if name in op.inputs and fact.kind is not Kind.INVARIANT:
            raise MixesRows(Why.STATE)
