"""What a step must compute, as terms, read from the original graph and the settings alone.

With `share` for a micro-batch's part of the rows, a sum `s` over the batch is the share-weighted
mean of the estimates `s / share`. So a loss that is linear in sums and means is the share-weighted
mean of its value on those estimates, and so is its gradient.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from passes.analysis.batch_facts import STATISTICS, Kind, Statistic
from passes.analysis.dataflow import downstream, forward_ops, needed_for
from passes.analysis.phases import Phases
from passes.ir import (
    BACKWARD,
    GLOBAL_ROWS,
    GLOBAL_SHARE,
    REPLICA_ROWS,
    REPLICA_SHARE,
    ROW_FACTOR,
    ROWS,
    Op,
    Program,
)
from passes.ops.registry import rule_of
from passes.sections import ONCE
from passes.settings import Settings
from passes.verifier.operators import Operators, rows_of
from passes.verifier.terms import GRADIENT, MICRO_BATCH, REPLICA, VARYING, Term, Terms


@dataclass
class BatchView:
    """The rows of one replica, or of all, and the graph's values when it speaks for them."""

    terms: Terms
    across_replicas: bool
    values: dict[str, Term] = field(default_factory=dict)

    def total(self, term: Term) -> Term:
        term = self.terms.total(term, MICRO_BATCH)
        return self.terms.total(term, REPLICA) if self.across_replicas else term

    @property
    def share(self) -> Term:
        return self.terms.ratio(self.terms.rows, self.total(self.terms.rows))

    def mean(self, term: Term) -> Term:
        return self.total(self.terms.times(term, self.share))


def _alike_on_all_replicas(graph: Program, changing: set[str]) -> set[str]:
    """The trained parameters that the forward pass writes from other ones, as weight_norm does."""
    written, forward = changing & graph.gradients.keys(), forward_ops(graph)
    if not written:
        return written
    own = {*graph.feeds, *filter(graph.is_distributed, graph.state)}
    own |= (changing - written) | {name for op in forward if op.random for name in op.outputs}
    for _ in written:  # a write reaches the next step's ops, and through them other parameters
        count = len(own)
        own.update(name for op in downstream(forward, own) for name in op.outputs)
        if len(own) == count:
            break
    return written - own


