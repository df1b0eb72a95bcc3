"""Runs the emitted ops of all ranks on terms, for one micro-batch that stands for all."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from passes.errors import VerificationError
from passes.ir import AFTER_TASKS, COMMUNICATION, SYNCS, Op, Program
from passes.verifier.meetings import Call, run_together
from passes.verifier.operators import IGNORING_STATISTICS, Operators
from passes.verifier.sections import Rank, Section
from passes.verifier.terms import GRADIENT, MICRO_BATCH, REPLICA, Term

_ON_HOST = frozenset((*COMMUNICATION, *SYNCS, "seed"))


class Memory:
    """What one rank can read, as it goes through its sections."""

    def __init__(
        self, rank: Rank, program: Program, operators: Operators, state: Mapping[str, Term]
    ) -> None:
        self.rank, self.program, self.operators = rank, program, operators
        self.values = dict(state)
        self.expired: dict[str, Term] = {}  # the values of a micro-batch, once it is over
        self.totals: set[str] = set()  # what micro-batches add to
        self.repeated: set[str] = set()  # state that each micro-batch changes

    def step(
        self, route: Sequence[Section], given: Mapping[str, Term], changing: set[str]
    ) -> Iterator[Call]:
        """`given` has the feeds and row scalars; `changing`, the state that forward ops write."""
        yield from self.run(self.rank.once(["begin"]))
        yield from self._repeat(self.rank.once(["count"]), given, changing)
        yield from self.run(self.rank.once(["total"]))
        yield from self._repeat(route, {**given, **self.expired}, changing)
        yield from self.run(self.rank.once(AFTER_TASKS))

    def _repeat(
        self, sections: Sequence[Section], given: Mapping[str, Term], changing: set[str]
    ) -> Iterator[Call]:
        terms, values = self.operators.terms, self.values
        written = {name for section in sections for name in section.writes}
        self.repeated |= written & changing
        self._check_late_reads(sections)
        before = {name: values[name] for name in sorted(written - changing) if name in values}
        # A total is unknown in mid-step. All that may happen to it is that something is added.
        running = {name: terms.apply(("so far", name)) for name in before}
        own = (written - values.keys()) | given.keys()
        values.update(given)
        values.update(running)
        yield from self.run(sections)
        for name, start in before.items():
            parts = terms.parts(values[name])
            if running[name] not in parts:
                raise VerificationError(
                    f"On rank {self.rank.position}, each micro-batch overwrites `{name}`, which "
                    "lasts for the whole step. It may only be added to, with `accumulate`."
                )
            added = [terms.total(part, MICRO_BATCH) for part in parts if part is not running[name]]
            values[name] = terms.plus([start, *added])
        self.totals.update(before)
        self.expired.update((name, values.pop(name)) for name in own)

    def _check_late_reads(self, sections: Sequence[Section]) -> None:
        if not self.operators.terms.rows.depends & MICRO_BATCH:
            return
        for section in sections:
            if section.key[0] in ("B", "W", "BW") and not self.repeated.isdisjoint(section.reads):
                for op in section.ops:
                    late = self.repeated.intersection(op.inputs)
                    if late and op.type not in IGNORING_STATISTICS:
                        raise section.refusal(
                            op,
                            f"reads `{min(late)}` after the forward pass, perhaps of a later "
                            "micro-batch, has overwritten it. Change that state in an op of its "
                            "own, outside control flow.",
                        )

    def run(self, sections: Iterable[Section]) -> Iterator[Call]:
        values, results_of = self.values, self.operators.results
        for section in sections:
            for op in section.ops:
                if op.type in _ON_HOST:
                    if op.type in COMMUNICATION:
                        self.read(op, section)
                        yield Call(op, self.rank.rings[op.attrs["ring_id"]], section)
                    continue
                operands = self.read(op, section)
                self.write(op, section, results_of(op, operands))
                if op.key is None and op.type.endswith("_") and op.inputs and not op.overwrites:
                    # Paddle's op works in place, whatever its result is called.
                    values[op.inputs[0]] = self.operators.terms.apply(op.type, operands)

    def read(self, op: Op, section: Section) -> tuple[Term, ...]:
        try:
            return tuple([self.values[name] for name in op.inputs])
        except KeyError as error:
            (name,) = error.args
        if name in self.expired or name in self.program.feeds:
            raise section.refusal(op, f"reads `{name}`, which exists only during a micro-batch.")
        raise section.refusal(op, f"reads `{name}` before it is written.")

    def write(self, op: Op, section: Section, results: Sequence[Term]) -> None:
        values, terms = self.values, self.operators.terms
        for name, result in zip(op.outputs, results, strict=True):
            if not name:
                continue
            if name in values and name not in op.inputs and name not in self.program.state:
                raise section.refusal(op, f"defines `{name}`, which this rank has already.")
            if name == self.program.loss_gradient and not result.depends & GRADIENT:
                result = terms.times(terms.seed, result)
            values[name] = result


def execute(memories: Sequence[Memory], scripts: Sequence[Iterator[Call]]) -> None:
    terms = memories[0].operators.terms

    def meet(calls: list[Call]) -> None:
        op, ring = calls[0].op, calls[0].ring
        members = [memories[position] for position in ring.positions]
        given = [memory.read(call.op, call.section) for memory, call in zip(members, calls)]
        if ring.pair:
            members[1].write(calls[1].op, calls[1].section, given[0])
            return
        if op.type == "broadcast":
            replica, member = divmod(op.attrs["root"], len(members))
            results = [of_replica(x, replica) if ring.across_replicas else x for x in given[member]]
        else:
            how = op.attrs.get("reduce", "sum")
            results = [reduced(copies, how, ring.across_replicas) for copies in zip(*given)]
        for memory, call in zip(members, calls):
            memory.values.update(zip(call.op.outputs, results))

    def of_replica(term: Term, replica: int) -> Term:
        if not term.depends & REPLICA:
            return term
        chosen = terms.apply(("on replica", replica), (term,))
        chosen.depends &= ~REPLICA
        return chosen

    def reduced(copies: tuple[Term, ...], how: str, across_replicas: bool) -> Term:
        if how != "sum":
            return terms.apply((how, across_replicas), copies)
        total = terms.plus(copies)
        return terms.total(total, REPLICA) if across_replicas else total

    run_together(scripts, meet)
