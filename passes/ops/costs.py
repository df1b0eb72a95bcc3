"""What the planner knows of the work that ops do."""

import math

from passes.ir import Op
from passes.ops.registry import Shapes, note


def _product(op: Op, shapes: Shapes) -> float:
    left = shapes[op.inputs[op.type.startswith("addmm")]]
    turned = (op.attrs.get("transpose_x") or op.attrs.get("trans_x")) and len(left) > 1
    return 2.0 * math.prod(shapes[op.outputs[0]]) * (left[-2 if turned else -1] if left else 1)


def _convolution(op: Op, shapes: Shapes) -> float:
    places = op.inputs[0] if "transpose" in op.type else op.outputs[0]
    weight = op.inputs[2 if op.type == "deformable_conv" else 1]
    return 2.0 * math.prod(shapes[places]) * math.prod(shapes[weight][1:])


def _recurrent(op: Op, shapes: Shapes) -> float:
    weights = sum(math.prod(shapes[name]) for name in op.inputs if len(shapes[name]) == 2)
    return 2.0 * math.prod(shapes[op.inputs[0]][:2]) * weights


def _einsum(op: Op, shapes: Shapes) -> float:
    """Exact for a product of two matrices."""
    return 2.0 * math.sqrt(math.prod(math.prod(shapes[n]) for n in (*op.inputs[:2], op.outputs[0])))


def _all_scores(op: Op, shapes: Shapes) -> float:
    queries, keys = (shapes[name] for name in op.inputs[:2])
    return 4.0 * math.prod(queries) * keys[1] if len(keys) > 1 else 0.0


def _attention(op: Op, shapes: Shapes) -> float:
    return _all_scores(op, shapes) * (0.5 if op.attrs.get("causal") else 1.0)


note("matmul bmm linear linear_v2 fused_gemm_epilogue addmm", product=True, flops=_product)
note(
    "conv2d conv3d depthwise_conv2d depthwise_conv2d_bias depthwise_conv3d_bias deformable_conv "
    "conv2d_transpose conv3d_transpose depthwise_conv2d_transpose",
    flops=_convolution,
)
note("conv2d conv3d", unfolds=True)
note("rnn", flops=_recurrent)
note("einsum", flops=_einsum)
note(
    "attention", flops=_all_scores, slowness=5.0, gradient_slowness=4.0, device_slowness=(5.0, 4.0)
)
note(
    "flash_attn flash_attn_v3 flash_attn_unpadded flash_attn_v3_varlen flashmask_attention "
    "flashmask_attention_v2 memory_efficient_attention variable_length_memory_efficient_attention "
    "sparse_attention",
    flops=_attention,
    attention=True,
)

note("shape shape64 numel", slowness=0.0)
note("embedding gather slice index_select", picks=True)
note("softmax log_softmax tanh sigmoid silu exp", slowness=2.0)
note("gelu", slowness=2.0, gradient_slowness=2.0)
note("cross_entropy_with_softmax", slowness=3.0)
note("pool2d", slowness=5.0, gradient_slowness=5.0)
note("dropout", slowness=14.0)
note("layer_norm", gradient_slowness=14.0)

# PyTorch's kernels on an H100, from tools/data/h100.json.
note("softmax log_softmax", device_slowness=(1.4, 2.0))
note("layer_norm", device_slowness=(1.6, 2.6))
note("cross_entropy_with_softmax", device_slowness=(2.0, 1.6))
note("shape shape64 numel", device_slowness=(0.0, 0.0))
note("reshape flatten squeeze unsqueeze", view=True)

note(
    "add subtract reshape flatten squeeze unsqueeze mean sum slice strided_slice expand tile "
    "gather gather_nd index_select embedding where pad concat stack",
    gradient_needs_only_shapes=True,
)
# Not layer norm: its input gradient changes when the others are left out.
note(
    "matmul linear_v2 add conv2d conv3d depthwise_conv2d conv2d_transpose", divisible_gradient=True
)
