"""Changes the floating-point type that an op of a PIR program works in."""

import functools

from paddle.base import core

from transpiler.bindings import pir

NARROW = ("bfloat16", "float16")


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
