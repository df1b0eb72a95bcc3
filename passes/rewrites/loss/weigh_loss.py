from __future__ import annotations

from dataclasses import dataclass

from passes.analysis.batch import Rows
from passes.analysis.dataflow import forward_ops, needed_for, producers
from passes.analysis.dependence import Fact, Kind
from passes.errors import TranspileError
from passes.ir import BACKWARD, REPLICA_SHARE, ROW_WEIGHT, Op, Program
from passes.rewrites.builder import Builder, at
from passes.rewrites.loss.expose_count import denominator
from passes.rewrites.loss.whole_batch import View, WholeBatch
from passes.rings import REPLICAS_RING

WEIGHT = "@loss_weight"  # what a micro-batch's gradient counts for, up to DIVISOR
DIVISOR = "@weight_total"  # the mean of WEIGHT over micro-batches and replicas, if it is not 1
GIVEN_WEIGHT = "@loss_weight.given"
STEP_LOSS = "@step_loss"


@dataclass(frozen=True)
class WeighLoss:
    """Decides what each micro-batch counts for, in the gradient and in the fetched loss.

    Most losses are a mean over rows once `WholeBatch` has rewritten them. If the weights are known
    only after the forward pass (`weight`, or a count that the model decides), their total is
    divided out of the gradients at the end of the step.

    Before: F: loss = mean(each)
    After:  F: @loss_weight = convert(@row_weight)    @step_loss += weigh(loss, @replica_share)
            report: broadcast(@step_loss)
    """

    rows: Rows
    micro_batches: int
    replicas: int
    reduction: str | None = None
    weight: str | None = None

    def __call__(self, program: Program) -> Program:
        out = Builder(program)
        given = bool(self.reduction or self.weight) or self.micro_batches * self.replicas == 1
        objective = [name for name in (program.loss, self.weight) if name]
        untouched = {id(op) for op in needed_for(forward_ops(program), objective) if given}
        batch = WholeBatch(out, self.rows, self.replicas, untouched)
        if program.loss and not given and self.rows.facts[program.loss].kind is Kind.QUOTIENT:
            # The count weights the gradient, even where the loss does not read it.
            quotient = self.rows.facts[program.loss].cause
            objective += [denominator(quotient)] if quotient else []
        batch.rewrite(objective)
        # The ops that follow are forward ops, and must come before the backward ops in the list.
        first = next((i for i, op in enumerate(out.ops) if op.role == BACKWARD), len(out.ops))
        out.ops, later = out.ops[:first], out.ops[first:]
        aliases = {**program.aliases, **{old: (new,) for old, new in batch.replica.names.items()}}
        if program.loss:
            maker = producers(program.ops).get(program.loss)
            where = Op("", section="F", stage=maker.stage if maker else 0)
            fact = self.rows.facts[program.loss]
            if given:
                self._as_given(out, where, program.loss)
            elif fact.kind is Kind.QUOTIENT:
                self._by_count(out, where, batch, fact)
            else:
                self._refuse_inexact(program, fact)
                self._by_rows(out, where, batch.replica.names.get(program.loss, program.loss))
            out.share(STEP_LOSS, program.rank_of(where), "report")
            aliases[program.loss] = (STEP_LOSS,)
        out.ops += later
        batch.share_totals()
        return out.finish(aliases=aliases)

    def _refuse_inexact(self, program: Program, fact: Fact) -> None:
        if fact.kind not in (Kind.NONLINEAR, Kind.OPAQUE) or not program.gradients:
            return
        assert fact.cause is not None
        raise TranspileError(
            f"The loss cannot be split into micro-batches exactly: `{fact.cause.type}` makes it "
            "something else than a weighted total of means and sums over rows.\n"
            'Rewrite the loss as such a total, or pass loss_reduction="mean" or "sum", or a '
            "loss_weight, to say how the micro-batches' losses should be combined.",
            fact.cause.source,
        )

    def _by_rows(self, out: Builder, where: Op, loss: str) -> None:
        out.add(where, "convert", [ROW_WEIGHT], WEIGHT, out.real)
        out.total(where, loss, STEP_LOSS, REPLICA_SHARE)

    def _as_given(self, out: Builder, where: Op, loss: str) -> None:
        slots, rank = self.micro_batches * self.replicas, out.program.rank_of(where)
        if self.weight is None and self.reduction != "sum":
            self._by_rows(out, where, loss)
            return
        if self.weight:
            weight = out.add(where, "convert", [self.weight], GIVEN_WEIGHT, out.real)
        else:
            weight = out.add(where, "fill_constant", (), f"{WEIGHT}.one", out.real, value=1.0)
        if self.reduction == "sum":
            out.add(where, "scale", [weight], WEIGHT, out.real, scale=float(slots))
            out.total(where, loss, STEP_LOSS, weight)
            return
        out.add(where, "convert", [weight], WEIGHT, out.real)
        total = out.total(where, weight, f"{WEIGHT}@BATCH")
        self._report_ratio(out, where, loss, weight, total)
        if out.program.gradients:
            out.add(at(rank, "reduce"), "scale", [total], DIVISOR, out.real, scale=1 / slots)
            if self.replicas > 1:
                out.update(at(rank, "reduce"), "all_reduce", DIVISOR, ring_id=REPLICAS_RING)
            out.share(DIVISOR, rank, "reduce")

    def _by_count(self, out: Builder, where: Op, batch: WholeBatch, fact: Fact) -> None:
        """Weights a micro-batch by its denominator, and divides by the whole batch's."""
        assert fact.cause is not None and out.program.loss is not None
        count, rank = denominator(fact.cause), out.program.rank_of(where)
        everyone, replica = batch.everyone, batch.replica
        factors = ROW_WEIGHT, everyone.names.get(count, count)
        out.add(where, "weigh", factors, WEIGHT, out.real)
        factors = replica.share, replica.names.get(count, count)
        weight = out.add(where, "weigh", factors, f"{WEIGHT}.replica", out.real)
        total = self._count_of_batch(out, where, count, replica, across=False)
        loss = replica.names.get(out.program.loss, out.program.loss)
        self._report_ratio(out, where, loss, weight, total)
        if out.program.gradients:
            if everyone is not replica:
                total = self._count_of_batch(out, where, count, everyone, across=True)
            out.add(at(rank, "reduce"), "convert", [total], DIVISOR, out.real)
            out.share(DIVISOR, rank, "reduce")

    def _count_of_batch(self, out: Builder, where: Op, count: str, view: View, across: bool) -> str:
        """Adds up the sums that a denominator is made of, and computes it once from those."""
        facts, after = self.rows.facts, at(out.program.rank_of(where), "reduce")
        sums = {name for name, fact in facts.items() if fact.kind is not Kind.NONLINEAR}
        steps = needed_for(forward_ops(out.program), [count], given=sums)
        names: dict[str, str] = {}
        for name in dict.fromkeys([count, *(name for op in steps for name in op.inputs)]):
            if name in sums:
                share = None if facts[name].kind is Kind.TALLY else view.share
                total = out.total(
                    where, view.names.get(name, name), f"{name}{view.suffix}.sum", share
                )
                if across:
                    out.update(after, "all_reduce", total, ring_id=REPLICAS_RING)
                names[name] = out.add(after, "convert", [total], f"{total}.cast", out.types[name])
        for op in steps:
            out.copy(op, names, f"{view.suffix}.final", after)
        return names[count]

    @staticmethod
    def _report_ratio(out: Builder, where: Op, loss: str, weight: str, total: str) -> None:
        weighted = out.total(where, loss, f"{STEP_LOSS}.weighted", weight)
        report = at(out.program.rank_of(where), "report")
        out.add(report, "ratio", (weighted, total), STEP_LOSS, out.types[weighted])
