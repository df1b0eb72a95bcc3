"""Changes the floating-point type that an op of a PIR program works in."""

import contextlib
import functools
import importlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import paddle
from paddle.base import core

from passes.ir import NARROW, Type
from transpiler.bindings import pir

_amp_attrs = core._get_amp_attrs  # type: ignore[attr-defined]


def cast(value: pir.Value, dtype: str) -> pir.Value:
    """The value itself, if it has that type."""
    is_same = pir.type_of(value).dtype == dtype
    return value if is_same else pir.ops.cast(value, pir.data_type(dtype))


def as_type(value: pir.Value, type: Type) -> pir.Value:
    """With its sizes too, some of which Paddle may not have inferred."""
    pir.set_shape(value := cast(value, type.dtype), type.shape)
    return value


def widen(value: pir.Value) -> pir.Value:
    """A 16-bit float as float32, and any other as it is."""
    return cast(value, "float32") if pir.type_of(value).is_narrow else value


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


class AutoCast(NamedTuple):
    level: str
    dtype: str
    white: frozenset[str]
    black: frozenset[str]


def auto_cast_in_force() -> AutoCast | None:
    """Paddle turns it off by itself on a device where it would not act."""
    attrs, given = _amp_attrs(), _amp_module()._g_amp_state_
    if attrs._amp_level == core.AmpLevel.O0:
        return None
    white, black = (frozenset(given[f"custom_{kind}_list"] or ()) for kind in ("white", "black"))
    return AutoCast(attrs._amp_level.name, attrs._amp_dtype, white, black)


@contextlib.contextmanager
def without_auto_cast() -> Iterator[None]:
    """It would cast the operands of every op that is built, ours too."""
    attrs = _amp_attrs()
    level, attrs._amp_level = attrs._amp_level, core.AmpLevel.O0
    try:
        yield
    finally:
        attrs._amp_level = level


@contextlib.contextmanager
def wide_by_default() -> Iterator[None]:
    """For a script that has made a 16-bit type the default."""
    default = paddle.get_default_dtype()
    paddle.set_default_dtype("float32" if default in NARROW else default)
    try:
        yield
    finally:
        paddle.set_default_dtype(default)


def _amp_module() -> Any:
    return importlib.import_module("paddle.amp.auto_cast")  # a function hides it in its package
