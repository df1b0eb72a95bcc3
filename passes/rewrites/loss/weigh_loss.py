from collections.abc import Collection
from dataclasses import dataclass, replace

from passes.analysis.batch import BatchAnalysis
from passes.analysis.batch_facts import BatchFact, Kind
from passes.analysis.dataflow import forward_ops, needed_for, producers
from passes.ir import BACKWARD, REPLICA_SHARE, ROW_FACTOR, Op, Program, Scaling
from passes.mesh import REPLICAS_RING
from passes.rewrites.builder import Builder, at
from passes.rewrites.loss.estimates import Estimates, View
from passes.sections import Section

FACTOR = "@loss_weight"
DIVISOR, STEP_LOSS = "@weight_total", "@step_loss"


@dataclass(frozen=True)
class WeighLoss:
    """Decides what each micro-batch counts for, in the gradient and in the fetched loss.

    Most losses are a mean over rows once `Estimates` has rewritten them. If the factors are known
    only after the forward pass (`weight`, or a count that the model decides), their total is
    divided out of the gradients at the end of the step.

    Before: F: loss = mean(each)
    After:  F: @loss_weight = convert(@row_weight)    @step_loss += weigh(loss, @replica_share)
            report: broadcast(@step_loss)
    """

    analysis: BatchAnalysis
    micro_batches: int
    replicas: int
    reduction: str | None = None
    weight: str | None = None
    metrics: Collection[str] = ()  # fetched values that are computed once already

    def __call__(self, program: Program) -> Program:
        out = Builder(program)
        maker = producers(program.ops).get(program.loss or "")
        is_whole = bool(maker and maker.section == Section.WHOLE)
        given = bool(self.reduction or self.weight) or self.micro_batches * self.replicas == 1
        given = given and not is_whole
        objective = [name for name in (program.loss, self.weight) if name]
        untouched = {id(op) for op in needed_for(forward_ops(program), objective) if given}
        batch = Estimates(out, self.analysis, self.replicas, untouched)
        if (
            program.loss
            and not (given or is_whole)
            and self.analysis.facts[program.loss].kind is Kind.QUOTIENT
        ):
            # The count is the gradient's factor, even where the loss does not read it.
            quotient = self.analysis.facts[program.loss].cause
            objective += [self.analysis.denominator(quotient)] if quotient else []
        batch.rewrite(objective)
        # The ops that follow are forward ops, and must come before the backward ops in the list.
        first = next((i for i, op in enumerate(out.ops) if op.role == BACKWARD), len(out.ops))
        out.ops, later = out.ops[:first], out.ops[first:]
        aliases = {**program.aliases, **{old: (new,) for old, new in batch.replica.names.items()}}
        aliases.update((name, program.aliases[name]) for name in self.metrics)
        scaling = Scaling()
        if program.loss:
            where = Op("", section=Section.F, stage=maker.stage if maker else 0)
            fact = self.analysis.facts[program.loss]
            if is_whole:
                scaling = self._once(out, replace(where, section=Section.WHOLE), program.loss)
            elif given:
                scaling = self._as_given(out, where, program.loss)
            elif fact.kind is Kind.QUOTIENT:
                scaling = self._by_count(out, where, batch, fact)
            else:
                scaling = self._by_rows(out, where, batch.replica[program.loss])
            out.share(STEP_LOSS, program.rank_of(where), Section.REPORT)
            aliases[program.loss] = (STEP_LOSS,)
        out.ops += later
        batch.share_totals()
        return out.finish(aliases=aliases, scaling=scaling)

    def _once(self, out: Builder, where: Op, loss: str) -> Scaling:
        """The loss is the whole batch's already, and so its gradient's seed is 1."""
        slots = float(self.micro_batches * self.replicas)
        out.add(where, "fill_constant", (), FACTOR, out.real, value=slots)
        out.add(where, "convert", [loss], STEP_LOSS, out.types[loss])
        return Scaling(FACTOR)

    def _by_rows(self, out: Builder, where: Op, loss: str) -> Scaling:
        out.add(where, "convert", [ROW_FACTOR], FACTOR, out.real)
        out.total(where, loss, STEP_LOSS, REPLICA_SHARE)
        return Scaling(FACTOR)

    def _as_given(self, out: Builder, where: Op, loss: str) -> Scaling:
        slots, rank = self.micro_batches * self.replicas, out.program.rank_of(where)
        if self.weight is None and self.reduction != "sum":
            return self._by_rows(out, where, loss)
        if self.weight:
            factor = out.add(where, "convert", [self.weight], f"{FACTOR}.given", out.real)
        else:
            factor = out.add(where, "fill_constant", (), f"{FACTOR}.one", out.real, value=1.0)
        if self.reduction == "sum":
            out.add(where, "scale", [factor], FACTOR, out.real, scale=float(slots))
            out.total(where, loss, STEP_LOSS, factor)
            return Scaling(FACTOR, may_be_zero=bool(self.weight))
        out.add(where, "convert", [factor], FACTOR, out.real)
        total = out.total(where, factor, f"{FACTOR}@BATCH")
        self._report_ratio(out, where, loss, factor, total)
        if out.program.gradients:
            out.add(at(rank, Section.REDUCE), "scale", [total], DIVISOR, out.real, scale=1 / slots)
            if self.replicas > 1:
                out.update(at(rank, Section.REDUCE), "all_reduce", DIVISOR, ring_id=REPLICAS_RING)
            out.share(DIVISOR, rank, Section.REDUCE)
        return Scaling(FACTOR, True, DIVISOR)

    def _by_count(self, out: Builder, where: Op, batch: Estimates, fact: BatchFact) -> Scaling:
        """Takes a micro-batch's denominator for its factor, and divides by the whole batch's."""
        assert fact.cause is not None and out.program.loss is not None
        count, rank = self.analysis.denominator(fact.cause), out.program.rank_of(where)
        everyone, replica = batch.everyone, batch.replica
        out.add(where, "weigh", (ROW_FACTOR, everyone[count]), FACTOR, out.real)
        operands = replica.share, replica[count]
        factor = out.add(where, "weigh", operands, f"{FACTOR}.replica", out.real)
        total = self._count_of_batch(out, where, count, replica, across=False)
        self._report_ratio(out, where, replica[out.program.loss], factor, total)
        if out.program.gradients:
            if everyone is not replica:
                total = self._count_of_batch(out, where, count, everyone, across=True)
            out.add(at(rank, Section.REDUCE), "convert", [total], DIVISOR, out.real)
            out.share(DIVISOR, rank, Section.REDUCE)
        return Scaling(FACTOR, True, DIVISOR)

    def _count_of_batch(self, out: Builder, where: Op, count: str, view: View, across: bool) -> str:
        """Adds up the sums that a denominator is made of, and computes it once from those."""
        facts, after = self.analysis.facts, at(out.program.rank_of(where), Section.REDUCE)
        sums = {name for name, fact in facts.items() if fact.kind is not Kind.NONLINEAR}
        steps = needed_for(forward_ops(out.program), [count], given=sums)
        names: dict[str, str] = {}
        for name in dict.fromkeys([count, *(name for op in steps for name in op.inputs)]):
            if name in sums:
                share = None if self.analysis.adds_up(name) else view.share
                total = out.total(where, view[name], f"{name}{view.suffix}.sum", share)
                if across:
                    out.update(after, "all_reduce", total, ring_id=REPLICAS_RING)
                names[name] = out.add(after, "convert", [total], f"{total}.cast", out.types[name])
        for op in steps:
            out.copy(op, names, f"{view.suffix}.final", after)
        return names[count]

    @staticmethod
    def _report_ratio(out: Builder, where: Op, loss: str, factor: str, total: str) -> None:
        weighted = out.total(where, loss, f"{STEP_LOSS}.weighted", factor)
        report = at(out.program.rank_of(where), Section.REPORT)
        out.add(report, "ratio", (weighted, total), STEP_LOSS, out.types[weighted])
