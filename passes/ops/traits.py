"""Traits that ops with different rules share."""

from passes.ops.registry import note

note("reshape flatten squeeze unsqueeze expand expand_as cast", keeps_order=True)
note("transpose", permutes=True)
note("stack concat", joins=True)
note("divide", divides=True)
note("add_n", sums_operands=True)
note("sum", sums_elements=True)
note("full full_like full_with_tensor", fills=True)
note("shape shape64 numel", reads_sizes=True)
note("conv2d_transpose conv3d_transpose depthwise_conv2d_transpose", enlarges=True)
