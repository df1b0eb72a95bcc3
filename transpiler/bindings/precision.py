"""Changes the floating-point type that an op of a PIR program works in."""

import functools

from paddle.base import core
from paddle.base.libpaddle import pir as native

from transpiler.bindings import pir

NARROW = ("bfloat16", "float16")


def round_around(
    op: pir.Operation, operands: list[int], dtype: str
) -> tuple[pir.Value, list[pir.Operation]]:
    """Casts those operands of a float32 op, and its first result, to `dtype` and back.

    Returns the result that users now read, and the casts next to the op. Autodiff refuses a type
    for which this build of Paddle has no kernel, so those are dissolved only afterwards.
    """
    result, inner = op.result(0), []
    try:
        native.set_insertion_point(op)
        for index in operands:
            rounded = _cast_for(op, _cast_for(op, op.operand_source(index), dtype), "float32")
            op.operand(index).set_source(rounded)
            inner.append(rounded.get_defining_op())
        native.set_insertion_point_after(op)
        narrow = _cast_for(op, result, dtype)
        restored = _cast_for(op, narrow, "float32")
    finally:
        native.reset_insertion_point_to_end()
    result.replace_all_uses_with(restored)
    narrow.get_defining_op().operand(0).set_source(result)
    return restored, [*inner, narrow.get_defining_op()]


def dissolve(cast: pir.Operation) -> None:
    """Removes a cast from or to float32, and leaves the 16-bit type on both sides."""
    operand, result = cast.operand_source(0), cast.result(0)
    if pir.type_of(operand).dtype == "float32":
        operand.set_type(result.type())
    result.replace_all_uses_with(operand)
    cast.erase()


def _cast_for(op: pir.Operation, value: pir.Value, dtype: str) -> pir.Value:
    """A cast with the op's stage mark and source line."""
    result = pir.ops.cast(value, pir.data_type(dtype))
    cast = result.get_defining_op()
    cast.chunk_id = op.chunk_id
    if op.has_attr("op_callstack"):
        cast.callstack = op.callstack
    return result


def cast(value: pir.Value, dtype: str) -> pir.Value:
    """The value itself, if it has that type."""
    is_same = pir.type_of(value).dtype == dtype
    return value if is_same else pir.ops.cast(value, pir.data_type(dtype))


def widen(value: pir.Value) -> pir.Value:
    """A 16-bit float as float32, and any other as it is."""
    return cast(value, "float32") if pir.type_of(value).dtype in NARROW else value


def set_dtype(value: pir.Value, dtype: str) -> None:
    """Rewiring an op's operands does not retype its results, and only a cast makes a new type."""
    if pir.type_of(value).dtype == dtype:
        return
    _take_type(value, pir.ops.cast(value, pir.data_type(dtype)))
    if (maker := value.get_defining_op()).name() == "builtin.split":  # it is one of a list
        _take_type(maker.operand_source(0), pir.combine(maker.results()))


def _take_type(value: pir.Value, sample: pir.Value) -> None:
    value.set_type(sample.type())
    sample.get_defining_op().erase()


def differentiable_operands(op: pir.Operation) -> list[int]:
    """The operands that are data, unlike a dropout rate or a scale factor."""
    flags = op.get_input_grad_semantics()
    return [i for i, flag in enumerate(flags) if flag and op.operand_source(i).initialized()]


def op_type(name: str) -> str | None:
    """PIR's name for an op, which may be given by its old one, such as "elementwise_add"."""
    if hasattr(pir.ops, name):  # some old names, "matmul" among them, now mean another op
        return name
    current: str = core._get_phi_kernel_name(name)  # type: ignore[attr-defined]
    return current.removesuffix("_with_xshape") if name in _old_names() else None


@functools.cache
def _old_names() -> frozenset[str]:
    return frozenset(core.get_all_op_names())


def cpu_has_bfloat16() -> bool:
    return bool(core.supports_bfloat16())
