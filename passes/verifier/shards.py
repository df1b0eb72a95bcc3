"""What it means for replicas to divide state and its update among them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from passes.errors import VerificationError
from passes.ir import Op, Program, Type
from passes.ops.registry import types_with
from passes.verifier.equivalences import Site
from passes.verifier.sections import Rank
from passes.verifier.terms import Term, Terms

DIVISIBLE_UPDATES = types_with(elementwise_update=True)


@dataclass(frozen=True)
class RowRange:
    """The head of some of a tensor's rows."""

    start: int
    stop: int

    def __str__(self) -> str:
        return f"rows {self.start}:{self.stop} of "


class HeldState(NamedTuple):
    """A tensor in a rank's scope: the state `whole` or some rows of it, on one replica or all."""

    name: str
    whole: str
    replica: int | None = None
    rows: RowRange | None = None

    def part_of(self, whole: Term, terms: Terms) -> Term:
        return terms.apply(self.rows, (whole,)) if self.rows else whole


def holdings_of(program: Program, ranks: list[Rank], replicas: int) -> list[list[HeldState]]:
    held: list[list[HeldState]] = [[] for _ in ranks]
    parts = {shard.name for shards in program.shards.values() for shard in shards}
    for name, holders in program.holders.items():
        own = [] if name in parts else [HeldState(name, name)]
        if name in program.shards:
            own = _divided(name, program, replicas)
        for pipeline_rank in holders:
            held[pipeline_rank] += own
    if program.holders:
        return held
    for rank in ranks:  # an evaluation borrows what it reads
        used = {name for section in rank.sections.values() for name in section.reads}
        held[rank.pipeline_rank] = [HeldState(n, n) for n in sorted(used & program.state.keys())]
    return held


def _divided(name: str, program: Program, replicas: int) -> list[HeldState]:
    shards = program.shards[name]
    ranges = [RowRange(s.start, s.stop or 0) for s in shards if s.start is not None]
    whole = len(shards) == 1 and not ranges
    covered = whole or (len(ranges) == len(shards) and _tile(ranges, program.types[name].shape))
    placed = all(s.replica in range(replicas) and s.name in program.state for s in shards)
    if not (covered and placed and program.state[name].kind == "optimizer"):
        raise VerificationError(
            f"The shards of `{name}` must be optimizer state, and give each row to one replica."
        )
    rows: Sequence[RowRange | None] = [None] if whole else ranges
    return [HeldState(shard.name, name, shard.replica, own) for shard, own in zip(shards, rows)]


def _tile(ranges: Sequence[RowRange], shape: tuple[int, ...]) -> bool:
    ends = (ranges[0].start, ranges[-1].stop) if ranges else None
    return ends == (0, shape[0]) and all(a.stop == b.start for a, b in pairwise(ranges))


def take_rows(site: Site, x: Term, start: int, stop: int) -> Term:
    return site.terms.apply(RowRange(start, stop), (x,))


def join_rows(site: Site, target: Term, *parts: Term) -> Term:
    ranges = [part.head for part in parts if isinstance(part.head, RowRange)]
    of_one = len(ranges) == len(parts) and len({part.operands for part in parts}) == 1
    if of_one and _tile(ranges, site.output().shape):
        return parts[0].operands[0]
    return site.terms.apply("join_rows", parts)


def rows_in_common(
    op: Op, operands: tuple[Term, ...], types: Mapping[str, Type]
) -> RowRange | None:
    """The rows that an elementwise update works on, if all but its settings are just those."""
    rows = operands[0].head
    if not isinstance(rows, RowRange):
        return None
    wanted = [types[name].shape == types[op.inputs[0]].shape for name in op.inputs]
    if op.type == "rprop_":
        wanted[-1] = False  # the two bounds of its rates
    return rows if [operand.head == rows for operand in operands] == wanted else None
