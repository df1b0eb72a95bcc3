"""Fused attention. Paddle has kernels for its own ops only on accelerators."""

from passes.ir import Op
from passes.ops.dims import Dims, Types
from passes.ops.registry import fixed, rule

_MASKS = dict.fromkeys(
    ("attn_mask", "bias", "mask", "startend_row_indices", "block_mask"), "~ b h _ _"
)
_BY_HEADS = "b _ h _, b _ h _, b _ h _ -> b _ h _"
_SCALES = dict.fromkeys(("q_descale_", "k_descale_", "v_descale_"), "b h") | {"q_v_": "b _ h _"}

fixed(
    "flash_attn flash_attn_v3 flashmask_attention flashmask_attention_v2",
    _BY_HEADS,
    _MASKS | _SCALES,
    grouped=True,
)
fixed("flash_attn_qkvpacked", "b * -> b *", _MASKS)
fixed("calc_reduced_attn_scores", "b *, b *, b * -> b *")
fixed("variable_length_memory_efficient_attention", "b *, b *, b *, b *, b * -> b *", _MASKS)
fixed("sparse_attention", "b *, b *, b *, b *, b * -> b *", {"key_padding_mask": "b _"})
fixed("fused_softmax_mask", "b h q k!, b _ q k -> b h q k")
fixed("fused_softmax_mask_upper_triangle", "b h q! k! -> b h q k")
# All sequences lie along one axis, and other operands say where each starts.
fixed("flash_attn_unpadded flash_attn_v3_varlen flash_attn_varlen_qkvpacked", "* -> *")


@rule("attention", grouped=True)
def _attention(op: Op, types: Types) -> Dims:
    """The op of `fuse-attention`. A causal query must know its place."""
    is_flash = "flash" in op.attrs
    queries = "q!" if op.attrs["causal"] or is_flash else "q"
    saved = "b h q, _" if is_flash else "b h q k, b h q k"
    operands = f"b {queries} h _, b k! h _, b k h d!"
    return Dims.parse(f"{operands} -> b q h d, {saved}", mask="~ b h q k", bounds="b h k _")


@rule("memory_efficient_attention")
def _memory_efficient(op: Op, types: Types) -> Dims:
    is_packed = "cu_seqlens_q" in op.slots
    return Dims.parse("* -> *") if is_packed else Dims.parse(_BY_HEADS, **_MASKS)


@rule("fused_rotary_position_embedding", grouped=True)
def _rotary(op: Op, types: Types) -> Dims:
    each = "s! b h d!" if op.attrs["time_major"] else "b s! h d!"
    operands = dict.fromkeys("qkv", each) | {"position_ids": "b _"}
    return Dims.parse(f"-> {', '.join([each] * len(op.outputs))}", **operands)
