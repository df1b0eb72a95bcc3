"""The deadlock check simulates the worst case: each call blocks until its whole ring makes it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import starmap
from typing import NamedTuple

import networkx as nx

from passes.errors import VerificationError
from passes.ir import OPAQUE, Op, Program
from passes.mesh import Mesh, Ring
from passes.verifier.sections import RankSection


class Call(NamedTuple):
    op: Op
    ring: Ring
    section: RankSection
    micro_batch: int | None = None

    def __str__(self) -> str:
        when = "" if self.micro_batch is None else f", micro-batch {self.micro_batch}"
        return f"`{self.op.type}` on ring {self.ring.id} ({self.section}{when})"


def simulate_blocking(
    scripts: Sequence[Iterator[Call]], meet: Callable[[list[Call]], None]
) -> None:
    """Runs each rank's script to its end. `meet` gets the calls of a ring, in the ring's order."""
    waiting: dict[int, Call] = {}
    arrived: dict[int, int] = {}
    ready = list(reversed(range(len(scripts))))
    while ready:
        rank = ready.pop()
        call = next(scripts[rank], None)
        if call is None:
            continue
        waiting[rank], members = call, call.ring.pipeline_ranks
        count = arrived.pop(id(call.ring), 0) + 1
        if count < len(members):
            arrived[id(call.ring)] = count
        else:
            meet([waiting.pop(member) for member in members])
            ready += members
    if waiting:
        raise _deadlock(waiting)


def _deadlock(waiting: Mapping[int, Call]) -> VerificationError:
    """Each waiting rank waits for the first member of its ring that is somewhere else."""
    graph = nx.DiGraph()
    for rank, call in waiting.items():
        present = {other for other, theirs in waiting.items() if theirs.ring is call.ring}
        graph.add_edge(rank, next(p for p in call.ring.pipeline_ranks if p not in present))

    def line(rank: int, other: int) -> str:
        return f"  rank {rank} waits in {waiting[rank]} for rank {other}"

    try:
        cycle = starmap(line, nx.find_cycle(graph, min(waiting)))
    except nx.NetworkXNoCycle:
        *_, last = starmap(line, nx.dfs_edges(graph, min(waiting)))
        return VerificationError(f"A call has no partner:\n{last}, which ends without making it.")
    return VerificationError("\n".join(["The ranks would wait in a cycle:", *cycle]))


class Matcher:
    """Checks that the calls that meet belong together, and counts them."""

    def __init__(self, program: Program, mesh: Mesh) -> None:
        self.program, self.types, self.mesh = program, program.types, mesh
        self.transfers = self.collectives = 0
        self._partners: dict[int, Call] = {}  # by the id of an op: whom it met first

    def __call__(self, calls: list[Call]) -> None:
        first = calls[0]
        for other in calls[1:]:
            if other.micro_batch != first.micro_batch:
                raise _mismatch(first, other, "They belong to different micro-batches.")
            partner = self._partners.setdefault(id(other.op), first)
            if partner is first:
                self._compare(first, other)
            elif partner.op is not first.op:
                raise _mismatch(first, other, f"The receive is meant for {partner}.")
        groups = (
            self.mesh.size // self.mesh.pipeline * len(calls) // self.mesh.group_size(first.ring)
        )
        if first.ring.pair:
            self.transfers += groups
        else:
            self.collectives += groups

    def _compare(self, first: Call, other: Call) -> None:
        given = [self.types[name] for name in first.op.inputs]
        taken = [self.types[name] for name in other.op.outputs]
        if first.ring.pair:
            if any(type.dtype == OPAQUE for type in given):
                raise _mismatch(first, other, "Only dense tensors can be sent.")
        elif (first.op.type, first.op.attrs) != (other.op.type, other.op.attrs):
            raise _mismatch(first, other, "They are different collectives.")
        if given != taken:
            ours, theirs = (", ".join(map(str, types)) for types in (given, taken))
            raise _mismatch(first, other, f"One has ({ours}), and the other ({theirs}).")
        if self._shards(first.op.inputs) != self._shards(other.op.outputs):
            raise _mismatch(first, other, "Their values are split in different ways.")

    def _shards(self, names: Sequence[str]) -> list[object]:
        return [replace(self.program.sharding_of(name), pipeline=()) for name in names]


def _mismatch(first: Call, other: Call, why: str) -> VerificationError:
    return VerificationError(
        f"Rank {first.section.rank}'s {first} would meet rank {other.section.rank}'s {other}. {why}"
    )