class Reference:
    def __init__(
        self, operators: Operators, settings: Settings, replicas: int, phases: Phases
    ) -> None:
        """`replicas` share a gradient. The operators' graph has the ops of `phases` in place."""
        graph, terms = operators.graph, operators.terms
        self.operators, self.graph, self.terms, self.settings = operators, graph, terms, settings
        self.forward, self.analysis = forward_ops(graph), phases.analysis
        self.changing = {name for op in self.forward for name in op.overwrites} & graph.state.keys()
        self._drifting = self.changing - _alike_on_all_replicas(graph, self.changing)
        self.own = BatchView(terms, False)
        self.everyone = BatchView(terms, True) if replicas > 1 else self.own
        slots = settings.accumulate_steps * replicas
        self.given = {
            name: terms.apply(("input", name), (), VARYING) for name in sorted(phases.inputs)
        } | {
            ROWS: terms.rows,
            REPLICA_SHARE: self.own.share,
            GLOBAL_SHARE: self.everyone.share,
            ROW_FACTOR: terms.times(self.everyone.share, terms.constant(slots)),
        }
        whole = (name for name in graph.feeds if name not in phases.inputs)
        self.lasting = {name: terms.apply(("input", name), (), REPLICA) for name in whole} | {
            REPLICA_ROWS: self.own.total(terms.rows),
            GLOBAL_ROWS: BatchView(terms, True).total(terms.rows),
        }
        self.is_whole = bool(phases.tail.moved)  # the loss is computed once
        self._sizes: dict[int | None, dict[str, Term]] = {}  # what an op read for them, by its key
        self.initial = {name: self.initial_value(name) for name in graph.state}
        self.weight = settings.loss_weight if graph.loss else None
        self.inferred = phases.is_split and (self.is_whole or not phases.is_given)
        self._factors: dict[int | None, Term] = {}  # what a statistic is scaled by, by its key
        self._run_forward()
        self.fetched = dict(self.own.values)
        self.fetched.update((n, self.fetched[graph.aliases[n][0]]) for n in phases.fetched)
        self.loss = self._loss() if graph.loss else None
        self.gradients = self._gradients() if graph.gradients else {}

    def initial_value(self, name: str) -> Term:
        apart = name in self._drifting or self.settings.localsgd or self.graph.is_distributed(name)
        return self.terms.apply(("state", name), (), REPLICA if apart else 0)

    def run(self, ops: Iterable[Op], values: dict[str, Term]) -> None:
        for op in ops:
            operands = tuple([values[name] for name in op.inputs])
            if op.type == "collect_rows":
                added = self.terms.total(rows_of(self.terms, operands[1]), MICRO_BATCH)
                results: Sequence[Term] = [self.terms.plus([operands[0], added])]
            elif op.type == "all_gather_rows":
                results = [self.terms.total(operands[0], REPLICA)]
            else:
                results = self.operators.results(op, operands)
            values.update(zip(op.outputs, results))

    def _run_in(self, op: Op, batch: BatchView, takes_sizes: bool) -> dict[str, Term]:
        """Returns the batch's sizes that the op has read in the place of the micro-batch's."""
        sizes = {}
        for name in self.analysis.sizes_read_by(op)[: None if takes_sizes else 0]:
            rows = GLOBAL_ROWS if batch.across_replicas else REPLICA_ROWS
            attrs = {"powers": self.analysis.powers(name)}
            scaling = Op("scale_size", (name, ROWS, rows), (name,), attrs)
            operands = tuple(batch.values[each] for each in scaling.inputs)
            sizes[name] = self.operators.results(scaling, operands)[0]
        own = {name: batch.values[name] for name in sizes}
        batch.values.update(sizes)
        self.run([op], batch.values)
        batch.values.update(own)
        return sizes

    def _run_forward(self) -> None:
        """Fills in both views. With one replica they are the same object.

        The gradient needs the loss's sums over all replicas, and the user fetches this replica's.
        So an op that leads to the loss runs in `everyone`, and any other in `own`. The other view
        takes over its results, except that an op which combines the loss's sums runs in both.
        """
        own, everyone, facts = self.own, self.everyone, self.analysis.facts
        for batch in (own, everyone):
            batch.values = {**self.given, **self.lasting, **self.initial}
        objective = [name for name in (self.graph.loss, self.weight) if name]
        in_loss = {id(op) for op in needed_for(self.forward, objective)}
        for op in self.forward:
            for_loss = id(op) in in_loss
            is_local = op.section not in ONCE and all(name in facts for name in op.outputs)
            statistic = (
                self.analysis.statistics.get(op.outputs[0]) if op.outputs and is_local else None
            )
            # If the user says how micro-batches combine, the loss's sums stay as they are.
            estimates = is_local and (self.inferred or not for_loss)
            first, other = (everyone, own) if for_loss else (own, everyone)
            if sizes := self._run_in(op, first, estimates):
                self._sizes[op.key] = sizes
            if other is not first:
                of_sums = (
                    for_loss
                    and is_local
                    and all(facts[name].kind in STATISTICS for name in op.outputs)
                )
                if of_sums and not statistic and not op.overwrites:
                    self._run_in(op, other, estimates)
                else:
                    other.values.update((name, first.values[name]) for name in op.outputs)
            if statistic and estimates:
                self._estimate(statistic, own)
                if for_loss and everyone is not own:
                    self._estimate(statistic, everyone)

    def _estimate(self, statistic: Statistic, batch: BatchView) -> None:
        terms, counter, value = self.terms, statistic.counter, batch.values[statistic.name]
        if statistic.feed_only:
            batch.values[statistic.name] = (batch.mean if statistic.mean else batch.total)(value)
            return
        if not statistic.mean:
            part = terms.one
        elif counter and all(self.analysis.facts[name].feed_only for name in counter.inputs):
            part = terms.ratio(count := self._count(counter), batch.total(count))
        else:
            return
        factor = self._factors[statistic.op.key] = terms.ratio(part, batch.share)
        batch.values[statistic.name] = terms.times(value, factor)

    def _count(self, counter: Op) -> Term:
        return self.operators.results(counter, tuple(self.own.values[n] for n in counter.inputs))[0]

    def _loss_factors(self, batch: BatchView) -> tuple[Term, Term]:
        """What a micro-batch's loss counts for, and what the weighted total is divided by."""
        assert self.graph.loss is not None
        terms, fact = self.terms, self.analysis.facts[self.graph.loss]
        if self.is_whole:
            return terms.one, terms.one
        if self.settings.loss_reduction == "sum":
            return batch.values[self.weight] if self.weight else terms.one, terms.one
        if self.weight:
            return batch.values[self.weight], batch.total(batch.values[self.weight])
        if not self.inferred or fact.kind is not Kind.QUOTIENT or fact.cause is None:
            return batch.share, terms.one
        if rule_of(fact.cause.type).divides:
            name = fact.cause.inputs[1]
            return terms.times(batch.values[name], batch.share), self._whole(name, batch)
        counter = self.analysis.statistics[fact.cause.outputs[0]].counter
        assert counter is not None
        return self._count(counter), batch.total(self._count(counter))

    def _whole(self, name: str, batch: BatchView) -> Term:
        """A function of sums, on the sums of the whole batch."""
        facts = self.analysis.facts
        sums = {each for each, fact in facts.items() if fact.kind is not Kind.NONLINEAR}
        steps = needed_for(self.forward, [name], given=sums)
        values = {}
        for each in sorted(sums & {name, *(read for op in steps for read in op.inputs)}):
            whole = batch.total if self.analysis.adds_up(each) else batch.mean
            values[each] = whole(batch.values[each])
        self.run(steps, values)
        return values[name]

    def _loss(self) -> Term:
        if self.is_whole:
            return self.own.values[self.graph.loss or ""]
        factor, divisor = self._loss_factors(self.own)
        weighted = self.terms.times(self.own.values[self.graph.loss or ""], factor)
        return self.terms.ratio(self.own.total(weighted), divisor)

    def _gradients(self) -> dict[str, Term]:
        """By parameter. A distributed one's is not summed over replicas."""
        graph, terms = self.graph, self.terms
        factor, divisor = self._loss_factors(self.everyone)
        values = dict(self.everyone.values)
        values[graph.loss_gradient or ""] = terms.times(terms.seed, factor)
        constants = self._run_backward(values)
        gradients, site = {}, self.operators.site(Op("accumulate"))
        for parameter, name in graph.gradients.items():
            site.zeros.update(constants.intersection(site.addends(values[name])))
            batch = self.own if graph.is_distributed(parameter) else self.everyone
            total = batch.total(site.accumulated(terms.zero, values[name], factor))
            gradients[parameter] = terms.ratio(total, divisor)
        return gradients

    def _run_backward(self, values: dict[str, Term]) -> set[Term]:
        """Returns the results that the seed does not reach. In a gradient, those are zeros."""
        reached = {self.graph.loss_gradient}
        constants: set[Term] = set()
        of: dict[str, int | None] = {}  # the forward op whose gradient ops made a value
        for op in self.graph.ops:
            if op.role != BACKWARD or self.graph.loss_gradient in op.outputs:
                continue
            sizes = self._sizes.get(op.forward, {}) if op.forward is not None else {}
            operands = [sizes.get(name) or values[name] for name in op.inputs]
            if op.forward is not None and (factor := self._factors.get(op.forward)):
                for index, name in enumerate(op.inputs):
                    if operands[index].depends & GRADIENT and of.get(name) != op.forward:
                        operands[index] = self.terms.times(operands[index], factor)
                of.update(dict.fromkeys(op.outputs, op.forward))
            values.update(zip(op.outputs, self.operators.results(op, tuple(operands))))
            if reached.isdisjoint(op.inputs):
                constants.update(values[name] for name in op.outputs)
            else:
                reached.update(op.outputs)
        return constants
