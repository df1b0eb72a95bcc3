"""Gradient ops need no rules: a gradient lies as its value does.

If the value is whole and its op was split, each rank has only a part of the gradient's sum.
"""

from collections import defaultdict
from typing import NamedTuple

from passes.analysis.tensor.propagation import Strategy
from passes.ir import BACKWARD, FORWARD, Op, Program
from passes.ops.registry import has_rule, rule_of
from passes.splits import PARTIAL, WHOLE, Spread


class Tie(NamedTuple):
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
            if op.type == "full_like" and op.forward is None:  # for a result that nothing reads
                self.primals[op.outputs[0]] = op.inputs[0]
        self._ties: dict[int | None, tuple[Tie, ...] | None] = {}

    def can_follow(self, op: Op) -> bool:
        """Whether all gradient ops of a forward op can go wherever it goes."""
        return all(map(self.ties, self._of.get(op.key, ())))

    def has_gradient(self, op: Op) -> bool:
        return op.key in self._of

    def ties(self, key: int | None) -> tuple[Tie, ...] | None:
        """For each input and output of a gradient op. None if some are not understood."""
        if key not in self._ties:
            op = self.backward.get(key)
            forward = op and op.forward is not None and self.forward.get(op.forward)
            self._ties[key] = (op and forward and self._tied(op, forward)) or None
        return self._ties[key]

    def strategy(self, key: int | None, forward: Strategy) -> Strategy | None:
        """That of a gradient op, for that of a forward op which is split."""
        if not (ties := self.ties(key)):
            return None
        found = [{_lying(forward, n, tie.is_gradient) for n in tie.positions} for tie in ties]
        if any(len(each) > 1 for each in found):
            return None
        spreads, count = tuple(next(iter(each), WHOLE) for each in found), self._inputs(key)
        return Strategy(spreads[:count], spreads[count:])

    def on_partial_sums(self, key: int | None) -> Strategy | None:
        """A gradient op is linear in the gradients, so ranks can pass theirs on and add later."""
        ties, count = self.ties(key), self._inputs(key)
        if not ties or not any(tie.is_gradient for tie in ties[:count]):
            return None
        spreads = tuple(PARTIAL if tie.is_gradient else WHOLE for tie in ties)
        return Strategy(spreads[:count], spreads[count:])

    def is_of_product(self, op: Op) -> bool:
        forward = self.forward.get(op.forward) if op.forward is not None else None
        return bool(forward and rule_of(forward.type).flops)

    def _inputs(self, key: int | None) -> int:
        return len(self.backward[key].inputs) if key in self.backward else 0

    def _tied(self, op: Op, forward: Op) -> tuple[Tie, ...] | None:
        values, count = forward.inputs + forward.outputs, len(forward.inputs)

        def places(name: str | None, among: range) -> tuple[int, ...]:
            return tuple(n for n in among if values[n] == name)

        ties = []
        for name in op.inputs:
            if same := places(name, range(len(values))):
                ties.append(Tie(same))
            elif not self._types[name].is_float:
                ties.append(Tie(()))
            elif len(forward.outputs) == 1 and len(self._of[forward.key]) == 1:
                ties.append(Tie((count,), True))
            else:
                ties.append(Tie(places(self.primals.get(name), range(count, len(values))), True))
        ties += [Tie(places(self.primals.get(name), range(count)), True) for name in op.outputs]
        is_known = all(tie.positions or not tie.is_gradient for tie in ties)
        return tuple(ties) if is_known and has_rule(forward.type) else None


def _lying(forward: Strategy, position: int, is_gradient: bool) -> Spread:
    spread = forward.spreads[position]
    if spread is PARTIAL:  # by now it has been added up, and each addend has the sum's gradient
        return WHOLE
    is_operand = position < len(forward.inputs)
    return PARTIAL if spread is WHOLE and is_gradient and is_operand else spread
