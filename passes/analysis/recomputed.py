"""The values that `recompute="auto"` drops, on a scale from none to nearly all, or offloads.

The forward pass is divided into blocks, whose results are kept. A block stands on one of the rungs:
it keeps everything, or drops what is cheap to compute, or also its products, or also attention.
What is offloaded is not dropped on any rung.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from passes.analysis.dataflow import fed_ops, forward_ops
from passes.ir import BACKWARD, Op, Program, Trait
from passes.ops.registry import rule_of

RUNGS = 3


class Recomputed(NamedTuple):
    level: float = 0.0  # at 1.25, the first quarter of the blocks is on rung 2, and the rest on 1
    values: frozenset[str] = frozenset()
    # With a share, the blocks' results are offloaded, and that share of their products' bytes.
    share: float | None = None
    offloaded: frozenset[int | None] = frozenset()  # the keys of the ops
    blocks: Mapping[int | None, int] = {}  # by the key of an op


class Ladder:
    """Early blocks climb first, since their values are kept longest."""

    def __init__(
        self, graph: Program, sizes: Mapping[str, int], checkpoints: Collection[str] = ()
    ) -> None:
        self._sizes = sizes
        self._ends = set(checkpoints) or set(_narrow_places(graph, sizes))
        self._blocks: list[list[Op]] = [[]]
        for op in forward_ops(graph):
            self._blocks[-1].append(op)
            if not self._ends.isdisjoint(op.outputs):
                self._blocks.append([])

    @property
    def levels(self) -> list[float]:
        count = len(self._blocks)
        return [step / count for step in range(RUNGS * count + 1)]

    def at(self, level: float, share: float | None = None) -> Recomputed:
        rung, climbed = divmod(round(level * len(self._blocks)), len(self._blocks))
        offloaded = frozenset(() if share is None else (op.key for op in self._offloaded(share)))
        values = (
            name
            for number, block in enumerate(self._blocks)
            for op in block
            if _rung_of(op) <= rung + (number < climbed) and op.key not in offloaded
            for name in op.outputs
        )
        blocks = {op.key: number for number, block in enumerate(self._blocks) for op in block}
        blocks.pop(None, None)
        return Recomputed(level, frozenset(values) - self._ends, share, offloaded, blocks)

    def _offloaded(self, share: float) -> Iterator[Op]:
        """The dearest to compute come first. Each block gets as much, to copy during the next."""
        ops = [op for block in self._blocks for op in block]
        yield from (op for op in ops if not self._ends.isdisjoint(op.outputs))
        dear = [op for op in ops if _rung_of(op) > 1 and self._ends.isdisjoint(op.outputs)]
        left = share * sum(map(self._bytes, dear))
        for rung in range(RUNGS, 1, -1):
            own = [op for op in dear if _rung_of(op) == rung]
            total, allowed = sum(map(self._bytes, own)), 0.0
            rate = min(left / (total or 1), 1.0)
            left -= rate * total
            for op in own:
                allowed += rate * self._bytes(op)
                if allowed >= self._bytes(op) > 0:
                    allowed -= self._bytes(op)
                    yield op

    def _bytes(self, op: Op) -> int:
        return sum(self._sizes[name] for name in op.outputs if name)


def _rung_of(op: Op) -> int:
    rule = rule_of(op.type)
    if rule.attention or Trait.STAND_IN in op.traits:
        return 3
    return 2 if rule.product or rule.unfolds else 1


def _narrow_places(graph: Program, sizes: Mapping[str, int]) -> Iterator[str]:
    """The values that end blocks. All of them take about as much memory as one block's own."""
    ops, state = list(fed_ops(graph)), graph.state
    needed = {name for op in graph.ops if op.role == BACKWARD for name in op.inputs}
    total = sum(sizes[name] for op in ops for name in op.outputs if name in needed)
    last_read = {name: index for index, op in enumerate(ops) for name in op.inputs}
    held, live = 0, dict[str, int]()
    for index, op in enumerate(ops):
        made = [name for name in op.outputs if name and name not in state]
        held += sum(sizes[name] for name in made if name in needed)
        live |= {name: sizes[name] for name in made}
        live = {name: size for name, size in live.items() if last_read.get(name, 0) > index}
        if held and held**2 >= total * sum(live.values()):
            yield from live
            held, live = 0, {}
