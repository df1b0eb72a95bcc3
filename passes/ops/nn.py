"""Layers and losses."""

from dataclasses import replace
from typing import Any

from passes.ir import Op
from passes.ops.dims import Dims, Types, axes_of, labels_for, rank_of
from passes.ops.registry import dims_of, fixed, note, rule, rule_of


def _channels_last(op: Op) -> bool:
    return str(op.attrs.get("data_format", "NCHW")).endswith("C")


fixed("conv2d conv3d depthwise_conv2d conv2d_transpose conv3d_transpose", "b *, * -> b *")
fixed("depthwise_conv2d_transpose pixel_shuffle pixel_unshuffle channel_shuffle", "b * -> b *")
fixed("unfold fold", "b * -> b *")
fixed("group_norm", "b ...! -> b ..., b _, b _")
fixed("instance_norm", "b ...! -> b ...")
fixed("one_hot", "... -> ... _")
fixed("label_smooth", "... c! -> ... c")
fixed("warprnnt", "b *, b _, b, b -> b")
fixed("depthwise_conv2d_bias depthwise_conv3d_bias", "b * -> b *")
fixed("max_pool2d_with_index max_pool3d_with_index", "b c * -> b c *, b c *")
fixed("fractional_max_pool2d fractional_max_pool3d", "b c * -> b c *, b c *")
fixed("unpool unpool3d", "b c *, b c * -> b c *")
fixed("hsigmoid_loss", "b _, b * -> b _", {"path": "b _", "code": "b _"})
fixed("margin_cross_entropy", "b c!, b * -> b c, b _")
fixed("edit_distance", "b _, b _ -> *, b _", {"hypslength": "b", "refslength": "b"})
fixed("gather_tree", "t! b k!, t b k -> t b k")
fixed("fast_ln fast_rms_norm fused_rms_norm_ext", "... d! -> ... d")
fixed("fused_bias_act", "... _ -> ... _")
fixed("fused_bias_dropout_residual_layer_norm", "... d!, ... d -> ... d")
fixed("fused_feedforward", "... d! -> ... d")


@rule("rms_norm fused_rms_norm_quant fused_bias_residual_layernorm")
def _rms_norm(op: Op, types: Types) -> Dims:
    x = labels_for(rank_of(op, types))
    start = op.attrs.get("begin_norm_axis", len(x) - len(op.attrs.get("normalized_shape", ())))
    operands = [x if slot in ("x", "residual") else ("*",) for slot in op.slots[: len(op.inputs)]]
    results = [
        x if slot in ("y", "out", "residual_out") else ("*",) for slot in op.slots[len(op.inputs) :]
    ]
    return Dims(tuple(operands), tuple(results)).whole(*range(start % len(x), len(x)))


@rule("swiglu", halves=True)
def _swiglu(op: Op, types: Types) -> Dims:
    return Dims.elementwise(op, types) if len(op.inputs) == 2 else Dims.parse("... _ -> ... _")


@rule("maxout")
def _maxout(op: Op, types: Types) -> Dims:
    return Dims.reduction(op, types, axes_of(op, rank_of(op, types)))


@rule("pool2d pool3d lp_pool2d pad3d")
@rule("linear_interp bilinear_interp trilinear_interp bicubic_interp nearest_interp")
@rule("interp_antialias")
def _spatial(op: Op, types: Types) -> Dims:
    return Dims.parse("b * c -> b * c" if _channels_last(op) else "b c * -> b c *")


note(
    """pool2d pool3d lp_pool2d max_pool2d_with_index max_pool3d_with_index pad pad3d linear_interp
    bilinear_interp trilinear_interp bicubic_interp nearest_interp pixel_shuffle pixel_unshuffle
    unfold""",
    slides=True,
)


@rule("prelu")
def _prelu(op: Op, types: Types) -> Dims:
    return Dims.parse("b ...! -> b ..." if op.attrs["mode"] != "all" else "... -> ...")


