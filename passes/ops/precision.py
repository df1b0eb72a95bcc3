"""How ops take part in mixed precision."""

from passes.ops.registry import note

note(
    "matmul bmm addmm linear_v2 fused_gemm_epilogue conv2d conv3d depthwise_conv2d "
    "conv2d_transpose conv3d_transpose depthwise_conv2d_transpose attention",
    amp="all",
)
# Their 16-bit kernels take the scale, bias and statistics in float32.
note("layer_norm instance_norm batch_norm", amp="first")
# Their results' type is an attribute, or they are more than a function of their operands.
note("cast data full full_like assign_value share_data", amp="never")
note("data full full_like assign_value share_data", unweighted=True)

note(
    """add add_n subtract multiply divide maximum minimum scale where assign dropout
    fused_dropout_add relu relu6 leaky_relu elu gelu silu swish swiglu mish sigmoid tanh hardswish
    hardsigmoid pool2d pool3d layer_norm instance_norm batch_norm reshape flatten squeeze unsqueeze
    transpose concat stack split split_with_num unbind slice strided_slice tile expand roll flip pad
    shape shape64 numel""",
    level_2="follows",
)
# Their kernels, or those of their gradients, add up many numbers in the operands' type.
note("softmax embedding group_norm", level_2="stores")
note(
    "rms_norm fused_rms_norm_ext fast_rms_norm fused_rotary_position_embedding",
    level_2="follows",
    uniform=True,
)
