"""Runs the emitted ops of all ranks on terms, for one micro-batch that stands for all."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby

from passes.errors import VerificationError
from passes.ir import Op
from passes.mesh import Mesh
from passes.ops.inserted import COMMUNICATION, GATES, NO_VALUES
from passes.sections import AFTER_TASKS, BW, B, Section, W
from passes.verifier.deadlock import Call, simulate_blocking
from passes.verifier.environment import TermEnvironment
from passes.verifier.operators import Operators, any_of, not_due
from passes.verifier.sections import Rank, RankSection
from passes.verifier.terms import GRADIENT, MICRO_BATCH, REPLICA, Term, Terms


class Process:
    """One pipeline rank, in all replicas at once."""

    def __init__(self, rank: Rank, env: TermEnvironment, operators: Operators) -> None:
        self.rank, self.env = rank, env
        self.operators, self.terms = operators, operators.terms
        env.needed = {name for section in rank.sections.values() for name in section.reads}
        self.totals: set[str] = set()  # what micro-batches add to
        self.repeated: set[str] = set()  # state that each micro-batch changes
        self.exits: list[tuple[Term, TermEnvironment]] = []  # each gate's condition and values
        self.gates_passed = 0  # in the current section

    def step(
        self, route: Sequence[RankSection], given: Mapping[str, Term], changing: set[str]
    ) -> Iterator[Call]:
        """`given` has the feeds and row scalars; `changing`, the state that forward ops write."""
        yield from self.run(self.rank.once([Section.BEGIN]))
        yield from self._repeat(self.rank.once([Section.COUNT]), given, changing)
        yield from self.run(self.rank.once([Section.TOTAL]))
        for is_whole, part in groupby(route, lambda each: each.key.section == Section.WHOLE):
            if is_whole:
                yield from self.run(part)
            else:
                yield from self._repeat(list(part), {**given, **self.env.expired}, changing)
        yield from self.run(self.rank.once(AFTER_TASKS))

    def _repeat(
        self, sections: Sequence[RankSection], given: Mapping[str, Term], changing: set[str]
    ) -> Iterator[Call]:
        terms, values = self.terms, self.env.values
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
                    f"On rank {self.rank.pipeline_rank}, each micro-batch overwrites `{name}`, "
                    "which lasts for the whole step. It may only be added to, with `accumulate`."
                )
            added = [terms.total(part, MICRO_BATCH) for part in parts if part is not running[name]]
            values[name] = terms.plus([start, *added])
        self.totals.update(before)
        self.env.expired.update((name, values.pop(name)) for name in own & values.keys())
        for name in own & self.env.apart.keys():
            del self.env.apart[name]

    def _check_late_reads(self, sections: Sequence[RankSection]) -> None:
        if not self.terms.rows.depends & MICRO_BATCH:
            return
        for section in sections:
            if section.key.section in (B, W, BW) and not self.repeated.isdisjoint(section.reads):
                for op in section.ops:
                    late = self.repeated.intersection(op.inputs)
                    if late and op.key not in self.operators.batch_norms:
                        raise section.refusal(
                            op,
                            f"reads `{min(late)}` after the forward pass, perhaps of a later "
                            "micro-batch, has overwritten it. Change that state in an op of its "
                            "own, outside control flow.",
                        )

    def run(self, sections: Iterable[RankSection]) -> Iterator[Call]:
        for section in sections:
            for op in section.ops:
                if op.type not in NO_VALUES:
                    self._compute(op, section)
                elif (
                    op.type in COMMUNICATION and self.rank.rings[op.attrs["ring_id"]].is_tensor_ring
                ):
                    self.env.read(op, section, op.replica)  # its terms are of whole values already
                elif op.type in COMMUNICATION:
                    yield Call(op, self.rank.rings[op.attrs["ring_id"]], section)
                elif op.type in GATES:
                    self._gate(op, section)
            if self.gates_passed:
                self._forget_skippable()

    def _compute(self, op: Op, section: RankSection) -> None:
        env, replica = self.env, op.replica
        if replica is not None and replica not in range(env.replicas):
            return
        operands = env.read(op, section, replica)
        results = self.operators.results(op, operands)
        if env.program.loss_gradient in op.outputs and not results[0].depends & GRADIENT:
            results = [self.terms.times(self.terms.seed, result) for result in results]
        env.write(op, section, results, replica)
        if op.key is None and op.type.endswith("_") and op.inputs and not op.overwrites:
            # Paddle's op works in place, whatever its result is called.
            env.set(op.inputs[0], results[0] if results else self.terms.apply(op.type), replica)

    def _gate(self, op: Op, section: RankSection) -> None:
        if op.type == "skip_if":
            (condition,) = self.env.read(op, section)
        else:
            condition = not_due(self.terms, **op.attrs)
        self.exits.append((condition, self.env.copy()))
        self.gates_passed += 1

    def _forget_skippable(self) -> None:
        """Later sections cannot count on what comes after a gate."""
        values, (_, certain) = self.env.values, self.exits[-self.gates_passed]
        for name, term in list(values.items()):
            if certain.values.get(name) is not term and name not in self.env.program.state:
                del values[name]
        self.gates_passed = 0


def execute(processes: Sequence[Process], scripts: Sequence[Iterator[Call]]) -> None:
    def meet(calls: list[Call]) -> None:
        members = [processes[pipeline_rank] for pipeline_rank in calls[0].ring.pipeline_ranks]
        if len({member.gates_passed for member in members}) > 1:
            raise VerificationError(f"Some ranks of {calls[0]} could skip it, and others not.")
        results = _delivered(calls, [member.env for member in members], members[0].terms)
        for member, call in zip(members, calls):
            if call.op.outputs:
                member.env.write(call.op, call.section, results)

    simulate_blocking(scripts, meet)


def _delivered(calls: list[Call], envs: list[TermEnvironment], terms: Terms) -> Sequence[Term]:
    op, across = calls[0].op, calls[0].ring.across_replicas
    if op.type == "broadcast" and across:
        source = Mesh(data=envs[0].replicas, pipeline=len(calls)).coordinates(op.attrs["root"])
        replica, root = source.data, source.pipeline
        for env, call in zip(envs, calls):  # each needs a tensor to receive into
            for other in range(env.replicas if env.apart else 1):
                env.read(call.op, call.section, other)
        sent = envs[root].read(calls[root].op, calls[root].section, replica)
        return [terms.gathered(("on replica", replica), term) for term in sent]
    given = [env.read(call.op, call.section) for env, call in zip(envs, calls)]
    if op.type not in ("all_reduce", "all_gather_rows"):
        return given[op.attrs["root"] if op.type == "broadcast" else 0]
    how = op.attrs.get("reduce", "sum")
    if how == "max":
        return [any_of(terms, copies, across) for copies in zip(*given)]
    if how != "sum":
        return [terms.apply((how, across), copies) for copies in zip(*given)]
    totals = [terms.plus(copies) for copies in zip(*given)]
    return [terms.total(total, REPLICA) for total in totals] if across else totals
