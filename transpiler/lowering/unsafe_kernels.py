"""Stands in for the kernels that write outside their results."""

from passes.ir import Op, Type
from transpiler.bindings import pir
from transpiler.frontend.originals import Clone
from transpiler.lowering import builders


def lower(op: Op, clone: Clone, operands: list[pir.Value]) -> list[pir.Value]:
    if op.type != "nll_loss" or op.attrs["reduction"] == "none":
        return clone(operands)
    # For an ignored label, the CPU's kernel clears that row of its result, even if that is a sum.
    x, labels, weights = (*operands, None)[:3]
    ignored, scalar = op.attrs["ignore_index"], Type(pir.type_of(x).dtype)
    total = pir.ops.nll_loss(x, labels, weights, ignored, "none")[0].sum()
    count = builders.count_labels(scalar, labels, weights, ignore_index=ignored)
    return [
        builders.ratio(scalar, total, count) if op.attrs["reduction"] == "mean" else total,
        count,
    ]
