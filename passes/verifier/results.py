"""Compares what the ranks end a step with against the reference."""

from __future__ import annotations

from collections.abc import Sequence

from passes.errors import VerificationError
from passes.ir import Program
from passes.verifier.execution import Memory
from passes.verifier.explain import difference
from passes.verifier.reference import Reference
from passes.verifier.terms import MICRO_BATCH, Term


def check_state(memory: Memory, held: Sequence[str], wanted: dict[str, Term]) -> None:
    position, terms = memory.rank.position, memory.operators.terms
    for name in held:
        found = memory.values[name]
        if name in wanted and found is not wanted[name]:
            what = f"The new value of `{name}` on rank {position}"
            raise difference(what, found, wanted[name], memory.operators)
        if name in memory.repeated and terms.rows.depends & ~found.depends & MICRO_BATCH:
            raise VerificationError(
                f"On rank {position}, `{name}` would change once for each micro-batch, though it "
                "does not depend on the batch. It must change once a step."
            )


def check_loss(memory: Memory, program: Program, reference: Reference) -> None:
    loss, what = reference.graph.loss, f"The fetched loss on rank {memory.rank.position}"
    if loss is None or reference.loss is None:
        return
    names = program.aliases.get(loss, (loss,))
    source = next((name for name in names if name in memory.values or name in memory.expired), None)
    if source not in memory.values:
        raise VerificationError(f"{what} would be missing, or not that of the whole batch.")
    if memory.values[source] is not reference.loss:
        raise difference(what, memory.values[source], reference.loss, reference.operators)


def check_fetches(memories: Sequence[Memory], program: Program, reference: Reference) -> None:
    """Whatever a fetch of a forward value returns is that value. A pass may remove some."""
    graph = reference.graph
    # A sum under "gpu:all" is computed on several stages, and each copy is weighted on its own.
    unsure: set[str] = set()
    fetched_as: dict[str, str] = {}
    for op in reference.forward:
        copied = op.attrs.get("everywhere") and not reference.rows.statistics.keys().isdisjoint(
            op.outputs
        )
        if copied or not unsure.isdisjoint(op.inputs):
            unsure.update(op.outputs)
            continue
        for name in op.outputs:
            if name != graph.loss and name not in graph.state:
                for alias in program.aliases.get(name, (name,)):
                    fetched_as[alias] = name
    for memory in memories:
        received = {
            name
            for section in memory.rank.sections.values()
            for op, ring in section.calls
            if ring.pair
            for name in op.outputs
        }
        for alias, found in (*memory.expired.items(), *memory.values.items()):
            name = fetched_as.get(alias, "")
            if name and found is not reference.fetched[name] and alias not in received:
                what = f"A fetch of `{name}` on rank {memory.rank.position}"
                raise difference(what, found, reference.fetched[name], reference.operators)
