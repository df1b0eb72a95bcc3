"""Checks that each rank starts with the state of one process, and that copies start equal."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence

from passes.errors import VerificationError
from passes.ir import SYNCS, Op, Program
from passes.verifier.execution import Memory, execute
from passes.verifier.explain import difference
from passes.verifier.operators import Operators
from passes.verifier.sections import STARTUP, Rank
from passes.verifier.terms import Term, Terms


class _Initialisers(Operators):
    """They draw from one generator, so a draw depends on all that came before it."""

    generator: tuple[Term, ...] = ()

    def results(self, op: Op, operands: tuple[Term, ...]) -> Sequence[Term]:
        if (op if op.key is None else self.originals[op.key]).random:
            self.generator = (self.terms.apply(("draw", op.key), self.generator),)
            operands += self.generator
        return super().results(op, operands)


def check_startup(
    program: Program, graph: Program, ranks: list[Rank], held: list[list[str]], replicas: int
) -> None:
    terms = Terms(1, 1)  # replicas that are seeded alike start alike
    operators = _Initialisers(graph, program.types, terms)
    unset = {name: terms.apply(("unset", name)) for name in program.state}
    wanted = dict(unset)
    for op in graph.startup:
        operands = tuple(wanted[name] for name in op.inputs)
        wanted.update(zip(op.outputs, operators.results(op, operands)))

    operators.generator = ()
    memories = [
        Memory(rank, program, copy.copy(operators), {name: unset[name] for name in names})
        for rank, names in zip(ranks, held)
    ]
    execute(memories, [memory.run(memory.rank.once([STARTUP])) for memory in memories])
    for memory, names in zip(memories, held):
        for name in names:
            found, what = memory.values[name], f"`{name}` on rank {memory.rank.position}"
            if name not in graph.state and found is unset[name]:
                raise VerificationError(f"The startup program does not initialise {what}.")
            if name in graph.state and found is not wanted[name]:
                raise difference(f"The first value of {what}", found, wanted[name], operators)
        initialised = [name for name in names if wanted[name] is not unset[name]]
        _check_broadcasts(memory.rank, initialised, program, replicas)


def _check_broadcasts(rank: Rank, names: list[str], program: Program, replicas: int) -> None:
    """Ranks may be seeded differently, or load different values."""
    last: Mapping[str, Op] = {
        name: op
        for section in rank.once([STARTUP])
        for op in section.ops
        if op.type not in SYNCS
        for name in op.outputs
    }
    for name in names:
        state, op = program.state[name], last.get(name)
        ring = rank.rings[op.attrs["ring_id"]] if op and op.type == "broadcast" else None
        reached = set(ring.positions if ring else [rank.position])
        across = bool(ring and ring.across_replicas) and replicas > 1
        if across and state.distributed:
            raise VerificationError(f"`{name}` is distributed, but is broadcast over replicas.")
        complete = reached.issuperset(program.holders[name])
        if state.kind != "optimizer" and not (
            complete and (across or state.distributed or replicas == 1)
        ):
            raise VerificationError(
                f"The copies of `{name}` could start unequal: on rank {rank.position}, the startup "
                "program does not end with a broadcast of it on a ring that holds them all."
            )
