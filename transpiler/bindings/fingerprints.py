"""Tells which PIR programs are the same but for the names of their inputs and outputs."""

import hashlib
from typing import Any

from paddle.base import core

from transpiler.bindings import pir

_LABELS = ("struct_name", "origin_id", "chunk_id")
_NAMES = {"pd_op.data": "name", "builtin.shadow_output": "output_name"}
_SPELT_EXACTLY = frozenset((bool, int, float, complex, str, core.DataType, core.Place))


def fingerprint(program: pir.Program) -> bytes | None:
    """None if it has control flow, or an attribute that cannot be compared.

    It covers the call stacks, so that an error names the right line.
    """
    digest, numbers = hashlib.blake2s(), dict[int, int]()
    for op in program.global_block().ops:
        attrs, results = _attributes(op), op.results()
        if op.num_regions() or attrs is None:
            return None
        operands = [numbers.get(pir.identity(x)) for x in op.operands_source()]
        types = [str(x.type()) if x.initialized() else None for x in results]
        for result in results:
            numbers[pir.identity(result)] = len(numbers)
        digest.update(repr((op.name(), operands, types, attrs)).encode())
    return digest.digest()


def _attributes(op: pir.Operation) -> list[tuple[str, Any]] | None:
    if (attrs := pir.attributes(op)) is None:
        return None
    ignored = (*_LABELS, _NAMES.get(op.name()))
    counted = sorted(each for each in attrs.items() if each[0] not in ignored)
    return counted if all(_is_exact(value) for _, value in counted) else None


def _is_exact(value: Any) -> bool:
    """Whether its `repr` tells it from all others."""
    return _SPELT_EXACTLY.issuperset(map(type, value if isinstance(value, list) else [value]))
