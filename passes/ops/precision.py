"""How ops take part in mixed precision."""

from passes.ops.registry import note

note(
    "matmul bmm addmm linear_v2 fused_gemm_epilogue conv2d conv3d depthwise_conv2d "
    "conv2d_transpose conv3d_transpose depthwise_conv2d_transpose flash_attn",
    amp="all",
)
# Their 16-bit kernels take the scale, bias and statistics in float32.
note("layer_norm instance_norm", amp="first")
# Their results' type is an attribute, or they are more than a function of their operands.
note("cast data full full_like assign_value share_data", amp="never")
