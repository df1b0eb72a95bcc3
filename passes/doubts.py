"""Puts into words what running ops on the whole batch means for a job."""

import math
from collections.abc import Iterator

from passes.analysis.batch_facts import INEXACT, Why
from passes.analysis.means import means_in
from passes.analysis.phases import Phases
from passes.analysis.refusals import ACCUMULATE
from passes.ir import Op

_NOT_LINEAR = "makes the loss something other than a sum or a mean over rows"
_WAYS_OUT: dict[str, str] = {
    Why.NO_RULE: "Declare its rule with passes.ops.rule",
    Why.EAGER: "Write that line so that it can be traced (`transpiler plan` gives the cause)",
    Why.OWN_BACKWARD: "Make that function treat each row by itself",
}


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
    reasons = phases.analysis.reasons
    why = next((reasons[n] for n in reasons if phases.ops[n] is cause), _NOT_LINEAR)
    way_out = _WAYS_OUT.get(why, "Keep the rows apart there")
    return (
        f"{_named(cause)} {why}. To learn what one process learns, it and the ops from there to "
        f"the loss run once a step, on all rows, with {share}% of the weights "
        "(layout().whole_batch lists them). Those ops are not pipelined, and each rank keeps "
        "the activations of all its replica's micro-batches. "
        f"{way_out}, give batch_axes if an input's rows are not on its first axis, or {ACCUMULATE}."
    )


def _cause(phases: Phases) -> Op:
    if (index := phases.first_mixing(phases.analysis)) is not None:
        return phases.ops[index]
    fact = phases.analysis.facts[phases.program.loss or ""]
    return fact.cause if fact.kind in INEXACT and fact.cause else phases.ops[min(phases.tail.moved)]


def _named(op: Op) -> str:
    return f"`{op.type}` at {op.origin}"
