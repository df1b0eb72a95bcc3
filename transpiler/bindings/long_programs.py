"""Keeps Paddle's autodiff from taking quadratic time. It builds the same ops in the same order."""

from collections import Counter, deque
from collections.abc import Iterable
from typing import Any

from paddle.autograd.backward_utils import get_real_op_inputs

from transpiler.bindings import pir
from transpiler.bindings.patching import Patch, Plain


class _GrowingBlock:
    """Stands for a block and for its list of ops, which Paddle would make anew for each op."""

    def __init__(self, block: Any) -> None:
        self._block, self.ops = block, self
        self._known: dict[int, pir.Operation] = {}  # by index

    def __enter__(self) -> None:
        self._block.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._block.__exit__(*error)

    def __len__(self) -> int:
        return len(self._block)

    def __getitem__(self, index: int) -> pir.Operation:
        """Autodiff asks for the ops that it has just added, in order."""
        if index < 0:
            self._known.clear()  # it is at control flow, which it may replace
            return self._block.ops[index]
        if index not in self._known:
            self._known = dict(enumerate(self._last(len(self) - index), index))
        return self._known.pop(index)

    def _last(self, count: int) -> list[pir.Operation]:
        """Ids grow with time, so a run of them that ends at the last op's is the block's end."""
        last = self._block.back()
        ids, found = range(last.id() - count + 1, last.id()), {last.id(): last}
        waiting = [last]
        while waiting and len(found) < count:
            for value in pir.read_by(waiting.pop()):
                for op in filter(None, (value.get_defining_op(), *value.all_used_ops())):
                    if op.id() in ids and op.id() not in found:
                        found[op.id()] = op
                        waiting.append(op)
        is_whole = len(found) == count
        return [found[each] for each in sorted(found)] if is_whole else self._block.ops[-count:]


def append_backward(_: Any, plain: Plain, base_op: Any, *args: Any, **named: Any) -> Any:
    if base_op is not None:  # the block of a branch or a loop
        return plain(base_op, *args, **named)
    inputs, gradients, _, block, *rest = args
    growing = _GrowingBlock(block)
    return plain(None, inputs, gradients, growing, growing, *rest, **named)


def readers_first(_: Any, plain: Plain, given: Iterable[pir.Operation]) -> list[pir.Operation]:
    """Each op comes as soon as all those that read its results have."""
    makers = {
        op: [x.get_defining_op() for x in get_real_op_inputs(op) if x.initialized()] for op in given
    }
    if any(op.name() == "pd_op.increment_" for op in makers):  # which Paddle moves
        return list(plain(makers))
    unseen = Counter(maker for each in makers.values() for maker in each if maker in makers)
    ready, order = deque(op for op in makers if not unseen[op]), []
    while ready:
        order.append(op := ready.popleft())
        for maker in makers[op]:
            unseen[maker] -= 1
            if not unseen[maker]:
                ready.append(maker)
    return order


_AUTODIFF = "paddle.autograd.ir_backward"
PATCHES = (
    Patch(_AUTODIFF, "append_backward_ops", append_backward, "Saves quadratic time."),
    Patch(_AUTODIFF, "inverse_sort_op", readers_first, "Saves quadratic time."),
)
