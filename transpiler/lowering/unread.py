"""The operands of a gradient op of which it needs only the shape. Their memory need not be kept."""

from paddle.base import core

from transpiler.bindings import pir
from transpiler.frontend.originals import Original

# Only the gradient of one factor reads the other, but the kernels want memory for both.
_PRODUCTS = ("pd_op.multiply_grad", "pd_op.matmul_grad")


def declared_unread(original: Original) -> set[int]:
    """The positions of those that Paddle knows of."""
    operands = list(original.inputs)
    for whole, positions in original.lists:
        for position in positions:
            operands[position] = whole
    return {n for n, x in enumerate(operands) if not pir.reads_data(original.op, x)}


def unread_factors(original: Original) -> set[int]:
    """The position of an activation that is multiplied by a constant or a frozen weight."""
    if original.op.name() not in _PRODUCTS:
        return set()
    factors = enumerate(zip(original.inputs, reversed(original.op.results())))
    return {n for n, (x, other) in factors if not (other.initialized() or x.persistable)}


def stand_in(x: pir.Value) -> pir.Value:
    """Memory of the same shape, which is never touched."""
    result = pir.ops.empty(pir.ops.shape64(x), x.dtype, core.Place())
    pir.set_shape(result, x.shape)
    return result
