"""Why a step cannot be what one process would make of the whole batch."""

from passes.errors import TranspileError
from passes.ir import Op, Program

ACCUMULATE = "pass whole_batch=False for the result of gradient accumulation"


def rows_built_in(op: Op, program: Program, what: str = "The step") -> TranspileError:
    return TranspileError(
        f"{what} needs `{op.type}` to run on all rows at once, but that op has the inputs' "
        "declared number of rows built in. Declare their rows as -1, and take sizes from "
        f"paddle.shape. Or {ACCUMULATE}.{_missing_axis(program)}",
        op.source,
    )


def divided_by_rows(op: Op, rows: int) -> TranspileError:
    return TranspileError(
        f"A sum over rows is divided by {rows}, which is the declared number of rows, but the "
        "whole batch has more. For a mean, take the mean, divide by paddle.shape(x)[0], or pass "
        f'loss_reduction="mean". If {rows} is just a number, declare the rows as -1, or pass '
        'loss_reduction="sum" for a loss that is a sum.',
        op.source,
    )


def own_on_each_replica(parameter: str, cause: Op) -> TranspileError:
    return TranspileError(
        f"From `{cause.type}` on, the ops run on all replicas' rows, but each replica has its own "
        f"`{parameter}`. Clear its is_distributed, use it before rows mix, or {ACCUMULATE}.",
        cause.source,
    )


def gradient_not_known(backward: Op) -> TranspileError:
    return TranspileError(
        "This backward function may not be linear in its gradients, so it needs the true ones. "
        "But the loss is divided by a total that is known only after the last micro-batch. "
        "Leave out loss_weight and whole_batch=False.",
        backward.source,
    )


def _missing_axis(program: Program) -> str:
    """Old scripts declare an input without its batch axis."""
    shapes = {name: program.types[name].shape for name in program.feeds}
    if not shapes or any(len(shape) > 1 or -1 in shape for shape in shapes.values()):
        return ""
    name = max(shapes, key=shapes.__getitem__)
    return (
        f"\nThe input `{name}` is declared as {list(shapes[name])}, and that axis is taken for its "
        f"rows. If it is one row, declare it as {[-1, *shapes[name]]}."
    )
