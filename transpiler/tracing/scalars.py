"""Keeps Python's numbers as exact in a trace as they are in eager mode.

Paddle's static builders round a scalar argument to float32, and divide by multiplying.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import paddle

from transpiler.bindings import pir
from transpiler.bindings.patching import Patch, Patches, Plain
from transpiler.tracing.recording import Recording

_WIDE = ("float64", "complex128", "int32", "int64")  # these hold numbers that float32 does not
_EXACT_IN_A_DOUBLE = 2**53
# One unit in the last place changes the result of these by a whole step.
_STEPS = frozenset(
    f"pd_op.{name}"
    for name in "floor ceil round rint trunc floor_divide trunc_divide remainder sign heaviside "
    "searchsorted bincount histogram unique equal not_equal equal_all less_than less_equal "
    "greater_than greater_equal".split()
)
# After these, no value lies exactly on a step.
_BLURS = frozenset(
    f"pd_op.{name}"
    for name in "matmul linear_v2 bmm einsum conv2d conv3d softmax log_softmax layer_norm "
    "batch_norm_ tanh sigmoid gelu silu shape shape64".split()
)


def _is_rounded(number: Any, dtype: Any) -> bool:
    if not isinstance(number, int | float | np.integer | np.floating):
        return False
    with np.errstate(over="ignore"):
        return pir.dtype_name(dtype) in _WIDE and float(np.float32(number)) != float(number)


def _double(number: Any) -> pir.Value:
    return pir.ops.full([1], float(number), pir.data_type("float64"), paddle.CPUPlace())


def with_scalars(
    run: Recording, name: str, plain: Plain, x: Any, /, *args: Any, **kwargs: Any
) -> Any:
    dtype = next(filter(pir.is_data_type, args), x.dtype)
    return plain(
        x, *(_double(each) if _is_rounded(each, dtype) else each for each in args), **kwargs
    )


def scale(run: Recording, plain: Plain, x: Any, factor: Any, bias: Any, is_after: bool) -> Any:
    if _is_rounded(factor, x.dtype):
        factor = _double(factor)
    if not _is_rounded(bias, x.dtype):
        return plain(x, factor, bias, is_after)
    addend = paddle.full([], bias, x.dtype)
    if is_after:
        return pir.ops.add(plain(x, factor, 0.0, True), addend)
    return plain(pir.ops.add(x, addend), factor, 0.0, True)


def full(run: Recording, plain: Plain, shape: Any, number: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(number, int) and abs(number) > _EXACT_IN_A_DOUBLE and args[0] == paddle.int64:
        return _in_halves(lambda half: plain(shape, half, *args, **kwargs), number)
    return plain(shape, number, *args, **kwargs)


def constant(build: Callable[[Any], pir.Value], data: Any) -> pir.Value:
    """`build(data)`, for a builder that takes an array's integers for doubles."""
    is_long = isinstance(data, np.ndarray) and data.dtype == np.int64
    if is_long and (np.abs(data.astype(float)) >= _EXACT_IN_A_DOUBLE).any():
        return _in_halves(lambda half: build(np.asarray(half)), data)
    return build(data)


def _in_halves(build: Callable[[Any], pir.Value], integers: Any) -> pir.Value:
    return build(integers >> 32) * 2**32 + build(integers & (2**32 - 1))


def operate(run: Recording, name: str, plain: Plain, x: pir.Value, number: int | float) -> Any:
    """`x + number`, or another of Python's operators."""
    dtype = pir.dtype_name(x.dtype)
    if name == "__pow__" and "int" in dtype and isinstance(number, int):
        return pir.ops.pow(x, number)  # the op for two tensors computes in doubles
    if name not in ("__truediv__", "__div__") or abs(math.frexp(number)[0]) == 0.5:
        return plain(x, number)
    if dtype == "float64" or number == 0:
        x = x if pir.type_of(x).is_float else x.astype("float32")
        return pir.ops.divide(x, paddle.full([], number, x.dtype))
    quotient = plain(x, number)
    if pir.dtype_name(quotient.dtype) == "float32":
        run.quotients.append((quotient, number))
    return quotient


def divide_exactly(block: Any, divisors: Mapping[int, float]) -> None:
    """A product with the reciprocal is faster, and stays wherever its last bit cannot show.

    `divisors` has those of such products, by the identity of each.
    """
    if not divisors:
        return
    sensitive: set[int] = set()
    for op in reversed(list(pir.walk(block.ops))):
        name, results = op.name(), [pir.identity(each) for each in op.results()]
        is_step = name in _STEPS or name == "cf.yield"
        if name == "pd_op.cast":
            is_step = not pir.type_of(op.result(0)).is_float
        if is_step or (name not in _BLURS and not sensitive.isdisjoint(results)):
            sensitive.update(map(pir.identity, op.operands_source()))
            if results and results[0] in divisors:
                _divide(op, divisors[results[0]])


def _divide(product: pir.Operation, divisor: float) -> None:
    """Before: scale(x, 1 / 41)    After: scale(x / 41, 1)"""
    x = product.operand_source(0)
    with pir.inserting_before(product):
        quotient = pir.ops.divide(x, paddle.full([], divisor, x.dtype))
        quotient.stop_gradient = product.result(0).stop_gradient
        product.operand(0).set_source(quotient)
        product.operand(1).set_source(paddle.full([1], 1.0, "float32"))


_OPS, _KEEPS = "paddle._C_ops", "Does not round a number to float32."
PATCHES = (
    Patches(_OPS, "clip|full_like|pad", with_scalars, _KEEPS),
    Patch(_OPS, "scale", scale, _KEEPS),
    Patch(_OPS, "full", full, "Keeps all 64 bits of an integer."),
)