@rule("batch_norm sync_batch_norm_")
def _batch_norm(op: Op, types: Types) -> Dims:
    attrs = op.attrs
    frozen = attrs["use_global_stats"] or (attrs["is_test"] and not attrs["trainable_statistics"])
    x = "... c" if _channels_last(op) or rank_of(op, types) == 1 else "b c ..."
    each = x if frozen else x.replace("...", "...!").replace("b", "b!")
    state = dict.fromkeys(("mean", "variance", "scale", "bias"), "c")
    return replace(Dims.parse(f"{each} -> {x}, c, c", **state), unchanged=frozen)


note("batch_norm", repeatable=True, normalises=True)


def needs_moments(op: Op, types: Types) -> bool:
    """Whether it is a batch norm that goes by the batch, and not by its running statistics."""
    dims = dims_of(op, types) if rule_of(op.type).normalises else None
    return bool(dims and not dims.unchanged)


def batch_sum_attrs(op: Op, types: Types) -> dict[str, Any]:
    """Those of the sums for a batch norm, or for its gradient op."""
    channels = rank_of(op, types) - 1 if _channels_last(op) else 1
    return {"channels": channels, "epsilon": op.attrs["epsilon"]}


@rule("batch_moments batch_gradient_sums")
def _batch_sums(op: Op, types: Types) -> Dims:
    x = labels_for(rank_of(op, types))
    sums = None, x[op.attrs["channels"]]
    summed = frozenset(filter(None, x)) - {sums[1]}
    return Dims((x, x, sums)[: len(op.inputs)], (sums,), summed)


fixed("softmax_statistics", "... _, ... _ -> ... _")
fixed("split_cross_entropy", "... _, ... _, ... _ -> ... _, ... _")


@rule("layer_norm")
def _layer_norm(op: Op, types: Types) -> Dims:
    x = labels_for(rank_of(op, types))
    start = op.attrs["begin_norm_axis"]
    return Dims((x,), (x, x[:start], x[:start])).whole(*range(start, len(x)))


@rule("rnn")
def _rnn(op: Op, types: Types) -> Dims:
    states = ", _ b _" * op.slots.count("pre_state")
    dims = Dims.parse(f"t! b _ -> t b _, *{states}", pre_state="_ b _", sequence_length="b")
    return replace(dims, unchanged=True)


@rule("sequence_mask")
def _sequence_mask(op: Op, types: Types) -> Dims:
    return Dims.parse("...! -> ... _" if op.attrs.get("max_len", 0) < 0 else "... -> ... _")


@rule("cross_entropy_with_softmax", vocabulary=0)
def _cross_entropy(op: Op, types: Types) -> Dims:
    x = labels_for(rank_of(op, types))
    (axis,) = axes_of(op, len(x))
    each = (*x[:axis], None, *x[axis + 1 :])
    return Dims((x, each), (x, each)).whole(axis)


@rule("sigmoid_cross_entropy_with_logits")
def _sigmoid_cross_entropy(op: Op, types: Types) -> Dims:
    return Dims.elementwise(op, types).whole(*range(rank_of(op, types) * op.attrs["normalize"]))


@rule("kldiv_loss")
def _kldiv(op: Op, types: Types) -> Dims | None:
    if (reduction := op.attrs["reduction"]) == "none":
        return Dims.elementwise(op, types)
    summed = replace(Dims.parse("...+, ... -> *"), mean=reduction == "mean")
    return summed if reduction in ("sum", "mean") else None


@rule("nll_loss")
def _nll(op: Op, types: Types) -> Dims:
    if op.attrs["reduction"] == "none":
        return Dims.parse("b _ ..., b ... -> b ...")
    ignored = {"ignore_index": op.attrs["ignore_index"]}
    counter = Op("count_labels", op.inputs[1:], attrs=ignored)
    dims = Dims.parse("b+ _ ...+, b ... -> *")
    return replace(dims, mean=True, counter=counter) if op.attrs["reduction"] == "mean" else dims


fixed("count_labels", "...+ -> *")


@rule("warpctc")
def _ctc(op: Op, types: Types) -> Dims:
    return Dims.parse("_ b _, b _, b, b -> b _")
