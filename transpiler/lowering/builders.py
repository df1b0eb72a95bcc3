"""Builds, from Paddle's ops, the ops that passes insert."""

import functools
from collections.abc import Sequence

import paddle

from passes.errors import TranspileError
from passes.ir import Op, Type
from passes.ops.inserted import Implementations
from transpiler.bindings import pir
from transpiler.bindings.precision import cast, widen
from transpiler.devices import accelerator
from transpiler.devices.cuda import adds_across_types

BUILDERS = Implementations()  # each takes the first output's type as its context
builder, _ops = BUILDERS.add, pir.ops


def build(op: Op, result: Type | None, inputs: Sequence[pir.Value]) -> list[pir.Value]:
    """An op without a builder here is Paddle's, and takes its inputs and then its attributes."""
    if op.type in BUILDERS:
        built = BUILDERS.apply(op, result, inputs)
    elif hasattr(_ops, op.type):
        built = getattr(_ops, op.type)(*inputs, *op.attrs.values())
    else:
        raise TranspileError(f"A pass inserted `{op.type}`, which is not one of Paddle's ops.")
    return list(built) if isinstance(built, list | tuple) else [built]


def copy_as(x: pir.Value, dtype: str) -> pir.Value:
    y = cast(x, dtype)
    return _ops.assign(x) if y is x else y


def _scalar(x: pir.Value, dtype: str) -> pir.Value:
    return cast(_ops.reshape(x, []) if x.shape else x, dtype)


def _is_zero(x: pir.Value) -> pir.Value:
    return _ops.equal(x, paddle.full([], 0, x.dtype))


def _unless_zero(x: pir.Value, gate: pir.Value) -> pir.Value:
    """Zeros if the gate is zero. Multiplying would let NaN through."""
    return _ops.masked_fill(x, _is_zero(gate), paddle.full([], 0, x.dtype))


@builder
def fill_constant(result: Type, value: float) -> pir.Value:
    return paddle.full(list(result.shape), value, pir.data_type(result.dtype))


@builder
def fill_(result: Type, x: pir.Value, value: float) -> pir.Value:
    return _ops.fill_(x, value)


@builder
def reciprocal(result: Type, x: pir.Value) -> pir.Value:
    return _ops.reciprocal(x)


@builder
def assign(result: Type, x: pir.Value) -> pir.Value:
    return _ops.assign(x)


@builder
def overwrite(result: Type, target: pir.Value, x: pir.Value) -> pir.Value:
    return _ops.assign_out_(cast(x, result.dtype), target)


@builder
def convert(result: Type, x: pir.Value) -> pir.Value:
    if tuple(x.shape) == result.shape:
        return copy_as(x, result.dtype)
    return cast(_ops.reshape(x, list(result.shape)), result.dtype)


@builder
def scale(result: Type, x: pir.Value, scale: float, bias: float) -> pir.Value:
    # Paddle's own scale op rounds its factor to float32.
    if result.dtype == "float64" and not bias:
        return _ops.multiply(x, paddle.full([], scale, "float64"))
    return _ops.scale(x, scale, bias, True)


@builder
def weigh(result: Type, x: pir.Value, weight: pir.Value) -> pir.Value:
    weight = _scalar(weight, result.dtype)
    return _unless_zero(_ops.multiply(cast(x, result.dtype), weight), weight)


@builder
def ratio(result: Type, x: pir.Value, divisor: pir.Value) -> pir.Value:
    divisor = _scalar(divisor, result.dtype)
    return _unless_zero(_ops.divide(cast(x, result.dtype), divisor), divisor)


@builder
def accumulate(
    result: Type, total: pir.Value, x: pir.Value, gate: pir.Value | None = None
) -> pir.Value:
    if not (pir.type_of(x).is_narrow and adds_across_types(accelerator())):
        x = cast(x, result.dtype)
    x = x if gate is None else _unless_zero(x, gate)
    if pir.type_of(x).dtype == result.dtype:
        return _ops.add_(total, x)
    added = _ops.add_(total, total)  # Paddle's builder would put a cast in
    added.get_defining_op().operand(1).set_source(x)
    return added


