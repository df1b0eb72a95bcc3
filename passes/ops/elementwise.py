"""Ops whose every element depends only on the elements in the same place."""

from dataclasses import replace

from passes.ir import Op
from passes.ops.dims import Dims, Types
from passes.ops.registry import ALL, fixed, note, rule

rule(
    """abs acos acosh angle asin asinh atan atanh ceil celu clip conj cos cosh digamma elu erf
    exp expm1 floor gelu hardshrink hardsigmoid hardswish hardtanh i0 i0e i1 i1e imag isfinite isinf
    isnan leaky_relu lgamma log log10 log1p log2 logit logsigmoid mish polygamma pow real reciprocal
    relu relu6 rint round rsqrt selu sigmoid sign silu sin sinh softplus softshrink softsign sqrt
    square stanh swish tan tanh tanh_shrink thresholded_relu trunc gammaln atan2 complex copysign
    elementwise_pow fmax fmin heaviside lerp maximum minimum nextafter equal not_equal
    less_than less_equal greater_than greater_equal isclose logical_and logical_or logical_xor
    logical_not bitwise_and bitwise_or bitwise_xor bitwise_not bitwise_left_shift
    bitwise_right_shift bce_loss huber_loss nonzero_or_one dropout erfinv
    gammaincc trunc_divide fused_dropout_add"""
)(Dims.elementwise)
rule("add", linear=ALL, arithmetic="+")(Dims.elementwise)
rule("subtract", linear=ALL, arithmetic="-")(Dims.elementwise)
rule("add_n", linear=ALL)(Dims.elementwise)
rule("multiply", linear=({0}, {1}), arithmetic="*")(Dims.elementwise)
rule("divide", linear=({0},))(Dims.elementwise)
rule("floor_divide", arithmetic="//")(Dims.elementwise)
rule("remainder", arithmetic="%")(Dims.elementwise)
rule("scale", linear=({0},), arithmetic="scale")(Dims.elementwise)
rule("where", linear=({1, 2},))(Dims.elementwise)
rule("masked_fill", linear=({0, 2},))(Dims.elementwise)
rule("assign cast share_data memcpy npu_identity", linear=ALL, moves=True)(Dims.elementwise)
rule("print", linear=ALL, moves=True, effect=True)(Dims.elementwise)
rule("assert", effect=True)(Dims.elementwise)


note("relu relu6 leaky_relu elu gelu silu swish mish tanh square dropout swiglu", keeps_zeros=True)

fixed("log_loss", "... _, ... _ -> ... _")
fixed("shard_index", "... _ -> ... _")
fixed("increment", "...! -> ...")
fixed("as_complex", "... _ -> ...", linear=ALL)
fixed("as_real", "... -> ... _", linear=ALL)


rule("broadcast_tensors", linear=ALL, moves=True)(Dims.elementwise)


@rule("quantize_linear dequantize_linear")
def _quantize(op: Op, types: Types) -> Dims:
    """While it trains, it takes its scale from the data."""
    if op.type == "quantize_linear" and not op.attrs["is_test"]:
        return Dims.parse("...! -> ...")
    dims, axis = Dims.parse("... -> ...").bind(op, types), op.attrs["quant_axis"]
    return dims.whole(axis) if axis >= 0 else dims


fixed(
    "fake_quantize_dequantize_abs_max fake_channel_wise_quantize_dequantize_abs_max", "...! -> ..."
)


@rule("fake_quantize_dequantize_moving_average_abs_max")
def _fake_quantize(op: Op, types: Types) -> Dims:
    frozen = op.attrs["is_test"]
    return replace(Dims.parse("... -> ..." if frozen else "...! -> ..."), unchanged=frozen)


@rule("full_like empty_like fill")
def _like(op: Op, types: Types) -> Dims:
    return replace(Dims.elementwise(op, types), unread=(0,))


# Of the ops that passes insert, those that meet a tensor rank's parts.
fixed("accumulate", "..., ... -> ...")
fixed("addend gated", "... -> ...")
fixed("softmax_statistics", "... c!, ... _ -> ... _")
fixed("split_cross_entropy", "... c!, ... _, ... _ -> ... c, ... _")
fixed("weigh ratio", "... -> ...")
fixed("bias_gradient", "...+ n -> n")


@rule("assign_out_", linear=ALL)
def _assign_out(op: Op, types: Types) -> Dims:
    return replace(Dims.parse(f"..., {_target(op, types)} -> ..."), unread=(1,))


@rule("overwrite", linear=ALL)
def _overwrite(op: Op, types: Types) -> Dims:
    return replace(Dims.parse(f"{_target(op, types)}, ... -> ..."), unread=(0,))


def _target(op: Op, types: Types) -> str:
    """The labels of what is overwritten. They are the new value's if the shape stays."""
    first, second = (types[name] for name in op.inputs)
    return "..." if first.is_static and first.shape == second.shape else "*"
