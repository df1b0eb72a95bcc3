"""The two ops of an eager region: the user's Python, and Paddle's eager autodiff of it.

`eager_region` has these attributes:

- `number` tells the runtime which function to call, and `cause` why that was not traced.
- `weights` says how many of the operands, at their end, are weights.
- `ties` has, for each dim of each result, the operand and dim of the same size, if there is one.

It has a block in `Program.inner` only if there is evidence that it keeps rows apart. Its gradient
op takes the gradients of the `results`, and gives those of the `operands`, both by position.
"""

import math

from passes.ir import Op, Program
from passes.ops.dims import Dims, Types
from passes.ops.registry import Shapes, rule

REGION, REGION_GRAD = "eager_region", "eager_region_grad"
EAGER = (REGION, REGION_GRAD)
# An op in that block has this attribute if the Python reads its result. It is true if all that the
# Python has found is that something holds of every row.
BY_ROW = "read_by_row"


def regions_in(program: Program) -> list[Op]:
    return [op for op in program.ops if op.type == REGION]


def tape_elements(op: Op, shapes: Shapes) -> int:
    """What it is likely to keep for its gradient: two values for each feature that it computes."""
    places, matrices = _work(op, shapes)
    features = sum(each[0] if len(each) > 3 else each[-1] for each in matrices)
    operands = op.inputs[: len(op.inputs) - op.attrs["weights"]]
    return 2 * places * features + sum(math.prod(shapes[name]) for name in operands)


def _flops(op: Op, shapes: Shapes) -> float:
    places, matrices = _work(op, shapes)
    return 2.0 * places * sum(map(math.prod, matrices))


def _work(op: Op, shapes: Shapes) -> tuple[int, list[tuple[int, ...]]]:
    """Each matrix is taken to meet each token, or each pixel, of the largest other operand once."""
    first = len(op.inputs) - op.attrs["weights"]
    x = max((shapes[name] for name in op.inputs[:first]), key=math.prod, default=())
    matrices = [shapes[name] for name in op.inputs[first:] if len(shapes[name]) > 1]
    features = x[1 if any(len(each) > 3 for each in matrices) else -1] if len(x) > 1 else 1
    return math.prod(x) // max(features, 1), matrices


# Nothing is known of its other ops, and none of them has a faster kernel. The figures fit the
# benchmark's Llama block.
@rule(REGION, effect=True, flops=_flops, amp="never", slowness=6, gradient_slowness=6, overhead=3.2)
def _region(op: Op, types: Types) -> Dims:
    """It needs every dim whole. The labels only say which sizes are equal."""
    inputs = tuple(
        tuple(f"{position}.{dim}" for dim in range(len(types[name].shape)))
        for position, name in enumerate(op.inputs)
    )
    outputs = tuple(
        tuple("{}.{}".format(*tie) if tie else None for tie in ties) for ties in op.attrs["ties"]
    )
    return Dims(inputs, outputs, needed=frozenset(label for each in inputs for label in each))
