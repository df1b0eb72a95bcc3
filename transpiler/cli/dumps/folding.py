"""Finds the blocks of ops that repeat, as a model's layers do."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from passes.ir import Op, Program
from transpiler.cli.dumps.listing import shown_attrs

_NUMBER = re.compile(r"\d+")
_FEWEST_SAVED = 4  # lines
Ops = Sequence[Op]


def folded(ops: Ops, program: Program) -> Iterator[tuple[Ops, list[Ops]]]:
    """Runs of ops, each with the runs right after it that differ from it only in their names."""
    kinds: dict[object, int] = {}
    line = [kinds.setdefault(_kind(op, program), len(kinds)) for op in ops]
    places = defaultdict(list)
    for index, kind in enumerate(line):
        places[kind].append(index)
    start = 0
    while start < len(ops):
        periods = (place - start for place in places[line[start]] if place > start)
        counts = {period: _count(line, start, period) for period in periods}
        period = max(counts, key=lambda each: each * (counts[each] - 1), default=1)
        count = counts.get(period, 1)
        if period * (count - 1) < _FEWEST_SAVED:
            period = count = 1
        runs = [ops[start + period * n : start + period * (n + 1)] for n in range(count)]
        yield runs[0], runs[1:]
        start += period * count


def block_of(ops: Ops) -> str | None:
    """The numbered sublayer, such as "layers.3", that most of the ops are in."""
    matches = (re.match(r"(.*?\.)?\d+(?=\.|$)", op.sublayer or "") for op in ops)
    blocks = Counter(match[0] for match in matches if match)
    return blocks.most_common(1)[0][0] if blocks else None


def _kind(op: Op, program: Program) -> object:
    types = tuple(program.types.get(name) for name in (*op.inputs, *op.outputs))
    attrs = "" if op.type == "seed" else repr(shown_attrs(op))  # each seed has its own stream
    return op.type, op.stage, op.source, _NUMBER.sub("#", op.sublayer or ""), types, attrs


def _count(line: Sequence[int], start: int, period: int) -> int:
    end = start + period
    while end < len(line) and line[end] == line[end - period]:
        end += 1
    return (end - start) // period
