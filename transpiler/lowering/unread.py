"""The operands of a gradient op of which it needs only the shape. Their memory need not be kept."""

from paddle.base import core

from passes.analysis.dataflow import PRODUCT_GRADIENTS
from transpiler.bindings import pir
from transpiler.frontend.originals import Original


def declared_unread(original: Original) -> set[int]:
    """The positions of those that Paddle knows of."""
    operands = list(original.inputs)
    for whole, positions in original.lists:
        for position in positions:
            operands[position] = whole
    return {n for n, x in enumerate(operands) if not pir.reads_data(original.op, x)}


def unread_factors(original: Original) -> set[int]:
    """The position of an activation that is multiplied by a constant or a frozen weight."""
    if original.op.name().removeprefix("pd_op.") not in PRODUCT_GRADIENTS:
        return set()
    factors = enumerate(zip(original.inputs, reversed(original.op.results())))
    return {n for n, (x, other) in factors if not (other.initialized() or x.persistable)}


def stand_in(x: pir.Value) -> pir.Value:
    """The kernels want memory of the same shape, but never touch it."""
    result = pir.ops.empty(pir.ops.shape64(x), x.dtype, core.Place())
    pir.set_shape(result, x.shape)
    return result
