"""Reads what a backward function of the user's does with its gradients.

Paddle's own gradient ops are linear in theirs, and keep rows apart if their forward op does. A
PyLayer's need be neither. What a micro-batch has of the gradient of rows is the true gradient of
its own rows. Of any other gradient it has only an addend.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence

from passes.analysis.batch_facts import KNOWN, STATISTICS, BatchFact, Kind, MixesRows, Why
from passes.analysis.control_flow import BlockValue, ControlFlow
from passes.analysis.dataflow import downstream, needed_for
from passes.ir import BACKWARD, Op, Program, Type
from passes.ops import structures
from passes.ops.registry import dims_of, rule_of

_OFFSETS = ("bias", "value", "values", "pad_value")  # attributes that bring in a constant


class OwnBackward:
    """A backward op that is a Python layer's, or that has one in its blocks."""

    def __init__(self, op: Op, program: Program, control: ControlFlow, read: Collection[str]):
        """`read` has the names that any op reads."""
        self.op, self.program, self.control = op, program, control
        self.forward = next(each for each in program.ops if each.key == op.forward)
        self.block: list[Op] = []  # stays empty if nothing is known of the function
        self.gradients: dict[str, str] = {}  # in the block, with the value that each is of
        self.live: list[tuple[str, str]] = []  # the same for those of its results that are read
        inside, forward = control.blocks.get(op.key), control.blocks.get(op.forward)
        if op.type != "pylayer" or not inside or not forward:
            return
        first, *steps, last = inside[0]
        results = zip(_yielded(last, op), self.forward.inputs)
        found = [(name, primal) for name, primal in results if name]
        made = [name for name in op.outputs if name not in op.inputs]
        if len(found) != len(made):
            return
        self.live = [pair for pair, name in zip(found, made) if name in read]
        count = len(_yielded(forward[0][-1], self.forward))
        self.gradients = dict(zip(first.outputs[:count], self.forward.outputs))
        self.block = [first, *needed_for(steps, [name for name, _ in self.live]), last]

    def is_linear(self) -> bool:
        """Whether a factor on its gradients is a factor on its results, and changes no more."""
        if not self.block or self.op.overwrites:
            return False
        linear = linear_in(self.block[1:-1], self.gradients, self.program.types)
        return all(name in linear for name, _ in self.live)

    def check_rows(self) -> None:
        """Raises MixesRows unless the results for micro-batches make up that for the batch."""
        if not self.block or self.op.overwrites:
            raise MixesRows(Why.OWN_BACKWARD)
        control, facts = self.control, self.control.facts
        given = [control.traced(name) for name in self.op.inputs]
        given[: len(self.gradients)] = map(self._gradient_of, self.gradients.values())
        control.through(self.block, given, control.saved_by(self.forward))
        for name, primal in self.live:
            own, found = facts[primal], facts[name]
            if own.kind is Kind.ROWS:
                fits = found.kind in KNOWN or (found.kind, found.axis) == (own.kind, own.axis)
            else:
                addends = linear_in(self.block[1:-1], self._addends(own), self.program.types)
                fits = name in addends and found.kind in (Kind.LINEAR, *KNOWN)
            if not fits:
                raise MixesRows(Why.OWN_BACKWARD)

    def _gradient_of(self, primal: str) -> BlockValue:
        fact, shape, _ = self.control.traced(primal)
        if fact.kind is Kind.ROWS:
            return BlockValue(BatchFact(Kind.ROWS, fact.axis, fact.outer), shape)
        return BlockValue(BatchFact(Kind.LINEAR), shape)

    def _addends(self, primal: BatchFact) -> list[str]:
        """The values that may add up to its gradient, over the micro-batches."""
        facts = self.control.facts
        if primal.kind in STATISTICS - KNOWN:  # each micro-batch takes it back to its own rows only
            return [name for name, of in self.gradients.items() if facts[of].kind in STATISTICS]
        found = [name for name, of in self.gradients.items() if facts[of].kind is not Kind.ROWS]
        for op in self.block[1:-1]:
            dims = dims_of(op, self.program.types)
            if dims and not dims.mean and any(facts[x].kind is Kind.ROWS for x in op.inputs):
                found += [name for name in op.outputs if facts[name].kind is Kind.LINEAR]
        return found


def gradient_operands(op: Op, program: Program) -> tuple[int, ...]:
    """The positions of those that the backward pass's seed reaches."""
    seed = program.loss_gradient or ""
    reached = downstream([each for each in program.ops if each.role == BACKWARD], [seed])
    names = {seed, *(name for each in reached for name in each.outputs)}
    return tuple(n for n, x in enumerate(op.inputs) if x in names and program.types[x].is_float)


def linear_in(ops: Sequence[Op], sources: Iterable[str], types: Mapping[str, Type]) -> set[str]:
    """The values that are linear in the sources with no constant term, as zeros are too."""
    linear = set(sources)
    dependent = set(linear)
    for op in ops:
        dims = dims_of(op, types)
        if dims and isinstance(dims.structure, structures.SizeOf):
            continue
        read = {n: name for n, name in enumerate(op.inputs) if not dims or n not in dims.unread}
        varying = [n for n, name in read.items() if name in dependent]
        if not varying:
            if rule_of(op.type).fills and op.attrs.get("value") == 0:
                linear.update(op.outputs)
            continue
        dependent.update(op.outputs)
        choices = (each for each in rule_of(op.type).linear if all(n in each for n in varying))
        if (places := next(choices, None)) is None or any(map(op.attrs.get, _OFFSETS)):
            continue
        data = (x for n, x in read.items() if n in varying or (n in places and types[x].is_float))
        if linear.issuperset(data):
            linear.update(name for name in op.outputs if types[name].is_float)
    return linear


def _yielded(last: Op, holder: Op) -> tuple[str, ...]:
    return last.inputs[: len(last.inputs) - len(holder.inputs)]
