"""Lets a program return only the shape of a large value whose contents no later op reads.

A program holds all its results until it ends, which would double the peak of a forward pass.
"""

import math
from collections.abc import Collection, Iterator, Sequence

from passes.analysis.likely_shapes import ASSUMED_SIZE
from passes.ir import Op, Type

_LEAST_ELEMENTS = 1 << 14  # in a row. For fewer, the extra op costs more than it saves.


def elements_in_row(type: Type) -> int:
    """The rows count as one, and other unknown sizes as the planner takes them."""
    known = [size for size in type.shape if size >= 0]
    others = max(len(type.shape) - len(known) - 1, 0)
    return int(math.prod(known) * ASSUMED_SIZE**others)


def is_worth_it(type: Type) -> bool:
    return type.is_float and elements_in_row(type) >= _LEAST_ELEMENTS


def shape_name(name: str) -> str:
    return f"{name}@SHAPE_ALONE"


def with_shapes(ops: Sequence[Op], names: Collection[str]) -> Iterator[Op]:
    last = {name: index for index, op in enumerate(ops) for name in op.outputs if name in names}
    for index, op in enumerate(ops):
        yield op
        for name in op.outputs:
            if last.get(name) == index:
                yield op.beside("shape64", [name], shape_name(name))
