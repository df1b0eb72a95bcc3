"""Cuts a long run of ops into several programs.

Paddle's executor lists, for each op, all the ops before and after it. So the memory and the time
that it takes to build grow with the square of a program's length: 4,000 ops take 190 MiB.
"""

import math
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from statistics import median

from passes.ir import OPAQUE, Op, Type
from passes.sections import TASKS
from transpiler.runtime.shapes_alone import elements_in_row
from transpiler.runtime.units import Unit, units_of

# Lengths count the ops' operands and results, with which the number of Paddle's ops grows.
_LONG = 640  # a shorter run saves too little to pay for the calls
_SHORTEST, _LONGEST = 160, 400  # of a piece
_HEAVY = 1 << 17  # elements in a row of the median result
_MOST_STRETCH = 4
_NEAR = 128  # ops. A value that lasts longer crosses some cut anyway.


def in_pieces(
    units: Iterable[Unit], types: Mapping[str, Type], state: Collection[str]
) -> Iterator[Unit]:
    for unit in units:
        lengths = [0.0] if unit.on_host else _lengths(unit.ops, types)
        if lengths[-1] <= _LONG:
            yield unit
            continue
        for start, stop in pairwise(_cuts(unit.ops, lengths, types, state)):
            yield from units_of(unit.ops[start:stop])


def _lengths(ops: Sequence[Op], types: Mapping[str, Type]) -> list[float]:
    """Of what comes before each op, and of all."""
    stretch = _stretch(ops, types) if ops[0].section in TASKS else 1.0
    counts = accumulate((len(op.inputs) + len(op.outputs) for op in ops), initial=0)
    return [count / stretch for count in counts]


def _stretch(ops: Sequence[Op], types: Mapping[str, Type]) -> float:
    """Each micro-batch pays for the calls, so light ops need longer pieces."""
    sizes = [elements_in_row(types[name]) for op in ops for name in op.outputs if name in types]
    return min(max(_HEAVY / (median(sizes or [0]) or 1), 1), _MOST_STRETCH)


def _cuts(
    ops: Sequence[Op], lengths: Sequence[float], types: Mapping[str, Type], state: Collection[str]
) -> list[int]:
    """Where the fewest values cross. The ops break ties, so that equal layers are cut alike."""
    costs, cuts = _costs(ops, types, state), [0]

    def rank(cut: int) -> tuple[float, str, list[str]]:
        return costs[cut], ops[cut].type, [str(types.get(name)) for name in ops[cut].inputs]

    while (done := lengths[cuts[-1]]) + _LONGEST < lengths[-1]:
        first, last = (bisect_left(lengths, done + each) for each in (_SHORTEST, _LONGEST))
        cut = min(range(first, last), key=rank, default=first)
        while costs[cut] == math.inf:
            cut += 1
        cuts.append(cut)
    return [*cuts, len(ops)]


def _costs(ops: Sequence[Op], types: Mapping[str, Type], state: Collection[str]) -> list[float]:
    """Of a cut before each op, and at the end. It is infinite if some value cannot cross there."""
    made: dict[str, int] = {}
    read: dict[str, int] = {}  # for the last time
    bound = set[str]()
    for index, op in enumerate(ops):
        read.update(dict.fromkeys(op.inputs, index))
        for name in op.outputs:
            if name and name not in state:
                made.setdefault(name, index)
                # One of Paddle's ops that overwrites a value may give it another shape or memory.
                is_replaced = op.key is not None and name in op.inputs
                if is_replaced or name not in types or types[name].dtype == OPAQUE:
                    bound.add(name)
    spans = {name: range(index + 1, read.get(name, 0) + 1) for name, index in made.items()}
    crossing = _depths((x for x in spans.values() if len(x) < _NEAR), len(ops))
    blocked = _depths(map(spans.__getitem__, bound), len(ops))
    return [math.inf if stuck else count for count, stuck in zip(crossing, blocked)]


def _depths(spans: Iterable[range], last: int) -> Iterator[int]:
    """How many of the spans have each number up to `last`."""
    changes = [0] * (last + 1)
    for span in filter(None, spans):
        changes[span.start] += 1
        changes[span.stop] -= 1
    return accumulate(changes)
