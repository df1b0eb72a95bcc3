"""Compares what the ranks end up with against the reference."""

from collections.abc import Mapping, Sequence

from passes.analysis.dataflow import downstream
from passes.errors import VerificationError
from passes.ir import Trait
from passes.verifier.environment import TermEnvironment
from passes.verifier.execution import Process
from passes.verifier.explain import difference
from passes.verifier.reference import Reference
from passes.verifier.terms import MICRO_BATCH, Term
from passes.verifier.updates import Ending


def check_state(
    age: str, process: Process, env: TermEnvironment, held: list[str], wanted: dict[str, Term]
) -> None:
    for name in held:
        if name in wanted and env.values[name] is not wanted[name]:
            what = f"The {age} value of `{name}` on rank {process.rank.pipeline_rank}"
            raise difference(what, env.values[name], wanted[name], process.operators)


def check_update(process: Process, held: list[str], endings: Sequence[Ending]) -> None:
    pipeline_rank = process.rank.pipeline_rank
    if len(process.exits) + 1 != len(endings):
        raise VerificationError(
            f"Rank {pipeline_rank}'s update has {len(process.exits)} gates, but the strategy "
            f"calls for {len(endings) - 1}."
        )
    for (condition, env), ending in zip(process.exits, endings):
        if ending.condition and condition is not ending.condition:
            what = f"The condition on which rank {pipeline_rank} skips its update"
            raise difference(what, condition, ending.condition, process.operators)
        check_state("skipped step's", process, env, held, ending.values)
    check_state("new", process, process.env, held, endings[-1].values)
    for name in sorted(process.repeated):
        if process.terms.rows.depends & ~endings[-1].values[name].depends & MICRO_BATCH:
            raise VerificationError(
                f"On rank {pipeline_rank}, `{name}` would change once for each micro-batch, "
                "though it does not depend on the batch. It must change once a step."
            )


def check_loss(process: Process, reference: Reference) -> None:
    loss, env = reference.graph.loss, process.env
    if loss is None or reference.loss is None:
        return
    what = f"The fetched loss on rank {process.rank.pipeline_rank}"
    names = env.program.aliases.get(loss, (loss,))
    source = next((name for name in names if name in env.values or name in env.expired), None)
    if source not in env.values:
        raise VerificationError(f"{what} would be missing, or not that of the whole batch.")
    found, wanted = env.program.types[source], reference.graph.types[loss]
    if not found.is_float or found.item_bytes < wanted.item_bytes:
        raise VerificationError(f"{what} would be rounded to {found.dtype}.")
    if env.values[source] is not reference.loss:
        raise difference(what, env.values[source], reference.loss, reference.operators)


def check_fetches(processes: Sequence[Process], reference: Reference) -> None:
    """Whatever a fetch of a forward value returns is that value. A pass may remove some."""
    fetched_as = _fetchable(reference, processes[0].env.program.aliases)
    for process in processes:
        calls = (call for section in process.rank.sections.values() for call in section.calls)
        received = {name for op, ring in calls if ring.pair for name in op.outputs}
        for alias, found in (*process.env.expired.items(), *process.env.values.items()):
            name = fetched_as.get(alias, "")
            if name and found is not reference.fetched[name] and alias not in received:
                what = f"A fetch of `{name}` on rank {process.rank.pipeline_rank}"
                raise difference(what, found, reference.fetched[name], reference.operators)


def _fetchable(reference: Reference, aliases: Mapping[str, tuple[str, ...]]) -> dict[str, str]:
    """The original value for each name that a fetch can read."""
    graph, statistics = reference.graph, reference.analysis.statistics
    # A sum under "gpu:all" has a copy on several stages, and each may speak for another batch.
    sums = [each.op for each in statistics.values() if Trait.EVERYWHERE in each.op.traits]
    unsure = {name for op in sums for name in op.outputs}
    if unsure:
        unsure.update(name for op in downstream(reference.forward, unsure) for name in op.outputs)
    names = [name for op in reference.forward for name in op.outputs if name not in unsure]
    names += graph.aliases
    plain = (name for name in names if name != graph.loss and name not in graph.state)
    return {alias: name for name in plain for alias in aliases.get(name, (name,))}
