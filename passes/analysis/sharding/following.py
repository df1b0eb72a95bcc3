"""What holds of the ops that follow their operands: the optimizer's, the passes' and metrics."""

from collections.abc import Sequence

from passes.ir import Op, Program
from passes.ops.inserted import SYNCS, TRANSFERS
from passes.ops.registry import rule_of
from passes.sharding import Placement, Shard

# They treat each of their tensors by itself, element by element, or touch none.
ANY_PLACEMENT = frozenset(
    (
        *TRANSFERS,
        *SYNCS,
        "all_reduce",
        "broadcast",
        "check_finite_and_unscale",
        "fill_constant",
        "zero_bucket",
    )
)
_LINEAR = ("add_scalars", "convert", "bias_gradient", "reshard")  # of the passes' own ops


def passes_partial_sums(op: Op, program: Program) -> bool:
    """Whether ranks can run it on their addends, and add up its results instead."""
    names = filter(None, (*op.inputs[:2], *op.outputs))  # further addends are of the same kind
    is_linear = op.type in _LINEAR or rule_of(op.type).sums_operands
    return is_linear and all(program.types[name].is_float for name in names)


def shards_among(placements: Sequence[Placement]) -> list[tuple[int, Shard]]:
    return [(position, each) for position, each in enumerate(placements) if isinstance(each, Shard)]
