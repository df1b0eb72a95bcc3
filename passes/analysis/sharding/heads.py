"""The placements with which the ops of a chunked head can run."""

from collections.abc import Mapping

from passes.ir import Op, Type
from passes.sharding import PARTIAL, REPLICATED, Placement, Shard

Placements = tuple[Placement, ...]


def head_placements(
    op: Op, position: int, shard: Shard, types: Mapping[str, Type]
) -> tuple[Placements, Placements] | None:
    """Those of the operands and the results: by the words of the weight, or else by tokens."""
    if op.type == "head_loss":
        return ((shard, shard), (shard,)) if shard.length else None
    weight, x, labels = (types[name].shape for name in op.inputs[:3])
    has_bias = len(op.inputs) in (4, 6)
    of_x: Placement
    of_labels: Placement
    statistics: Placement
    gradients: Placements
    weights: list[Placement]
    words = int(not op.attrs["transposed"])
    if not position and shard.dim == words and shard.segments == (weight[words],):
        of_x = of_labels = REPLICATED
        weights = [shard, shard.on_dim(0)] if has_bias else [shard]
        statistics, gradients = PARTIAL, (shard, PARTIAL, *weights[1:])
    elif position == 1 and shard.length and (len(labels) == len(x) or shard.dim == len(x) - 2):
        of_x, of_labels = shard, shard if len(labels) == len(x) else shard.on_dim(0)
        weights = [REPLICATED] * (1 + has_bias)
        statistics, gradients = of_labels, (PARTIAL, shard, PARTIAL)[: 2 + has_bias]
    else:
        return None
    if op.type == "head_statistics":
        return (weights[0], of_x, of_labels, *weights[1:]), (statistics,)
    return (weights[0], of_x, *[of_labels] * 3, *weights[1:]), gradients
