"""Changes the floating-point type that an op of a PIR program works in."""

from __future__ import annotations

import functools

from paddle.base import core
from paddle.base.libpaddle import pir as native

from transpiler.bindings import pir


def cast_around(op: pir.Operation, operands: list[int], dtype: str) -> pir.Value:
    """Makes an op read those operands, and write its first result, in `dtype`.

    Returns the result in its old type, which the old result's users now read.
    """
    result = op.result(0)
    try:
        native.set_insertion_point(op)
        for index in operands:
            op.operand(index).set_source(_cast_for(op, op.operand_source(index), dtype))
        native.set_insertion_point_after(op)
        before = pir.type_of(result).dtype
        set_dtype(result, dtype)
        restored = _cast_for(op, result, before)
    finally:
        native.reset_insertion_point_to_end()
    result.replace_all_uses_with(restored)
    restored.get_defining_op().operand(0).set_source(result)
    return restored


def _cast_for(op: pir.Operation, value: pir.Value, dtype: str) -> pir.Value:
    """A cast with the op's stage mark and source line."""
    result = pir.ops.cast(value, pir.data_type(dtype))
    cast = result.get_defining_op()
    cast.chunk_id = op.chunk_id
    if op.has_attr("op_callstack"):
        cast.callstack = op.callstack
    return result


def widen(value: pir.Value) -> pir.Value:
    """A bfloat16 value as float32, and any other as it is."""
    is_narrow = pir.type_of(value).dtype == "bfloat16"
    return pir.ops.cast(value, pir.data_type("float32")) if is_narrow else value


def set_dtype(value: pir.Value, dtype: str) -> None:
    """Rewiring an op's operands does not retype its results, and only a cast makes a new type."""
    sample = pir.ops.cast(value, pir.data_type(dtype))
    value.set_type(sample.type())
    sample.get_defining_op().erase()


def differentiable_operands(op: pir.Operation) -> list[int]:
    """The operands that are data, unlike a dropout rate or a scale factor."""
    flags = op.get_input_grad_semantics()
    return [i for i, flag in enumerate(flags) if flag and op.operand_source(i).initialized()]


def op_type(name: str) -> str | None:
    """PIR's name for an op, which may be given by its old one, such as "elementwise_add"."""
    current: str = core._get_phi_kernel_name(name)
    if name in _old_names():
        return name if current == "deprecated" else current
    return name if hasattr(pir.ops, name) else None


@functools.cache
def _old_names() -> frozenset[str]:
    return frozenset(core.get_all_op_names())
