"""Puts into words where a job may differ from one process."""

from collections.abc import Iterable, Iterator

from passes.analysis.batch_facts import Kind
from passes.analysis.phases import Phases
from passes.ir import Op

_MOST_LISTED = 3
_WAY_OUT = "Pass whole_batch=True to run them once, on all rows."


def doubts(phases: Phases) -> Iterator[str]:
    """An op that only sums up the batch for the loss is refused, or the user has said how to."""
    analysis, ops = phases.analysis, phases.ops
    unknown = [ops[n] for n in phases.approximated if n in analysis.unknown]
    mixing = [
        ops[n]
        for n in phases.approximated
        if n not in analysis.unknown
        and (ops[n].overwrites or any(analysis.facts[x].kind is Kind.ROWS for x in ops[n].outputs))
    ]
    if mixing:
        yield (
            f"Some ops mix the rows of a batch: {_listed(mixing)}. They will see one micro-batch "
            f"at a time, as under gradient accumulation, unlike in one process. {_WAY_OUT} If an "
            "input's rows are not on its first axis, give batch_axes."
        )
    if unknown:
        yield (
            f"Some ops have no rule, and may mix the rows of a batch: {_listed(unknown)}. They "
            f"will see one micro-batch at a time. {_WAY_OUT} "
            "Or declare theirs with passes.ops.rule."
        )
    if baked := _listed(_dividing_by_declared_rows(phases)):
        yield (
            f"A sum over rows is divided by the declared number of rows: {baked}. It stays a sum "
            "over all micro-batches, divided by that constant. For a mean, take the mean, or "
            "divide by paddle.shape(x)[0]."
        )
    for name, op in phases.inexact_fetches.items():
        yield (
            f"A fetch of `{name}` will not be the whole batch's, since {_listed([op])} has the "
            "declared number of rows built in. Declare the inputs' rows as -1."
        )


def _dividing_by_declared_rows(phases: Phases) -> Iterator[Op]:
    rows, statistics = phases.analysis.shapes.symbols.batch.declared, phases.analysis.statistics
    if not rows or rows == 1 or phases.is_given or not phases.is_split:
        return
    for op in (phases.ops[index] for index in sorted(phases.objective)):
        total = statistics.get(op.inputs[0]) if op.type == "scale" else None
        if total and not total.mean and abs(op.attrs.get("scale", 0) * rows - 1) < 1e-6:
            yield op


def _listed(ops: Iterable[Op]) -> str:
    places = list(dict.fromkeys(f"`{op.type}` at {op.origin}" for op in ops))
    more = len(places) - _MOST_LISTED
    return ", ".join(places[:_MOST_LISTED]) + f" and {more} more" * (more > 0)
