"""The values that `recompute="auto"` drops, on a scale from none to nearly all.

The forward pass is divided into blocks, whose results are kept. A block stands on one of the rungs:
it keeps everything, or drops what is cheap to compute, or also its products, or also attention.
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


class Ladder:
    """Early blocks climb first, since their values are kept longest."""

    def __init__(
        self, graph: Program, sizes: Mapping[str, int], checkpoints: Collection[str] = ()
    ) -> None:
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

    def at(self, level: float) -> Recomputed:
        rung, climbed = divmod(round(level * len(self._blocks)), len(self._blocks))
        values = (
            name
            for number, block in enumerate(self._blocks)
            for op in block
            if _rung_of(op) <= rung + (number < climbed)
            for name in op.outputs
        )
        return Recomputed(level, frozenset(values) - self._ends)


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
