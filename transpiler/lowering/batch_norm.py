"""A batch norm of which each replica has only its own rows.

Paddle's kernels do all the passes over the rows. What lies between them is on one number for
each channel, in float64.
"""

from collections.abc import Sequence
from typing import NamedTuple

import paddle

from passes.ir import FORWARD, Op, Type
from transpiler.bindings import pir
from transpiler.bindings.precision import cast, widen
from transpiler.frontend.amp import lacks_kernel
from transpiler.frontend.originals import Original
from transpiler.lowering.builders import builder
from transpiler.lowering.resharding import as_first_addend

_ops = pir.ops


def _layout(channels: int) -> str:
    return "NCHW" if channels == 1 else "NHWC"


def _vector_dtype(x: pir.Value) -> str:
    """A 16-bit kernel takes its vectors in float32."""
    return "float64" if pir.type_of(x).dtype == "float64" else "float32"


def _for_kernel(x: pir.Value) -> pir.Value:
    return widen(x) if lacks_kernel("batch_norm", pir.type_of(x).dtype) else x


def _filled(like: pir.Value, value: float, dtype: str = "float64") -> pir.Value:
    return _ops.full([like.shape[-1]], value, pir.data_type(dtype), paddle.base.core.Place())


def _normalised(x: pir.Value, vectors: Sequence[pir.Value], channels: int) -> pir.Value:
    """(x - mean) * factor + bias, in one pass."""
    epsilon, dtype = 2.0**-10, _vector_dtype(x)  # cuDNN accepts it, and float32 adds it exactly
    mean, factor, bias = (cast(each, dtype) for each in vectors)
    operands = x, mean, _filled(mean, 1 - epsilon, dtype), factor, bias
    return _ops.batch_norm(*operands, True, 0.0, epsilon, _layout(channels), True, False)[0]


class _Statistics(NamedTuple):
    rows: pir.Value  # the elements of each channel
    mean: pir.Value
    variance: pir.Value


def _statistics(moments: pir.Value) -> _Statistics:
    count, total, squares = paddle.unbind(moments)
    mean = total / count
    return _Statistics(count, mean, _ops.relu(squares / count - mean * mean))


def _inverse_deviation(variance: pir.Value, epsilon: float) -> pir.Value:
    return _ops.rsqrt(variance + _filled(variance, epsilon))


@builder
def batch_moments(result: Type, x: pir.Value, channels: int, epsilon: float) -> pir.Value:
    x, width = _for_kernel(x), result.shape[1]
    ones = paddle.ones([width], _vector_dtype(x))
    running = [_filled(ones, each, _vector_dtype(x)) for each in (0.0, 1.0)]  # it overwrites them
    settings = False, 0.0, epsilon, _layout(channels), False, False
    saved = _ops.batch_norm(x, *running, ones, ones, *settings)[3:5]
    mean, inverse = (cast(each, "float64") for each in saved)
    variance = _ops.pow(inverse, -2.0) - _filled(mean, epsilon)
    count = cast(_ops.numel(x), "float64") / _filled(mean, width)
    if all(size in (1, -1) for dim, size in enumerate(x.shape) if dim not in (0, channels)):
        # For a single element in each channel, the kernel computes nothing.
        only = cast(_ops.reshape(x, [-1, width])[0], "float64")
        mean = _ops.where(count == 1, only, mean)
        variance = _ops.where(count == 1, _filled(mean, 0.0), variance)
    total = count * mean
    return paddle.stack([count, total, count * variance + total * mean])


@builder
def batch_gradient_sums(
    result: Type,
    x: pir.Value,
    gradient: pir.Value,
    moments: pir.Value,
    channels: int,
    epsilon: float,
) -> pir.Value:
    x, gradient, dtype = _for_kernel(x), _for_kernel(gradient), _vector_dtype(x)
    mean, variance = (cast(each, dtype) for each in _statistics(moments)[1:])
    ones = _filled(mean, 1.0, dtype)
    # With global statistics, the kernel reads the running ones and not the saved.
    settings = 0.0, epsilon, _layout(channels), False, True, False
    unused, products, total = _ops.batch_norm_grad(
        x, ones, ones, mean, variance, mean, variance, None, gradient, *settings
    )
    pir.drop_result(unused)
    return cast(paddle.stack([total, products]), "float64")


def synchronised(
    op: Op, original: Original, channels: int, replica: int, operands: list[pir.Value]
) -> list[pir.Value]:
    """The op's results. Its last operands are all replicas' sums."""
    named = dict(
        zip(_present(original.op.get_input_names(), original.op.operands_source()), operands)
    )
    x, moments = named["x"], operands[len(original.inputs)]
    count, mean, variance = _statistics(moments)
    inverse = _inverse_deviation(variance, op.attrs["epsilon"])
    factor = inverse * cast(named["scale"], "float64") if "scale" in named else inverse
    zeros = _filled(mean, 0.0, _vector_dtype(x))
    if op.role == FORWARD:
        found = {
            "out": _normalised(x, [mean, factor, named.get("bias", zeros)], channels),
            "mean_out": _moved(named["mean"], mean, op.attrs["momentum"]),
            "variance_out": _moved(named["variance"], variance, op.attrs["momentum"]),
            "saved_mean": mean,
            "saved_variance": inverse,
            "reserve_space": paddle.zeros([1], "uint8"),
        }
    else:
        total, products = paddle.unbind(operands[-1])
        direct = _normalised(named["out_grad"], [total / count, factor, zeros], channels)
        slope = factor * inverse * products / count
        found = {
            "x_grad": _ops.subtract(direct, _normalised(x, [mean, slope, zeros], channels)),
            "scale_grad": as_first_addend(products, replica),
            "bias_grad": as_first_addend(total, replica),
        }
    slots = _present(original.op.get_output_names(), original.op.results())
    wide = ("out", "x_grad", "reserve_space")  # which have their types already
    dtype = _vector_dtype(x)
    return [found[slot] if slot in wide else cast(found[slot], dtype) for slot in slots]


def _moved(running: pir.Value, batch: pir.Value, momentum: float) -> pir.Value:
    dtype = pir.type_of(running).dtype
    return _ops.lerp_(running, cast(batch, dtype), _filled(batch, 1 - momentum, dtype))


def _present(slots: Sequence[str], values: Sequence[pir.Value]) -> list[str]:
    return [slot for slot, value in zip(slots, values) if value.initialized()]
