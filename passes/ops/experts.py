"""The ops that do the work of all experts of a mixture at once.

Each has a vector `experts` among its operands, with the number of each row's expert, in ascending
order. The weights come last: one for each expert, or with the attribute `stacked` one for all.

- `expert_matmul(x, experts, *weights)` multiplies each row by its expert's matrix, which may be
  `transposed`.
- `expert_vectors(experts, *weights)` has each row's expert's vector, such as its bias.

A gradient op takes the same operands and then the result's gradient. It gives the gradients of the
`operands`, by position.
"""

import math

from passes.ir import Op
from passes.ops.dims import Dims, Labels, Types
from passes.ops.registry import Shapes, rule

MATMUL, VECTORS = "expert_matmul", "expert_vectors"
BY_EXPERT = frozenset(name + end for name in (MATMUL, VECTORS) for end in ("", "_grad"))
ONE_IN = "one_in"  # an attribute of the op that selects tokens: so many elements for each it takes


def experts_of(op: Op) -> str:
    return op.inputs[_first_weight(op) - 1]


def weights_of(op: Op) -> tuple[str, ...]:
    return op.inputs[_first_weight(op) : len(op.inputs) - op.type.endswith("_grad")]


def _first_weight(op: Op) -> int:
    return 1 + op.type.startswith(MATMUL)


def _weights(op: Op, *labels: str) -> tuple[Labels, ...]:
    return ((None, *labels),) if op.attrs["stacked"] else (labels,) * len(weights_of(op))


def _flops(op: Op, shapes: Shapes) -> float:
    return 2.0 * math.prod(shapes[op.inputs[0]]) * shapes[op.outputs[0]][-1]


@rule(MATMUL, product=True, flops=_flops, amp="all", divisible_gradient=True)
def _expert_matmul(op: Op, types: Types) -> Dims:
    weights = _weights(op, *("nk" if op.attrs["transposed"] else "kn"))
    return Dims((("m", "k"), ("m",), *weights), (("m", "n"),), frozenset("k"))


@rule(VECTORS, picks=True, level_2="follows")
def _expert_vectors(op: Op, types: Types) -> Dims:
    return Dims((("m",), *_weights(op, "n")), (("m", "n"),))
