from collections import defaultdict
from dataclasses import dataclass, field

from passes.analysis.batch import BatchAnalysis
from passes.analysis.batch_facts import STATISTICS, Statistic
from passes.analysis.dataflow import forward_ops, needed_for, producers
from passes.ir import (
    BACKWARD,
    FORWARD,
    GLOBAL_ROWS,
    GLOBAL_SHARE,
    REPLICA_ROWS,
    REPLICA_SHARE,
    ROWS,
    Op,
)
from passes.mesh import REPLICAS_RING
from passes.rewrites.builder import Builder, at
from passes.sections import AFTER_TASKS, Section


@dataclass
class View:
    """A batch that statistics are taken over: one replica's, or that of all replicas."""

    suffix: str
    share: str
    rows: str
    names: dict[str, str] = field(default_factory=dict)

    def __getitem__(self, name: str) -> str:
        return self.names.get(name, name)


class Estimates:
    """Rewrites sums and counts over rows, so that each micro-batch speaks for the whole batch.

    A sum is scaled up by the micro-batch's share of the rows. A count that needs only the feed is
    taken for the whole batch before the pipeline starts. Whatever is linear in the sums is then a
    mean over micro-batches, weighted by rows. The loss is computed twice if there are replicas:
    over all of them for the gradient, and over this one for the user.

    Before: F: s = sum(each)    n = sum(mask)    loss = divide(s, n)
    After:  count: n@BATCH += sum(mask)
            F: s = sum(each)    s@BATCH = weigh(s, 1 / share)    loss = divide(s@BATCH, n@BATCH)
    """

    def __init__(
        self, out: Builder, analysis: BatchAnalysis, replicas: int, untouched: set[int]
    ) -> None:
        """`untouched` holds the ids of ops to leave as they are."""
        self.out, self.program = out, out.program
        self.analysis, self.untouched = analysis, untouched
        self.replica = View("@BATCH", REPLICA_SHARE, REPLICA_ROWS)
        self.everyone = View("@GLOBAL", GLOBAL_SHARE, GLOBAL_ROWS) if replicas > 1 else self.replica
        self.forward = forward_ops(self.program)
        self._factors: dict[int | None, str] = {}  # by the key of a scaled statistic
        self._sizes: dict[int | None, dict[str, str]] = {}  # what each op read, by its key
        self._totals: list[tuple[str, int]] = []
        self._counted: dict[int | None, dict[str, str]] = defaultdict(dict)

    def rewrite(self, objective: list[str]) -> None:
        for_gradient = {id(op) for op in needed_for(self.forward, objective)}
        made_by = producers(self.program.ops)
        for op in self.program.ops:
            if op.section in (Section.TOTAL, Section.WHOLE, *AFTER_TASKS, Section.COUNT):
                self.out.ops.append(op)
            elif op.role == FORWARD and id(op) not in self.untouched:
                both = id(op) in for_gradient and self.everyone is not self.replica
                self._forward(op, [self.everyone, self.replica] if both else [self.replica])
            elif op.role == BACKWARD:
                self._backward(op, made_by)
            else:
                self.out.ops.append(op)

    def _forward(self, op: Op, views: list[View]) -> None:
        statistic = self.analysis.statistics.get(op.outputs[0]) if op.outputs else None
        if statistic and statistic.feed_only:
            for view in views:
                view.names[statistic.name] = self._count(op, view, statistic.mean)
            return
        self._sizes[op.key] = self._whole_sizes(op, views[0])
        self.out.ops.append(op.reading(self._sizes[op.key]).reading(views[0].names))
        if statistic:
            for view in views:
                self._scale(statistic, view, leads=view is views[0])
        elif len(views) > 1 and self._is_tail(op):
            own = op.reading(self._whole_sizes(op, self.replica))
            self.out.copy(own, self.replica.names, self.replica.suffix)

    def _whole_sizes(self, op: Op, view: View) -> dict[str, str]:
        """The batch's own, for the sizes that an op computes with."""
        names = {}
        for name in self.analysis.sizes_read_by(op):
            new = names[name] = f"{name}{view.suffix}.{op.stage}"
            if new not in self.out.types:
                operands, powers = (name, ROWS, view.rows), self.analysis.powers(name)
                self.out.add(op, "scale_size", operands, new, self.out.types[name], powers=powers)
        return names

    def _is_tail(self, op: Op) -> bool:
        differs = self.analysis.sizes_read_by(op) or self.replica.names.keys() & op.inputs
        return (
            bool(differs)
            and not op.overwrites
            and all(self.analysis.facts[name].kind in STATISTICS for name in op.outputs)
        )

    def _scale(self, statistic: Statistic, view: View, leads: bool) -> None:
        op, name, out = statistic.op, statistic.name, self.out
        counter, factor = statistic.counter, f"{name}{view.suffix}.factor"
        if not statistic.mean:
            out.add(op, "reciprocal", [view.share], factor, out.real)
        elif counter and all(self.analysis.facts[read].feed_only for read in counter.inputs):
            if leads:
                out.ops.append(counter)
                out.types[counter.outputs[0]] = out.real
            counts = counter.outputs[0], self._count(counter, view, mean=False)
            part = out.add(op, "ratio", counts, f"{name}{view.suffix}.share", out.real)
            out.add(op, "ratio", (part, view.share), factor, out.real)
        else:
            return
        view.names[name] = out.add(op, "weigh", (name, factor), name + view.suffix, out.types[name])
        if leads and op.key is not None:
            self._factors[op.key] = factor

    def _backward(self, op: Op, made_by: dict[str, Op]) -> None:
        factor = self._factors.get(op.forward)
        if op.forward is not None:
            op = op.reading(self._sizes.get(op.forward, {}))
        if factor is None:
            self.out.ops.append(op.reading(self.everyone.names))
            return
        incoming = {}
        for name in op.inputs:
            maker = made_by.get(name)
            if maker and maker.role == BACKWARD and maker.forward != op.forward:
                new = incoming[name] = f"{name}@SCALED.{op.forward}"
                if new not in self.out.types:
                    self.out.add(op, "weigh", (name, factor), new, self.out.types[name])
        self.out.ops.append(op.reading(self.everyone.names).reading(incoming))

    def _count(self, op: Op, view: View, mean: bool) -> str:
        """Takes a statistic of the feed for the whole batch, before the pipeline starts."""
        steps = [*needed_for(self.forward, op.inputs), op]
        where = Op("", section=Section.COUNT, stage=self._stage_with_inputs(steps))
        names = self._counted[where.stage]
        for step in steps:
            if step.outputs[0] not in names:
                self.out.copy(step, names, f"@EARLY.{where.stage}", where)
        name = op.outputs[0]
        total = self.out.total(where, names[name], name + view.suffix, view.share if mean else None)
        rank = self.program.rank_of(where)
        once = at(rank, Section.TOTAL)
        if view is not self.replica:
            self.out.update(once, "all_reduce", total, ring_id=REPLICAS_RING)
        if self.out.types[total] != (result := self.out.types[name]):
            total = self.out.add(once, "convert", [total], f"{total}.cast", result)
        self._totals.append((total, rank))
        return total

    def _stage_with_inputs(self, steps: list[Op]) -> int | None:
        """A rank may be given only the inputs of its own stages, so count where they all are."""
        external = {*self.program.feeds, *self.program.state}
        wanted = {name for op in steps for name in op.inputs} & external
        reads: dict[int | None, set[str]] = defaultdict(set)
        for op in self.forward:
            reads[op.stage].update(external.intersection(op.inputs))
        stages = [steps[-1].stage, *reads]
        return next((stage for stage in stages if wanted <= reads[stage]), stages[0])

    def share_totals(self) -> None:
        """Sends the early totals to the other ranks, if any reads them."""
        for name, owner in self._totals:
            readers = {self.program.rank_of(op) for op in self.out.ops if name in op.inputs}
            if readers - {owner}:
                self.out.share(name, owner, Section.TOTAL)
