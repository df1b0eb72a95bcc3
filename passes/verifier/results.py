"""Compares what the ranks end up with against the reference."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from passes.errors import VerificationError
from passes.verifier.environment import Memory
from passes.verifier.execution import Process
from passes.verifier.explain import difference
from passes.verifier.reference import Reference
from passes.verifier.shards import Holding
from passes.verifier.terms import MICRO_BATCH, Term
from passes.verifier.updates import Ending


def check_state(
    age: str, process: Process, memory: Memory, held: Sequence[Holding], wanted: Mapping[str, Term]
) -> None:
    for holding in held:
        if holding.whole not in wanted:
            continue
        found = memory.get(holding.name, holding.replica)
        part = holding.part_of(wanted[holding.whole], process.terms)
        if found is not part:
            what = f"The {age} value of `{holding.name}` on rank {process.rank.position}"
            if found is None:
                raise VerificationError(f"{what} would reach only some replicas.")
            raise difference(what, found, part, process.operators)


def check_update(process: Process, held: Sequence[Holding], endings: Sequence[Ending]) -> None:
    position = process.rank.position
    if len(process.exits) + 1 != len(endings):
        raise VerificationError(
            f"Rank {position}'s update has {len(process.exits)} gates, but the strategy calls for "
            f"{len(endings) - 1}."
        )
    for (condition, memory), ending in zip(process.exits, endings):
        if ending.condition and condition is not ending.condition:
            what = f"The condition on which rank {position} skips its update"
            raise difference(what, condition, ending.condition, process.operators)
        check_state("skipped step's", process, memory, held, ending.values)
    check_state("new", process, process.memory, held, endings[-1].values)
    for name in sorted(process.repeated):
        if process.terms.rows.depends & ~endings[-1].values[name].depends & MICRO_BATCH:
            raise VerificationError(
                f"On rank {position}, `{name}` would change once for each micro-batch, though it "
                "does not depend on the batch. It must change once a step."
            )


def check_loss(process: Process, reference: Reference) -> None:
    loss, memory = reference.graph.loss, process.memory
    if loss is None or reference.loss is None:
        return
    what = f"The fetched loss on rank {process.rank.position}"
    names = memory.program.aliases.get(loss, (loss,))
    source = next((name for name in names if name in memory.values or name in memory.expired), None)
    if source not in memory.values:
        raise VerificationError(f"{what} would be missing, or not that of the whole batch.")
    if memory.values[source] is not reference.loss:
        raise difference(what, memory.values[source], reference.loss, reference.operators)


def check_fetches(processes: Sequence[Process], reference: Reference) -> None:
    """Whatever a fetch of a forward value returns is that value. A pass may remove some."""
    fetched_as = _fetchable(reference, processes[0].memory.program.aliases)
    for process in processes:
        calls = (call for section in process.rank.sections.values() for call in section.calls)
        received = {name for op, ring in calls if ring.pair for name in op.outputs}
        for alias, found in (*process.memory.expired.items(), *process.memory.values.items()):
            name = fetched_as.get(alias, "")
            if name and found is not reference.fetched[name] and alias not in received:
                what = f"A fetch of `{name}` on rank {process.rank.position}"
                raise difference(what, found, reference.fetched[name], reference.operators)


def _fetchable(reference: Reference, aliases: Mapping[str, tuple[str, ...]]) -> dict[str, str]:
    """The original value for each name that a fetch can read."""
    graph, statistics = reference.graph, reference.rows.statistics
    # A sum under "gpu:all" has a copy on several stages, and each may speak for another batch.
    unsure: set[str] = set()
    found: dict[str, str] = {}
    for op in reference.forward:
        copied = op.attrs.get("everywhere") and not statistics.keys().isdisjoint(op.outputs)
        if copied or not unsure.isdisjoint(op.inputs):
            unsure.update(op.outputs)
            continue
        for name in op.outputs:
            if name != graph.loss and name not in graph.state:
                found.update(dict.fromkeys(aliases.get(name, (name,)), name))
    return found
