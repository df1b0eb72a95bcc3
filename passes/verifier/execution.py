"""Runs the emitted ops of all ranks on terms, for one micro-batch that stands for all."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from passes.errors import VerificationError
from passes.ir import AFTER_TASKS, COMMUNICATION, GATES, Op
from passes.verifier.deadlock import Call, run_together
from passes.verifier.environment import Memory
from passes.verifier.operators import Operators, any_of, not_due
from passes.verifier.sections import ON_HOST, Rank, Section
from passes.verifier.terms import GRADIENT, MICRO_BATCH, REPLICA, Term, Terms


class Process:
    """One position of the pipeline, in all replicas at once."""

    def __init__(self, rank: Rank, memory: Memory, operators: Operators) -> None:
        self.rank, self.memory = rank, memory
        self.operators, self.terms = operators, operators.terms
        memory.needed = {name for section in rank.sections.values() for name in section.reads}
        self.totals: set[str] = set()  # what micro-batches add to
        self.repeated: set[str] = set()  # state that each micro-batch changes
        self.exits: list[tuple[Term, Memory]] = []  # each gate's condition, and what it leaves
        self.gates_passed = 0  # in the current section

    def step(
        self, route: Sequence[Section], given: Mapping[str, Term], changing: set[str]
    ) -> Iterator[Call]:
        """`given` has the feeds and row scalars; `changing`, the state that forward ops write."""
        yield from self.run(self.rank.once(["begin"]))
        yield from self._repeat(self.rank.once(["count"]), given, changing)
        yield from self.run(self.rank.once(["total"]))
        yield from self._repeat(route, {**given, **self.memory.expired}, changing)
        yield from self.run(self.rank.once(AFTER_TASKS))

    def _repeat(
        self, sections: Sequence[Section], given: Mapping[str, Term], changing: set[str]
    ) -> Iterator[Call]:
        terms, values = self.terms, self.memory.values
        written = {name for section in sections for name in section.writes}
        self.repeated |= written & changing
        self._check_late_reads(sections)
        before = {name: values[name] for name in sorted((written - changing) & values.keys())}
        # A total is unknown in mid-step. All that may happen to it is that something is added.
        running = {name: terms.apply(("so far", name)) for name in before}
        own = (written - values.keys()) | given.keys()
        values.update(given)
        values.update(running)
        yield from self.run(sections)
        for name, start in before.items():
            parts = terms.parts(values.get(name, terms.zero))
            if running[name] not in parts:
                raise VerificationError(
                    f"On rank {self.rank.position}, each micro-batch overwrites `{name}`, which "
                    "lasts for the whole step. It may only be added to, with `accumulate`."
                )
            added = [terms.total(part, MICRO_BATCH) for part in parts if part is not running[name]]
            values[name] = terms.plus([start, *added])
        self.totals.update(before)
        self.memory.expired.update((name, values.pop(name)) for name in own & values.keys())
        for name in own & self.memory.apart.keys():
            del self.memory.apart[name]

    def _check_late_reads(self, sections: Sequence[Section]) -> None:
        if not self.terms.rows.depends & MICRO_BATCH:
            return
        for section in sections:
            if section.key[0] in ("B", "W", "BW") and not self.repeated.isdisjoint(section.reads):
                for op in section.ops:
                    late = self.repeated.intersection(op.inputs)
                    if late and op.key not in self.operators.batch_norms:
                        raise section.refusal(
                            op,
                            f"reads `{min(late)}` after the forward pass, perhaps of a later "
                            "micro-batch, has overwritten it. Change that state in an op of its "
                            "own, outside control flow.",
                        )

    def run(self, sections: Iterable[Section]) -> Iterator[Call]:
        for section in sections:
            for op in section.ops:
                if op.type not in ON_HOST:
                    self._compute(op, section)
                elif op.type in COMMUNICATION:
                    yield Call(op, self.rank.rings[op.attrs["ring_id"]], section)
                elif op.type in GATES:
                    self._gate(op, section)
            if self.gates_passed:
                self._forget_skippable()

    def _compute(self, op: Op, section: Section) -> None:
        memory, replica = self.memory, op.attrs.get("replica")
        if replica is not None:
            if replica not in range(memory.replicas):
                return
            op = replace(op, attrs={k: v for k, v in op.attrs.items() if k != "replica"})
        operands = memory.read(op, section, replica)
        results = self.operators.results(op, operands)
        if memory.program.loss_gradient in op.outputs and not results[0].depends & GRADIENT:
            results = [self.terms.times(self.terms.seed, result) for result in results]
        memory.write(op, section, results, replica)
        if op.key is None and op.type.endswith("_") and op.inputs and not op.overwrites:
            # Paddle's op works in place, whatever its result is called.
            memory.set(op.inputs[0], results[0] if results else self.terms.apply(op.type), replica)

    def _gate(self, op: Op, section: Section) -> None:
        if op.type == "skip_if":
            (condition,) = self.memory.read(op, section)
        else:
            condition = not_due(self.terms, **op.attrs)
        self.exits.append((condition, self.memory.copy()))
        self.gates_passed += 1

    def _forget_skippable(self) -> None:
        """Later sections cannot count on what comes after a gate."""
        values, (_, certain) = self.memory.values, self.exits[-self.gates_passed]
        for name, term in list(values.items()):
            if certain.values.get(name) is not term and name not in self.memory.program.state:
                del values[name]
        self.gates_passed = 0


def execute(processes: Sequence[Process], scripts: Sequence[Iterator[Call]]) -> None:
    def meet(calls: list[Call]) -> None:
        members = [processes[position] for position in calls[0].ring.positions]
        if len({member.gates_passed for member in members}) > 1:
            raise VerificationError(f"Some ranks of {calls[0]} could skip it, and others not.")
        results = _delivered(calls, [member.memory for member in members], members[0].terms)
        for member, call in zip(members, calls):
            if call.op.outputs:
                member.memory.write(call.op, call.section, results)

    run_together(scripts, meet)


def _delivered(calls: list[Call], memories: list[Memory], terms: Terms) -> Sequence[Term]:
    op, across = calls[0].op, calls[0].ring.across_replicas
    if op.type == "broadcast" and across:
        replica, root = divmod(op.attrs["root"], len(calls))
        for memory, call in zip(memories, calls):  # each needs a tensor to receive into
            for other in range(memory.replicas if memory.apart else 1):
                memory.read(call.op, call.section, other)
        sent = memories[root].read(calls[root].op, calls[root].section, replica)
        return [terms.gathered(("on replica", replica), term) for term in sent]
    given = [memory.read(call.op, call.section) for memory, call in zip(memories, calls)]
    if op.type != "all_reduce":
        return given[op.attrs["root"] if op.type == "broadcast" else 0]
    how = op.attrs.get("reduce", "sum")
    if how == "max":
        return [any_of(terms, copies, across) for copies in zip(*given)]
    if how != "sum":
        return [terms.apply((how, across), copies) for copies in zip(*given)]
    totals = [terms.plus(copies) for copies in zip(*given)]
    return [terms.total(total, REPLICA) for total in totals] if across else totals
