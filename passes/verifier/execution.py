"""Runs the emitted ops of all ranks on terms, for one micro-batch that stands for all."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import groupby

from passes.analysis.idle import idle_version
from passes.errors import VerificationError
from passes.ir import BACKWARD, Op
from passes.mesh import EXPERT_RING, WITHIN_REPLICA, Mesh
from passes.ops.experts import BY_EXPERT
from passes.ops.inserted import COMMUNICATION, GATES, NO_VALUES, RESHARDING
from passes.sections import AFTER_TASKS, BW, ONCE, B, Section, W
from passes.sharding import Owned, Shard
from passes.verifier.deadlock import Call, simulate_blocking
from passes.verifier.environment import TermEnvironment
from passes.verifier.operators import Operators, any_of, not_due, resharded
from passes.verifier.sections import Rank, RankSection
from passes.verifier.sharding import Completed
from passes.verifier.terms import GRADIENT, MICRO_BATCH, REPLICA, VARYING, Term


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
        self.absent: Collection[str] = ()  # in a micro-batch with no rows

    def step(
        self, route: Sequence[RankSection], given: Mapping[str, Term], changing: set[str]
    ) -> Iterator[Call]:
        """`given` has the feeds and row scalars; `changing`, the state that forward ops write."""
        repeated = [op for each in (*self.rank.once([Section.COUNT]), *route) for op in each.ops]
        self.absent = idle_version(repeated, given, self.rank.rings).absent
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
                elif op.type in COMMUNICATION:
                    yield Call(op, self.rank.rings[op.attrs["ring_id"]], section)
                elif op.type in GATES:
                    self._gate(op, section)
            if self.gates_passed:
                self._forget_skippable()

    def _compute(self, op: Op, section: RankSection) -> None:
        env = self.env
        results = self.operators.results(op, env.read(op, section))
        if env.program.loss_gradient in op.outputs and not results[0].depends & GRADIENT:
            results = [self.terms.times(self.terms.seed, result) for result in results]
        if op.type in BY_EXPERT and op.role == BACKWARD:
            results = [*map(self._from_the_group, op.outputs, results)]
        env.write(op, section, results)
        if op.key is None and op.type.endswith("_") and op.inputs and not op.overwrites:
            # Paddle's op works in place, whatever its result is called.
            env.values[op.inputs[0]] = results[0] if results else self.terms.apply(op.type)

    def _from_the_group(self, name: str, gradient: Term) -> Term:
        """A dealt expert's comes from a group's gated rows. It stays an addend among groups."""
        program, terms = self.env.program, self.terms
        if not isinstance(held := program.sharding_of(name).expert, Owned | Shard):
            return gradient
        if program.scaling.may_be_zero:
            gradient = terms.unless_zero(gradient, self.env.values[program.scaling.factor or ""])
        return terms.total(gradient, REPLICA) if held.parts == terms.replicas else gradient

    def contribution(self, call: Call) -> list[Term]:
        """A replica gives zeros for what an empty micro-batch has not computed."""
        given = self.env.read(call.op, call.section)
        if not call.ring.across_replicas or call.op.section in ONCE or call.ring.id == EXPERT_RING:
            return list(given)
        for name in filter(self.absent.__contains__, call.op.inputs):
            if not self.env.program.types[name].is_static:
                problem = (
                    f"needs fixed sizes for `{name}`, since a replica with no rows gives zeros."
                )
                raise call.section.refusal(call.op, problem)
        has_rows = self.terms.apply("has rows", (), VARYING)
        return [
            self.terms.times(term, has_rows) if name in self.absent else term
            for name, term in zip(call.op.inputs, given)
        ]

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


def execute(
    processes: Sequence[Process], scripts: Sequence[Iterator[Call]], completed: Completed
) -> None:
    def meet(calls: list[Call]) -> None:
        members = [processes[pipeline_rank] for pipeline_rank in calls[0].ring.pipeline_ranks]
        if len({member.gates_passed for member in members}) > 1:
            raise VerificationError(f"Some ranks of {calls[0]} could skip it, and others not.")
        results = _delivered(calls, members, completed)
        for member, call in zip(members, calls):
            if call.op.outputs:
                member.env.write(call.op, call.section, results)

    simulate_blocking(scripts, meet)


def _delivered(calls: list[Call], members: list[Process], completed: Completed) -> Sequence[Term]:
    op, ring, terms = calls[0].op, calls[0].ring, members[0].terms
    if ring.pair:
        return members[0].env.read(op, calls[0].section)
    given = [member.contribution(call) for member, call in zip(members, calls)]
    if op.type == "route":
        return [terms.apply("route of", tuple(given[0])), *given[0]]
    if ring.id == EXPERT_RING:
        return given[0][-len(op.outputs) :]
    if ring.axis in WITHIN_REPLICA or members[0].env.program.has_own_rows(op.inputs[0]):
        # Its terms are of whole values already.
        return given[0][-len(op.outputs) :]
    if op.type == "broadcast":
        replicas = max(terms.replicas // (ring.across or 1), 1) if ring.across_replicas else 1
        mesh = Mesh(data=replicas, pipeline=len(calls))
        root = mesh.coordinates(op.attrs["root"] % mesh.size)
        if not ring.across_replicas:
            return given[root.pipeline]
        return [terms.gathered(("on replica", root.data), term) for term in given[root.pipeline]]
    if op.type in RESHARDING and op.type != "reduce_scatter":
        return [resharded(terms, term, op, ring.axis) for term in given[0][-len(op.outputs) :]]
    how = op.attrs.get("reduce", "sum")
    if how == "max":
        return [any_of(terms, copies, ring.across_replicas) for copies in zip(*given)]
    if how != "sum":
        return [terms.apply((how, ring.across_replicas), copies) for copies in zip(*given)]

    def over_replicas(call: Call, name: str, term: Term) -> Term:
        if (id(call.op), name) in completed:
            return resharded(terms, term, op, "data")
        if ring.within:  # it stays an addend, until the groups add up theirs
            return term if op.type == "reduce_scatter" else terms.apply("in a group", (term,))
        return terms.total(term, REPLICA) if ring.across_replicas else term

    sums = [
        [over_replicas(call, *each) for each in zip(call.op.inputs, own)]
        for call, own in zip(calls, given)
    ]
    return [terms.plus(copies) for copies in zip(*sums)]
