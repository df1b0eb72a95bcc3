"""Keeps sizes known where code computes them as tensors, starting from `paddle.shape`."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from transpiler.bindings import pir
from transpiler.bindings.patching import Patch, Patches, Plain
from transpiler.tracing.callers import users_line
from transpiler.tracing.recording import Recording
from transpiler.tracing.untraceable import Untraceable

_MOST_SIZES = 16
_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
}
_COMPARISONS = {"equal": "eq", "not_equal": "ne", "less_than": "lt", "less_equal": "le"}
_COMPARISONS |= {"greater_than": "gt", "greater_equal": "ge"}
_SAME = ("reshape", "squeeze", "unsqueeze", "assign", "share_data_", "cast")


def folded(value: pir.Value) -> np.ndarray:
    """The elements of a few integers, in a row, with NaN for each that is not known."""
    type, op = pir.type_of(value), value.get_defining_op()
    unknown = np.full(type.size if type.size <= _MOST_SIZES else 1, np.nan)
    if op is None or not type.is_static or type.size > _MOST_SIZES or len(type.shape) > 1:
        return unknown
    name = op.name().removeprefix("pd_op.")
    if name in ("full", "full_int_array"):
        return np.resize(np.array(op.attrs()["value"], float), type.size)
    if type.is_float:
        return unknown
    found = _result(name, op)
    return found if found is not None and found.size == type.size else unknown


def _result(name: str, op: pir.Operation) -> np.ndarray | None:
    def operand(index: int) -> np.ndarray:
        return folded(op.operand_source(index))

    if op.name() in pir.SHAPES:
        return np.array([np.nan if n < 0 else n for n in pir.type_of(op.operand_source(0)).shape])
    if name in _SAME:
        return np.trunc(operand(0)) if pir.type_of(op.result(0)).dtype != "bool" else None
    if (
        name in ("stack", "concat")
        and (parts := op.operand_source(0).get_defining_op()).name() == "builtin.combine"
    ):
        return np.concatenate([*map(folded, parts.operands_source())])
    if name == "slice" and not np.isnan(bounds := np.concatenate([operand(1), operand(2)])).any():
        return operand(0)[int(bounds[0]) : int(bounds[-1])]
    if name == "scale" and op.attrs()["bias_after_scale"]:
        return np.trunc(operand(0) * operand(1) + op.attrs()["bias"])
    if name in _BINARY or name in _COMPARISONS:
        x, y = operand(0), operand(1)
        function = _BINARY.get(name) or getattr(operator, _COMPARISONS[name])
        with np.errstate(all="ignore"):
            return np.where(np.isfinite(x + y + function(x, y)), function(x, y), np.nan)
    return None


def _with_known_sizes(sizes: Any) -> Any:
    """A list, with an int for each that is known."""
    if pir.is_value(sizes) and sizes.ndim == 1 and not np.isnan(found := folded(sizes)).all():
        return [sizes[n] if np.isnan(x) else int(x) for n, x in enumerate(found)]
    if not isinstance(sizes, list | tuple):
        return sizes
    found = np.array([folded(x)[0] if pir.is_value(x) else np.nan for x in sizes])
    return [size if np.isnan(x) else int(x) for size, x in zip(sizes, found)]


def with_sizes(
    run: Recording, name: str, plain: Plain, x: Any, sizes: Any, /, **kwargs: Any
) -> Any:
    """Paddle infers a result's shape from constants, but not from what is computed of them."""
    known = _with_known_sizes(sizes)
    if name == "expand" and isinstance(known, list) and pir.is_value(x):
        added = known[: max(len(known) - x.ndim, 0)]
        if any(not pir.is_value(size) and size == -1 for size in added):
            raise Untraceable("Paddle's own code needs a free size as an int", users_line())
    if isinstance(known, list) and any(map(pir.is_value, known)):
        known = paddle.utils.get_int_tensor_list(known)
    return plain(x, known, **kwargs)


def interpolate(
    run: Recording, plain: Plain, x: Any, size: Any = None, *args: Any, **kwargs: Any
) -> Any:
    known = _with_known_sizes(size)
    is_known = isinstance(known, list) and not any(map(pir.is_value, known))
    return plain(x, known if is_known else size, *args, **kwargs)


def product(run: Recording, name: str, plain: Plain, *args: Any, **kwargs: Any) -> Any:
    """Paddle takes a free size that is broadcast against a 1 for a 1."""
    found, free = plain(*args, **kwargs), set[int]()
    for x in (*args, *kwargs.values()):
        if pir.is_value(x):
            free.update(n for n, size in enumerate(pir.type_of(x).shape[-3::-1]) if size == -1)
    shape = pir.type_of(found).shape
    batch = [-1 if n in free and size == 1 else size for n, size in enumerate(shape[-3::-1])]
    if (mended := (*batch[::-1], *shape[-2:])) != shape and min(
        x.ndim for x in found.get_defining_op().operands_source()
    ) > 1:
        pir.set_shape(found, mended)
    return found


def split(run: Recording, plain: Plain, x: Any, sections: Any, axis: Any) -> Any:
    """Where tensors give the sections, Paddle forgets the other sizes too."""
    parts = plain(x, sections, axis)
    for part in parts if isinstance(axis, int) else ():
        shape = list(pir.type_of(x).shape)
        shape[axis] = pir.type_of(part).shape[axis]
        pir.set_shape(part, shape)
    return parts


def flattening(run: Recording, name: str, plain: Plain, *args: Any, **kwargs: Any) -> Any:
    """With no axis, Paddle multiplies the sizes, and takes each free one for -1."""
    found = plain(*args, **kwargs)
    op = found.get_defining_op()
    if op.attrs().get("flatten") and not pir.type_of(op.operand_source(0)).is_static:
        pir.set_shape(found, [-1])
    return found


def attention(run: Recording, plain: Plain, *args: Any, **kwargs: Any) -> Any:
    """It compares the numbers of heads, which a reshape with -1 leaves unknown."""

    def with_heads(x: Any) -> Any:
        if not pir.is_value(x) or x.ndim != 4:
            return x
        sizes = run.shape_of(x, shape := pir.type_of(x).shape)
        return x.reshape([0, 0, *map(int, sizes[2:])]) if -1 in shape[2:] else x

    named = {name: with_heads(kwargs[name]) for name in ("query", "key", "value") if name in kwargs}
    return plain(*map(with_heads, args[:3]), *args[3:], **kwargs | named)


_KEEPS = "Keeps the sizes that `paddle.shape` gave."
_FUNCTIONS, _BUILDERS = "paddle.nn.functional", "paddle._C_ops paddle paddle.pir.Value"
PATCHES = (
    Patches("paddle._C_ops", "reshape|tile|expand", with_sizes, _KEEPS),
    Patch(f"{_FUNCTIONS} {_FUNCTIONS}.common", "interpolate", interpolate, _KEEPS),
    Patches(_BUILDERS, "matmul", product, "Keeps a free size free."),
    Patches(_BUILDERS, "cumsum|logcumsumexp", flattening, "Does the same."),
    Patch("paddle._C_ops", "split", split, "Keeps the other sizes known."),
    Patch(_FUNCTIONS, "scaled_dot_product_attention", attention, "Finds the numbers of heads."),
)
