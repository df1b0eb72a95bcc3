"""Follows the batch through the blocks of a branch, a loop, a Python layer or an eager region."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from passes.analysis.batch_facts import INEXACT, KNOWN, BatchFact, Kind, MixesRows, Why
from passes.analysis.shapes import Extents, Shapes
from passes.analysis.size_arithmetic import Contents
from passes.analysis.sizes import has_rows
from passes.ir import Op, Program
from passes.ops.eager import BY_ROW, REGION

_MOST_ROUNDS = 8


class BlockValue(NamedTuple):
    fact: BatchFact
    shape: Extents
    contents: Contents | None = None


class ControlFlow:
    def __init__(
        self,
        program: Program,
        facts: dict[str, BatchFact],
        shapes: Shapes,
        run: Callable[[Op], None],
    ) -> None:
        """`run` adds the facts of an op in a block."""
        self.facts, self.shapes, self.run = facts, shapes, run
        self.blocks: dict[int | None, list[list[Op]]] = defaultdict(list)
        for op in program.inner:
            if op.type == "enter":
                self.blocks[op.forward].append([])
            self.blocks[op.forward][-1].append(op)

    def results(self, op: Op) -> list[BatchFact]:
        """Those that the blocks do not yield, such as stacks, go with the others."""
        given = [self.traced(name) for name in op.inputs]
        blocks = [block for block in self.blocks[op.key] if block[-1].type == "yield"]
        if not blocks or (op.type not in ("pylayer", REGION) and given[0].fact.kind not in KNOWN):
            raise MixesRows(Why.CONDITION)
        if op.type == "while":
            yielded, last = self._loop(blocks[0], given)
        else:
            ends = [self.through(block, given) for block in blocks]
            merged = [_merge(*each) if len(each) > 1 else each[0] for each in zip(*ends)]
            yielded, last = merged[: len(merged) - len(given)], merged[len(merged) - len(given) :]
        if op.type == REGION:
            self._check_reads(blocks[0])
        changed = {
            name: last[n]
            for n, name in enumerate(op.inputs)
            if any(block[-1].inputs[n - len(given)] not in block[0].outputs for block in blocks)
        }
        facts = [each.fact for each in yielded]
        of_rows = not facts or any(fact.kind is Kind.ROWS for fact in facts)
        scratch = BlockValue(BatchFact(Kind.ROWS) if of_rows else facts[0], ())
        between = len(op.outputs) - len(yielded) - len(changed)
        if between < 0:
            raise MixesRows(Why.BLOCK)
        results = [*yielded, *[scratch] * between, *changed.values()]
        for name, result in zip(op.outputs, results):
            if name not in op.inputs:
                self._put(name, result)
        return [result.fact for result in results]

    def _check_reads(self, block: Sequence[Op]) -> None:
        """What an eager region's Python goes by must be known, or hold of each row by itself."""
        for op in (each for each in block if BY_ROW in each.attrs):
            kind = self.facts[op.outputs[0]].kind
            if kind not in KNOWN and not (kind is Kind.ROWS and op.attrs[BY_ROW]):
                raise MixesRows(Why.EAGER)

    def traced(self, name: str) -> BlockValue:
        fact = self.facts.get(name, BatchFact(Kind.INVARIANT))
        return BlockValue(fact, self.shapes.of.get(name, ()), self.shapes.known.get(name))

    def through(
        self, block: Sequence[Op], given: Sequence[BlockValue], saved: Sequence[BlockValue] = ()
    ) -> list[BlockValue]:
        """`saved` is what a Python layer's backward block pops."""
        self._bind(block[0].outputs, given)
        for op in block[1:-1]:
            if op.type == "cf.tuple_pop" and len(op.outputs) == len(saved):
                self._bind(op.outputs, saved)
            else:
                self.run(op)
        return [self.traced(name) for name in block[-1].inputs]

    def saved_by(self, layer: Op) -> list[BlockValue]:
        (block,) = self.blocks[layer.key]
        if not all(name in self.facts for name in block[0].outputs):  # no rows have led into it
            self.through(block, [self.traced(name) for name in layer.inputs])
        return [self.traced(name) for name in block[-1].attrs["saved"]]

    def _bind(self, names: Sequence[str], values: Sequence[BlockValue]) -> None:
        for name, value in zip(names, values):
            self.facts[name] = value.fact
            self._put(name, value)

    def _put(self, name: str, value: BlockValue) -> None:
        self.shapes.of[name] = value.shape
        self.shapes.known.pop(name, None)
        if value.contents:
            self.shapes.known[name] = value.contents

    def _loop(
        self, body: list[Op], given: list[BlockValue]
    ) -> tuple[list[BlockValue], list[BlockValue]]:
        """Goes round until the loop's variables, and what it overwrites, have settled."""
        count = len(body[0].outputs) - len(given)
        values = [*given, *given[1 : 1 + count]]
        for _ in range(_MOST_ROUNDS):
            condition, *rest = self.through(body, values)
            if condition.fact.kind not in KNOWN:
                break
            merged = list(map(_merge, values, [*rest[count:], *rest[:count]]))
            if merged == values:
                return values[len(given) :], values[: len(given)]
            values = merged
        raise MixesRows(Why.CONDITION)


def _merge(a: BlockValue, b: BlockValue) -> BlockValue:
    """What holds of a value that is one or the other."""
    if a == b:
        return a
    order = list(Kind)
    low, high = sorted((a, b), key=lambda each: order.index(each.fact.kind))
    kinds = {low.fact.kind, high.fact.kind}
    fact = replace(
        high.fact,
        feed_only=a.fact.feed_only and b.fact.feed_only,
        early=a.fact.early and b.fact.early,
        flat=a.fact.flat & b.fact.flat,
        requires_grad=a.fact.requires_grad or b.fact.requires_grad,
    )
    if Kind.ROWS in kinds or Kind.SIZE in kinds:
        rows = [[size for size in each.shape if has_rows(size)] for each in (a, b)]
        same = (a.fact.axis, a.fact.pointer, rows[0]) == (b.fact.axis, b.fact.pointer, rows[1])
        if Kind.SIZE in kinds or not (same if len(kinds) == 1 else Kind.INVARIANT in kinds):
            raise MixesRows(Why.BRANCHES)
        if (
            len(kinds) == 1
            and None not in (a.fact.outer, b.fact.outer)
            and a.fact.outer != b.fact.outer
        ):
            raise MixesRows(Why.BRANCHES)
    elif len(kinds) > 1 and not kinds <= {*KNOWN, Kind.LINEAR} and fact.kind not in INEXACT:
        raise MixesRows(Why.BRANCHES)
    return BlockValue(fact, high.shape, a.contents if a.contents == b.contents else None)
