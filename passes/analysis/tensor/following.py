"""The strategies of ops that follow their operands: the optimizer's, the passes' and metrics."""

from collections.abc import Sequence

from passes.analysis.tensor.propagation import Propagation, Strategy
from passes.ir import Op, Program
from passes.ops.inserted import COMMUNICATION, SYNCS
from passes.splits import Split, Spread

# They treat each of their tensors by itself, element by element, or touch none.
ANY_SPREAD = frozenset(
    (*COMMUNICATION, *SYNCS, "check_finite_and_unscale", "fill_constant", "zero_bucket")
) - {"all_gather_rows"}


def following(op: Op, position: int, split: Split, rules: Propagation) -> Strategy | None:
    """As `Propagation.around`, and for the rows that sharding takes and joins too."""
    if op.key is not None or op.type not in ("take_rows", "join_rows"):
        return rules.around(op, position, split)
    counts = [rules.types[name].shape[0] for name in op.inputs[1:] or op.outputs]
    starts = [op.attrs["start"]] if op.type == "take_rows" else counts[:-1]
    if position or (not split.axis and any(start % split.parts for start in starts)):
        return None
    rows = tuple(map(split.of_rows, counts))
    return (
        Strategy((split,), rows) if op.type == "take_rows" else Strategy((split, *rows), (split,))
    )


def passes_partial_sums(op: Op, program: Program) -> bool:
    """Whether ranks can run it on their addends, and add up its results instead."""
    floats = all(program.types[name].is_float for name in (*op.inputs, *op.outputs) if name)
    return op.type in ("add_n", "add_scalars", "cast", "bias_gradient") and floats


def splits_among(spreads: Sequence[Spread]) -> list[tuple[int, Split]]:
    return [(position, each) for position, each in enumerate(spreads) if isinstance(each, Split)]
