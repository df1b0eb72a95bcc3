"""Builds the ops of `passes.rewrites.cpu` from Paddle's faster CPU kernels."""

import paddle

from passes.ir import Type
from transpiler.bindings import pir
from transpiler.lowering.builders import builder

_ops = pir.ops


def _view(x: pir.Value, shape: list[int]) -> pir.Value:
    """A reshape without the copy.

    The executor does not know that the two share memory, and lets an elementwise op overwrite a
    value at its last use. So the view's last reader must be a matrix product, and come before
    the next reader of `x`.
    """
    return _ops.reshape_(_ops.share_data(x), shape)


def _product(x: pir.Value, y: pir.Value) -> pir.Value:
    return _ops.matmul(x, y, False, False)


@builder
def linear(result: Type, x: pir.Value, weight: pir.Value, bias: pir.Value) -> pir.Value:
    return _ops.fc(x, weight, bias, len(x.shape) - 1, "", False)


@builder
def bias_gradient(result: Type, gradient: pir.Value) -> pir.Value:
    rows = _view(gradient, [-1, *result.shape])
    ones = pir.full_like(_ops.slice(rows, [1], [0], [1], [1], [1]), 1.0)
    return _product(ones, rows)


@builder
def fast_layer_norm_grad(
    result: Type,
    x: pir.Value,
    gain: pir.Value,
    bias: pir.Value,
    mean: pir.Value,
    variance: pir.Value,
    gradient: pir.Value,
    epsilon: float,
) -> list[pir.Value]:
    """With n the normalised x and h = gradient * gain: dx = (h - mean(h) - n mean(h n)) / std."""
    width, axis = result.shape[-1], len(result.shape) - 1
    rows = _view(gradient, [-1, width])
    normalised = _ops.reshape_(_ops.layer_norm(x, None, None, epsilon, axis), [-1, width])
    both = _ops.multiply(rows, normalised)
    inverse_std = _ops.reshape_(_ops.rsqrt(_ops.scale(variance, 1.0, epsilon, True)), [-1])
    per_element = _ops.scale(inverse_std, -1 / width, 0.0, True)

    def by_rows(matrix: pir.Value, factors: pir.Value, terms: pir.Value) -> pir.Value:
        return _ops.affine_channel(_ops.reshape_(matrix, [1, -1, width]), factors, terms, "NCHW")

    shift = _ops.multiply(_product(rows, gain), per_element)
    slope = _ops.multiply(_product(both, gain), per_element)
    h = _ops.affine_channel(rows, gain, paddle.zeros([width], gain.dtype), "NHWC")
    direct = by_rows(h, inverse_std, pir.full_like(shift, 0.0))
    dx = _ops.reshape_(_ops.add(direct, by_rows(normalised, slope, shift)), paddle.shape(x))
    pir.set_shape(dx, list(result.shape))
    ones = pir.full_like(shift, 1.0)
    return [dx, _product(ones, both), _product(ones, rows)]


@builder
def fast_gain_grad(
    result: Type, x: pir.Value, gain: pir.Value, gradient: pir.Value
) -> list[pir.Value]:
    of_gain = bias_gradient(Type(result.dtype, result.shape[-1:]), _ops.multiply(gradient, x))
    return [_ops.multiply(gradient, gain), of_gain]


@builder
def fast_adam(
    result: Type,
    parameter: pir.Value,
    gradient: pir.Value,
    rate: pir.Value,
    *state: pir.Value,
    beta1: float,
    beta2: float,
    epsilon: float,
    decay: float,
) -> list[pir.Value]:
    if decay:
        _ops.sgd_(parameter, _ops.scale(rate, decay, 0.0, True), parameter, None, False)
    first, second, *powers = ([value] for value in state)
    operands = [parameter], [gradient], [rate], first, second, None, *powers, None
    _ops.merged_adam_(*operands, beta1, beta2, epsilon, False, False, False)
    return [parameter, *state]
