"""What the speed-ups ask of an op."""

from collections.abc import Mapping

from passes.ir import Op, Type
from passes.ops.fast_forms import is_full_precision


def second_is_vector(op: Op, types: Mapping[str, Type]) -> bool:
    """For a binary op or its gradient: whether its second operand lies along the last axis."""
    x, bias = (types[name].shape for name in op.inputs[:2])
    along_last = len(x) > 1 and bias == x[-1:] and bias[0] > 0 and op.attrs.get("axis", -1) == -1
    return along_last and is_full_precision(op, types)
