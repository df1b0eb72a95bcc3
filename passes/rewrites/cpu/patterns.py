"""What the speed-ups ask of an op."""

from collections.abc import Mapping

from passes.ir import Op, Type


def is_full_precision(op: Op, types: Mapping[str, Type]) -> bool:
    dtypes = {types[name].dtype for name in (*op.inputs, *op.outputs) if name}
    return dtypes in ({"float32"}, {"float64"})


def adds_bias(op: Op, types: Mapping[str, Type]) -> bool:
    """For `add` or its gradient: whether the second operand is a vector along the last axis."""
    x, bias = (types[name].shape for name in op.inputs[:2])
    along_last = len(x) > 1 and bias == x[-1:] and bias[0] > 0 and op.attrs.get("axis", -1) == -1
    return along_last and is_full_precision(op, types)
