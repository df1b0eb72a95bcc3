"""Follows the row count through arithmetic on shapes."""

from collections.abc import Mapping, Sequence

from passes.analysis.batch_facts import BatchFact, Kind
from passes.ir import Op, Type

_KEEPING = frozenset(("cast", "assign", "reshape", "squeeze", "unsqueeze", "flatten"))
SIZE_ARITHMETIC = _KEEPING | frozenset(
    "slice stack concat multiply scale prod add subtract floor_divide maximum minimum gather "
    "clip split_with_num unbind unstack remainder".split()
)


def powers_after(
    op: Op, inputs: Sequence[BatchFact], types: Mapping[str, Type], output: int
) -> tuple[int, ...] | None:
    """The power of the row count in each element of a result; None if it is not a power."""
    each = [
        fact.powers if fact.kind is Kind.SIZE else (0,) * types[name].size
        for name, fact in zip(op.inputs, inputs)
    ]
    known = [powers for powers in each if powers is not None]
    if len(known) < len(each):
        return None
    first = known[0]
    if op.type in _KEEPING or (op.type == "scale" and not op.attrs.get("bias")):
        return first
    if op.type in ("stack", "concat"):
        return tuple(power for powers in known for power in powers)
    if op.type == "slice" and len(known) == 1:
        return first[int(op.attrs["starts"][0]) : int(op.attrs["ends"][0])]
    if op.type in ("split_with_num", "unbind", "unstack") and len(op.outputs) == len(first):
        return (first[output],)
    if op.type == "prod":
        return (sum(first),)
    if op.type == "multiply" and len(first) == len(known[1]):
        return tuple(a + b for a, b in zip(*known))
    return None
