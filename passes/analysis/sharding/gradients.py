"""Gradient ops need no rules: a gradient is sharded as its value is.

If the value is whole and its op was split, each rank has only a part of the gradient's sum.
"""

from collections import defaultdict
from typing import NamedTuple

from passes.analysis.sharding.propagation import Strategy
from passes.ir import BACKWARD, FORWARD, Op, Program
from passes.ops.registry import has_rule, rule_of
from passes.sharding import AVERAGE, PARTIAL, REPLICATED, Placement, Scaled


class Counterpart(NamedTuple):
    """What an operand or a result of a gradient op is to the forward op."""

    positions: tuple[int, ...]  # none for a setting, such as an axis
    is_gradient: bool = False


class Gradients:
    def __init__(self, graph: Program) -> None:
        self.forward = {op.key: op for op in graph.ops if op.role == FORWARD}
        self.backward = {op.key: op for op in graph.ops if op.role == BACKWARD}
        self.primals, self._types = dict(graph.primals), graph.types
        self._of: dict[int | None, list[int | None]] = defaultdict(list)
        for op in self.backward.values():
            self._of[op.forward].append(op.key)
            if rule_of(op.type).fills and op.inputs and op.forward is None:  # for an unread result
                self.primals[op.outputs[0]] = op.inputs[0]
        self._counterparts: dict[int | None, tuple[Counterpart, ...] | None] = {}

    def can_follow(self, op: Op) -> bool:
        """Whether all gradient ops of a forward op can go wherever it goes."""
        return all(map(self.counterparts, self._of.get(op.key, ())))

    def of(self, forward: int | None) -> list[int | None]:
        """The keys of a forward op's gradient ops."""
        return self._of.get(forward, []) if forward is not None else []

    def has_gradient(self, op: Op) -> bool:
        return op.key in self._of

    def counterparts(self, key: int | None) -> tuple[Counterpart, ...] | None:
        """For each input and output of a gradient op. None if some are not understood."""
        if key not in self._counterparts:
            op = self.backward.get(key)
            forward = op and op.forward is not None and self.forward.get(op.forward)
            self._counterparts[key] = (op and forward and self._match(op, forward)) or None
        return self._counterparts[key]

    def strategy(self, key: int | None, forward: Strategy) -> Strategy | None:
        """That of a gradient op, for that of a forward op which is split."""
        if not (counterparts := self.counterparts(key)):
            return None
        found = [
            {_placement_of(forward, n, each.is_gradient) for n in each.positions}
            for each in counterparts
        ]
        if any(len(each) > 1 for each in found):
            return None
        placements, count = tuple(next(iter(each), REPLICATED) for each in found), self._inputs(key)
        return Strategy(placements[:count], placements[count:])

    def on_partial_sums(self, key: int | None) -> Strategy | None:
        """A gradient op is linear in the gradients, so ranks can pass theirs on and add later."""
        counterparts, count = self.counterparts(key), self._inputs(key)
        if not counterparts or not any(each.is_gradient for each in counterparts[:count]):
            return None
        placements = tuple(PARTIAL if each.is_gradient else REPLICATED for each in counterparts)
        return Strategy(placements[:count], placements[count:])

    def is_of_product(self, op: Op) -> bool:
        forward = self.forward.get(op.forward) if op.forward is not None else None
        return bool(forward and rule_of(forward.type).flops)

    def _inputs(self, key: int | None) -> int:
        return len(self.backward[key].inputs) if key in self.backward else 0

    def _match(self, op: Op, forward: Op) -> tuple[Counterpart, ...] | None:
        values, count = forward.inputs + forward.outputs, len(forward.inputs)

        def places(name: str | None, among: range) -> tuple[int, ...]:
            return tuple(n for n in among if values[n] == name)

        counterparts = []
        for name in op.inputs:
            if same := places(name, range(len(values))):
                counterparts.append(Counterpart(same))
            elif not self._types[name].is_float:
                counterparts.append(Counterpart(()))
            elif len(forward.outputs) == 1 and len(self._of[forward.key]) == 1:
                counterparts.append(Counterpart((count,), True))
            else:
                counterparts.append(
                    Counterpart(places(self.primals.get(name), range(count, len(values))), True)
                )
        counterparts += [
            Counterpart(places(self.primals.get(name), range(count)), True) for name in op.outputs
        ]
        is_known = all(each.positions or not each.is_gradient for each in counterparts)
        return tuple(counterparts) if is_known and has_rule(forward.type) else None


def _placement_of(forward: Strategy, position: int, is_gradient: bool) -> Placement:
    placement = forward.placements[position]
    if placement is PARTIAL:  # by now it has been added up, and each addend has the sum's gradient
        return REPLICATED
    if placement is AVERAGE:  # each replica's mean counts by its share of the rows
        return Scaled((1,)) if is_gradient else REPLICATED
    is_operand = position < len(forward.inputs)
    return PARTIAL if placement is REPLICATED and is_gradient and is_operand else placement