@builder
def addend(result: Type, x: pir.Value, gate: pir.Value | None = None) -> pir.Value:
    """Paddle leaves the copy out if nothing else reads `x`."""
    return copy_as(x, result.dtype) if gate is None else _unless_zero(cast(x, result.dtype), gate)


@builder
def gated(result: Type, x: pir.Value, gate: pir.Value) -> pir.Value:
    return _unless_zero(x, gate)


@builder
def add_scalars(result: Type, *scalars: pir.Value) -> pir.Value:
    if not scalars:
        return fill_constant(result, 0.0)
    flat = [x if x.shape == [1] else _ops.reshape(x, [1]) for x in scalars]
    return paddle.concat([cast(x, result.dtype) for x in flat]).sum()


@builder
def check_finite_and_unscale(result: Type, *inputs: pir.Value) -> list[pir.Value]:
    *gradients, flag, loss_scale = inputs
    unscaled, found = _ops.check_finite_and_unscale_(gradients, loss_scale)
    return [*unscaled, _ops.reshape(cast(found, pir.type_of(flag).dtype), flag.shape)]


@builder
def update_loss_scaling(result: Type, *inputs: pir.Value, **rules: float) -> list[pir.Value]:
    *state, flag = inputs
    zeroed = [paddle.full([1], 0.0, "float32")]  # Paddle's op wants gradients to clear
    updated = _ops.update_loss_scaling_(zeroed, cast(flag, "bool"), *state, *rules.values(), False)
    return list(updated[1:])


@builder
def nonzero_or_one(result: Type, x: pir.Value) -> pir.Value:
    return _ops.add(x, cast(_is_zero(x), result.dtype))


@builder
def count_nonzero(result: Type, x: pir.Value) -> pir.Value:
    return cast(cast(x, "bool"), result.dtype).sum()


@builder
def count_elements(result: Type, x: pir.Value) -> pir.Value:
    return cast(_ops.numel(x), result.dtype)


@builder
def count_rows(result: Type, *masks: pir.Value, factors: Sequence[float]) -> pir.Value:
    counts = [count_nonzero(result, x) if x.shape else cast(x, result.dtype) for x in masks]
    return paddle.add_n([count * factor for count, factor in zip(counts, factors)])


def _powers(result: Type, rows: pir.Value, powers: Sequence[int]) -> pir.Value:
    one = paddle.full([], 1, "int64")
    each = [functools.reduce(_ops.multiply, [rows] * power, one) for power in powers]
    return _ops.reshape(paddle.stack(each), list(result.shape))


@builder
def scale_size(
    result: Type, x: pir.Value, own: pir.Value, rows: pir.Value, powers: Sequence[int]
) -> pir.Value:
    per_row = _ops.floor_divide(cast(x, "int64"), _powers(result, own, powers))
    return cast(_ops.multiply(per_row, _powers(result, rows, powers)), result.dtype)


@builder
def batch_size(
    result: Type, rows: pir.Value, factors: Sequence[int], powers: Sequence[int]
) -> pir.Value:
    each = paddle.stack([paddle.full([], factor, "int64") for factor in factors])
    sizes = _ops.multiply(_ops.reshape(each, list(result.shape)), _powers(result, rows, powers))
    return cast(sizes, result.dtype)


@builder
def count_labels(
    result: Type, labels: pir.Value, weights: pir.Value | None = None, *, ignore_index: int
) -> pir.Value:
    labels = labels.flatten()
    counted = labels != ignore_index
    each = cast(counted, result.dtype)
    if weights is not None:
        classes = labels * _ops.cast(counted, labels.dtype)
        each = each * cast(paddle.gather(weights, classes), result.dtype)
    return each.sum()


@builder
def rescale(
    result: Type, rows: pir.Value, of: pir.Value, x: pir.Value, powers: Sequence[int]
) -> pir.Value:
    if not result.is_float:
        return scale_size(result, x, of, rows, powers)
    share = _ops.divide(cast(rows, "float64"), cast(of, "float64"))
    return cast(_ops.multiply(widen(x), cast(share, pir.type_of(widen(x)).dtype)), result.dtype)


@builder
def own_share(result: Type, x: pir.Value) -> pir.Value:
    """No copy is needed, unless the executor would have to give back one of its inputs."""
    return _ops.assign(x) if x.get_defining_op().name() == "pd_op.data" else x
