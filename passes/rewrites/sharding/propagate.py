"""Takes each op in turn, chooses its placements on one axis, and redistributes what differs."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from passes.analysis.sharding.following import ANY_PLACEMENT, passes_partial_sums
from passes.analysis.sharding.propagation import Strategy
from passes.ir import FORWARD, Op
from passes.ops.inserted import axis_of
from passes.rewrites.sharding.redistribute import Redistributor
from passes.sections import ONCE
from passes.sharding import PARTIAL, REPLICATED, Placement


class Propagator(ABC):
    """Each op follows its operands. A subclass may have other plans for some.

    The placements that `out` knows at the start are lasting: whatever writes those values, as with
    any state, they keep their placement.
    """

    def __init__(self, out: Redistributor, ops: Iterable[Op]) -> None:
        self.out, self.program = out, out.program
        self.lasting = dict(out.declared)
        self.readers: dict[str, list[Op]] = defaultdict(list)
        for op in ops:
            for name in op.inputs:
                self.readers[name].append(op)

    def rewritten(self, ops: Iterable[Op]) -> list[Op]:
        self.out.ops = []
        for op in ops:
            self.visit(op)
        return self.out.ops

    def visit(self, op: Op) -> None:
        out = self.out
        if op.key is None and (op.type in ANY_PLACEMENT or axis_of(op) == out.axis):
            out.ops.append(op)
            return
        strategy = self.strategy(op, [out.placement(op, name) for name in op.inputs])
        inputs = tuple(
            out.placed_as(op, name, wanted, own=name in op.outputs)
            for name, wanted in zip(op.inputs, strategy.inputs)
        )
        outputs = tuple(
            self._result(op, inputs, *each) for each in zip(op.outputs, strategy.outputs)
        )
        is_same = (inputs, outputs) == (op.inputs, op.outputs)
        self.add(op if is_same else replace(op, inputs=inputs, outputs=outputs), strategy)
        for name, placement in zip(outputs, strategy.outputs):
            out.note(op, name, placement)
        for name, own, placement in zip(op.outputs, outputs, strategy.outputs):
            if (
                name
                and placement is PARTIAL
                and not (own == name and self._stays_partial(op, name))
            ):
                out.add_up(op, own)
            if own != name:
                self._put_back(op, name, own)

    def add(self, op: Op, strategy: Strategy) -> None:
        self.out.ops.append(op)

    def strategy(self, op: Op, found: list[Placement]) -> Strategy:
        if PARTIAL in found and passes_partial_sums(op, self.program):
            return Strategy.all(op, PARTIAL)
        deciding = op.overwrites or op.inputs  # what the op overwrites, or else any operand
        for position, (name, placement) in enumerate(zip(op.inputs, found)):
            if name in deciding and (strategy := self.around(op, position, placement)):
                return strategy
        return Strategy.all(op)

    @abstractmethod
    def around(self, op: Op, position: int, placement: Placement) -> Strategy | None:
        """How the op can work on an operand as it is, if that is not whole."""

    def takes_partial(self, op: Op, name: str) -> bool:
        return passes_partial_sums(op, self.program)

    def _result(self, op: Op, inputs: tuple[str, ...], name: str, placement: Placement) -> str:
        if name in op.inputs:
            return inputs[op.inputs.index(name)]
        is_lasting = name in self.program.state or name in self.lasting
        if is_lasting and self.lasting.get(name, REPLICATED) != placement:
            return self.out.fresh(name, "MADE")
        return name

    def _put_back(self, op: Op, name: str, made: str) -> None:
        out = self.out
        if name in op.inputs:
            wanted = out.placement(op, name)
            out.emit(op, "overwrite", [name, out.placed_as(op, made, wanted)], {name: wanted})
        elif shard := self.lasting.get(name):
            out.redistribute(op, [out.placed_as(op, made, REPLICATED)], {name: shard})
        else:
            out.emit(op, "assign", [out.placed_as(op, made, REPLICATED)], {name: REPLICATED})

    def _stays_partial(self, maker: Op, name: str) -> bool:
        """A forward value is added up at once, since it may be fetched."""
        return maker.role != FORWARD and all(
            _place_of(op) == _place_of(maker) and self.takes_partial(op, name)
            for op in self.readers[name]
        )


def _place_of(op: Op) -> tuple[int | None, int | None, bool]:
    return op.stage, op.rank, op.section in ONCE
