"""Puts into words what running ops on the whole batch means for a job."""

import math
from collections.abc import Iterator

from passes.analysis.batch_facts import INEXACT
from passes.analysis.means import means_in
from passes.analysis.phases import Phases
from passes.analysis.refusals import ACCUMULATE
from passes.ir import Op


def doubts(phases: Phases) -> Iterator[str]:
    """The settings that would have given the loss another scale than one process gives it."""
    settings, loss = phases.settings, phases.program.loss
    adds_up = phases.tail.moved and settings.loss_reduction == "sum"
    if adds_up and loss and (settings.loss_weight or loss in means_in(phases)):
        yield (
            f'loss_reduction="sum" has no effect: because of {_named(_cause(phases))}, the loss is '
            f"computed once, on all rows, as in one process. Leave it out, or {ACCUMULATE}."
        )


def cost_of_whole_batch(phases: Phases) -> str | None:
    """None if every parameter is pipelined."""
    if not (names := phases.unpipelined()):
        return None
    program, cause = phases.program, _cause(phases)
    sizes = {n: program.types[n].size for n, s in program.state.items() if s.kind == "parameter"}
    share = math.ceil(100 * sum(sizes[name] for name in names) / max(sum(sizes.values()), 1))
    index = phases.first_mixing(phases.analysis)
    if index in phases.analysis.unknown:
        why, way_out = "has no rule, so it may mix rows", "Declare its rule with passes.ops.rule"
    elif index in phases.analysis.in_backward:
        why = "has a backward function that may need the whole batch's gradient"
        way_out = "Make that function treat each row by itself"
    else:
        why, way_out = "needs all rows of the batch at once", "Keep the rows apart there"
    return (
        f"{_named(cause)} {why}. To learn what one process learns, it and the ops from there to "
        f"the loss run once a step, on all rows, with {share}% of the weights "
        "(layout().whole_batch lists them). Those ops are not pipelined, every replica runs all "
        "of them, and each rank keeps the activations of every micro-batch. "
        f"{way_out}, give batch_axes if an input's rows are not on its first axis, or {ACCUMULATE}."
    )


def _cause(phases: Phases) -> Op:
    if (index := phases.first_mixing(phases.analysis)) is not None:
        return phases.ops[index]
    fact = phases.analysis.facts[phases.program.loss or ""]
    return fact.cause if fact.kind in INEXACT and fact.cause else phases.ops[min(phases.tail.moved)]


def _named(op: Op) -> str:
    return f"`{op.type}` at {op.origin}"
