"""What holds of the ops that follow their operands: the optimizer's, the passes' and metrics."""

from collections.abc import Sequence

from passes.ir import Op, Program
from passes.ops.inserted import SYNCS, TRANSFERS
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
_LINEAR = ("add_n", "add_scalars", "cast", "bias_gradient", "reshard")


def passes_partial_sums(op: Op, program: Program) -> bool:
    """Whether ranks can run it on their addends, and add up its results instead."""
    names = (name for name in (*op.inputs, *op.outputs) if name)
    return op.type in _LINEAR and all(program.types[name].is_float for name in names)


def shards_among(placements: Sequence[Placement]) -> list[tuple[int, Shard]]:
    return [(position, each) for position, each in enumerate(placements) if isinstance(each, Shard)]
