"""Walks over the edges of a list of ops."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from passes.ir import FORWARD, Op, Program


def producers(ops: Iterable[Op]) -> dict[str, Op]:
    """The op that defines each name. Overwriting a name does not define it."""
    return {name: op for op in ops for name in op.outputs if name and name not in op.inputs}


def needed_for(ops: Sequence[Op], names: Iterable[str], given: Collection[str] = ()) -> list[Op]:
    """The ops, in order, that computing `names` from `given` takes."""
    wanted, found = set(names), []
    for op in reversed(ops):
        if any(name in wanted and name not in given for name in op.outputs):
            wanted.update(op.inputs)
            found.append(op)
    return found[::-1]


def forward_ops(program: Program) -> list[Op]:
    return [op for op in program.ops if op.role == FORWARD]
