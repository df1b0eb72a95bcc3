"""Decides which ops run once, on all rows, and which run for each micro-batch.

An op that needs all rows can run once in four places. What needs only the feed runs before the
pipeline starts. What leads to the loss runs between the forward and the backward tasks, unless the
user has turned `whole_batch` off. State that follows the batch moves after the tasks, and then come
the values that are only fetched.
"""

import contextlib
import functools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto

from passes.analysis import refusals
from passes.analysis.batch import BatchAnalysis, analyse_batch
from passes.analysis.batch_facts import INEXACT, KNOWN, STATISTICS, Kind, Why
from passes.analysis.shapes import likely_batch_inputs
from passes.errors import TranspileError
from passes.ir import BACKWARD, FORWARD, Op, Program, Trait
from passes.ops.eager import REGION
from passes.ops.registry import rule_of
from passes.sections import Section
from passes.settings import Settings


class Form(Enum):
    """How an op that runs once gets an operand."""

    SAME = auto()  # it exists once a step already
    JOINED = auto()  # from its micro-batches
    SIZE = auto()  # from the number of rows
    AGAIN = auto()  # its own op runs once too


@dataclass(eq=False)
class OncePhase:
    section: Section
    across_replicas: bool
    moved: set[int] = field(default_factory=set)  # the ops that run only here, by their index
    copied: set[int] = field(default_factory=set)
    wanted: dict[str, Form] = field(default_factory=dict)  # all that its ops read


def likely_inputs(
    program: Program, settings: Settings, replicas: tuple[int, int]
) -> frozenset[str]:
    """Those that have rows. A vector of a fixed size has none if rows would get it refused."""
    inputs = likely_batch_inputs(program)
    is_vector = {name: len(program.types[name].shape) == 1 for name in sorted(inputs)}
    doubtful = (n for n in is_vector if is_vector[n] and program.types[n].is_static)
    others = [inputs - {name} for name in doubtful if name not in program.batch_axes]
    if not others or all(is_vector.values()):
        return inputs
    for guess in (inputs, *others):
        with contextlib.suppress(TranspileError):
            Phases(program, guess, settings, replicas)
            return guess
    return inputs


class Phases:
    def __init__(
        self,
        program: Program,
        inputs: Collection[str],
        settings: Settings,
        replicas: tuple[int, int],
        fetched: Collection[str] = (),
    ) -> None:
        """`replicas` has the number that share a gradient, and the number of all."""
        self.program, self.ops, self.inputs = program, program.ops, inputs
        self.forward = [n for n, op in enumerate(self.ops) if op.role == FORWARD]
        self.made_at = {
            name: n for n, op in enumerate(self.ops) for name in op.outputs if name not in op.inputs
        }
        self.is_split = settings.accumulate_steps * replicas[0] > 1
        self.settings, self.reduction = settings, settings.loss_reduction
        self.may_approximate = settings.whole_batch is False
        self.objective = self.needed([program.loss, program.loss and settings.loss_weight])
        self._differentiated = {op.forward for op in self.ops} - {None}
        self.early, self.tail = (
            OncePhase(s, replicas[0] > 1) for s in (Section.TOTAL, Section.WHOLE)
        )
        self.state, self.metrics = (
            OncePhase(Section.REDUCE, replicas[1] > 1),
            OncePhase(Section.METRICS, settings.fetches_all_rows and replicas[0] > 1),
        )
        self.late: set[int] = set()  # no micro-batch's result for these would be right
        self.dropped: set[int] = set()
        self.snapshots: set[int] = set()  # of the state as the step begins
        self.fetched: list[str] = []  # by `metrics`
        self.analysis: BatchAnalysis = analyse_batch(program, inputs, self.is_split)
        if self.is_split:
            self._find_objective()
            self._check_divisors()
            self._find_late(fetched)
        scaled = (self.is_split or self.is_given) and not self.tail.moved
        if self.analysis.nonlinear and scaled and self._divides_at_the_end():
            op = next(op for op in self.ops if op.key in self.analysis.nonlinear)
            raise refusals.gradient_not_known(op)

    def __iter__(self) -> Iterator[OncePhase]:
        return iter((self.early, self.tail, self.state, self.metrics))

    @property
    def is_given(self) -> bool:
        """Whether the micro-batches' losses are combined as they are, with no inference."""
        return bool(self.reduction or self.settings.loss_weight)

    def unpipelined(self) -> list[str]:
        """The parameters that the ops on the whole batch use."""
        state = self.program.state
        return [n for n in state if state[n].kind == "parameter" and n in self.tail.wanted]

    def needed(self, names: Iterable[str | None]) -> set[int]:
        wanted, found = set(names), set()
        for index in reversed(self.forward):
            if not wanted.isdisjoint(self.ops[index].outputs):
                wanted.update(self.ops[index].inputs)
                found.add(index)
        return found

    def is_metric(self, name: str) -> bool:
        """Whether a fetch of it takes ops that run once, and that otherwise do not run."""
        index = self.made_at.get(name)
        if not self.is_split or index is None or self.ops[index].role != FORWARD:
            return False
        if name == self.program.loss or any(index in phase.moved for phase in self):
            return False
        kind = self.analysis.facts[name].kind
        adds_up = (
            kind in (Kind.BATCH_CONSTANT, Kind.PARTIAL_COUNT, Kind.LINEAR) and not self.is_given
        )
        if self.settings.fetches_all_rows and (statistic := self.analysis.statistics.get(name)):
            adds_up &= not (self.tail.across_replicas and statistic.mean and statistic.counter)
        joins = kind is Kind.INVARIANT or adds_up or self.analysis.blocks(name) is not None
        return index in self.late or not joins

    def shared_feeds(self) -> list[str]:
        """The inputs without rows that are used with the rows of all replicas."""
        read = {name for phase in self if phase.across_replicas for name in phase.wanted}
        return [name for name in self.program.feeds if name in read and name not in self.inputs]

    def is_of_all_replicas(self, name: str) -> bool:
        """Whether a fetch of it is computed from the rows of every replica."""
        by_metrics = name in self.fetched and self.metrics.across_replicas
        once = (each for each in (self.early, self.tail) if each.across_replicas)
        return by_metrics or any(self.made_at.get(name) in each.moved for each in once)

    def has_all_rows(self, name: str) -> bool:
        """Whether a fetch of it has a part for each row of every replica."""
        is_early = self.made_at.get(name) in self.early.moved  # its rows go back to micro-batches
        has_rows = name in self.analysis.facts and self.analysis.has_batch_rows(name)
        return has_rows and not is_early and self.is_of_all_replicas(name)

    def _find_objective(self) -> None:
        """What has the declared number of rows built in can only run for each micro-batch."""
        mixing, fixed = self.objective & self.analysis.mixing, None
        runs_whole = self._runs_whole()
        if runs_whole or not (mixing or self.is_given):
            self.early.moved = self.objective & self.analysis.early
            self._demand(self.early)
            if runs_whole:
                self._grow_tail(mixing)
            if not (fixed := self._with_fixed_rows(self.early) or self._with_fixed_rows(self.tail)):
                return
            self.early, self.tail = (
                OncePhase(p.section, p.across_replicas) for p in (self.early, self.tail)
            )
        self.analysis = self._of_micro_batches
        if fixed and not self.may_approximate and (runs_whole or self._is_inexact()):
            raise refusals.rows_built_in(fixed, self.program)
        if not self.is_given and self._has_inexact_loss():
            self.reduction = "mean"

    def _runs_whole(self) -> bool:
        if self.may_approximate:
            # An evaluation has no backward pass to hold up, so it can always be exact.
            return self._is_inexact() and not (self.program.gradients or self.is_given)
        if self.is_given and (self.first_mixing(self._of_micro_batches) is not None):
            return True
        if self.is_given and any(Trait.SIDE_LOSS in self.ops[n].traits for n in self.objective):
            return True  # the user's way to combine micro-batches is for the loss that they see
        if self.analysis.nonlinear and self._divides_at_the_end():
            return True
        return self._is_inexact() and (bool(self.settings.whole_batch) or not self.is_given)

    @functools.cached_property
    def _of_micro_batches(self) -> BatchAnalysis:
        return analyse_batch(self.program, self.inputs, exact=False)

    def _is_inexact(self) -> bool:
        return bool(self.objective & self.analysis.mixing) or self._has_inexact_loss()

    def _divides_at_the_end(self) -> bool:
        """Whether gradients are off by a factor that is known only after the last micro-batch."""
        if self.is_given:
            return bool(self.settings.loss_weight) and self.reduction != "sum"
        return self.analysis.facts[self.program.loss or ""].kind is Kind.QUOTIENT

    def _has_inexact_loss(self) -> bool:
        loss = self.program.loss
        return loss is not None and self.analysis.facts[loss].kind in INEXACT

    def first_mixing(self, analysis: BatchAnalysis) -> int | None:
        """The first op that mixes rows other than to sum up the batch for the loss."""
        for index in sorted(self.objective & analysis.mixing):
            op = self.ops[index]
            has_rows = any(analysis.facts[name].kind is Kind.ROWS for name in op.outputs)
            is_unknown = analysis.reasons[index] in (Why.NO_RULE, Why.OWN_BACKWARD, Why.EAGER)
            if has_rows or op.overwrites or is_unknown:
                return index
        return None

    def _check_divisors(self) -> None:
        """In `each.sum() / N` with N declared rows, N may stand for the batch's rows, or not."""
        rows, statistics = self.analysis.shapes.symbols.batch.declared, self.analysis.statistics
        if not rows or rows == 1 or (self.is_given and not self.tail.moved):
            return
        for op in (self.ops[index] for index in sorted(self.objective)):
            scales = rule_of(op.type).arithmetic == "scale"
            total = statistics.get(op.inputs[0]) if scales else None
            if total and not total.mean and abs(op.attrs.get("scale", 0) * rows - 1) < 1e-6:
                if not self.may_approximate:
                    raise refusals.divided_by_rows(op, rows)
                self.reduction = "mean"

    def _grow_tail(self, mixing: set[int]) -> None:
        facts, tail = self.analysis.facts, self.tail
        seeds = mixing | {
            index
            for index in self.objective - self.early.moved
            if any(facts[name].kind in STATISTICS - KNOWN for name in self.ops[index].outputs)
        }
        while seeds - tail.moved:
            keys = {self.ops[index].key for index in seeds} - {None}  # "gpu:all" makes copies
            seeds |= {index for index in self.objective if self.ops[index].key in keys}
            tail.moved = self._downstream(seeds, self.objective)
            # A gradient cannot pass through a copy, so what cannot be joined moves too.
            reads = {name for index in tail.moved for name in self.ops[index].inputs}
            seeds = tail.moved | {
                self.made_at[name]
                for name in reads.intersection(self.made_at)
                if facts[name].kind is Kind.ROWS
                and self._form(name, tail) is Form.AGAIN
                and self.ops[self.made_at[name]].key in self._differentiated
            }
        self.early.moved -= tail.moved  # such as an op on the sizes of a value of the tail
        self._demand(self.early)
        tail.moved |= self._backward_of_tail()
        self._demand(tail)
        for name in tail.wanted.keys() & self.program.state.keys():
            if self.program.is_distributed(name) and tail.across_replicas:
                raise refusals.own_on_each_replica(name, self.ops[min(tail.moved)])

    def _backward_of_tail(self) -> set[int]:
        keys = {self.ops[index].key for index in self.tail.moved} - {None}
        made = {name for index in self.tail.moved for name in self.ops[index].outputs}
        found, local = set[int](), set[str]()  # the latter has the gradients of micro-batches
        for index, op in enumerate(self.ops):
            if op.role != BACKWARD:
                continue
            joins = op.forward is None and local.isdisjoint(op.inputs)
            if op.forward in keys or (joins and not made.isdisjoint(op.inputs)):
                found.add(index)
                made.update(op.outputs)
            elif not (made.isdisjoint(op.inputs) and local.isdisjoint(op.inputs)):
                local.update(op.outputs)
        return found

    def _find_late(self, fetched: Collection[str]) -> None:
        analysis, ops = self.analysis, self.ops
        others = set(self.forward) - self.objective
        mixing = others & (analysis.mixing | analysis.early)
        followed = {name for index in mixing for name in ops[index].overwrites}
        writers = {index for index in others if not followed.isdisjoint(ops[index].overwrites)}
        inexact = {
            index
            for index in others
            if any(analysis.facts[n].kind in (*INEXACT, Kind.QUOTIENT) for n in ops[index].outputs)
        }
        after_tail = self._downstream(self.tail.moved, others) - self.tail.moved
        self.late = self._downstream(mixing | writers | inexact | after_tail, others)
        effects = {n for n in self.late if rule_of(ops[n].type).effect or not ops[n].outputs}
        snapshots = {
            n for n in self._downstream(writers, others) if Trait.SNAPSHOT in ops[n].traits
        }
        once = (effects & after_tail) | {n for n in effects if ops[n].type == REGION}
        self.state.moved = {n for n in self.late if ops[n].overwrites} | snapshots | once
        self._demand(self.state)
        local = effects - once
        if fixed := self._with_fixed_rows(self.state):
            if not self.may_approximate or after_tail & self.state.moved:
                raise refusals.rows_built_in(fixed, self.program)
            local |= self.state.moved
            self.state = OncePhase(self.state.section, False)
        roots = self.fetched
        for name in sorted(filter(self.is_metric, fetched)):
            trial = OncePhase(Section.METRICS, False)
            self._demand(trial, [name])
            if not (fixed := self._with_fixed_rows(trial)):
                roots.append(name)
            elif self.may_approximate and self.made_at[name] not in after_tail:
                local.add(self.made_at[name])
            else:
                raise refusals.rows_built_in(fixed, self.program, f"The fetch of `{name}`")
        self._demand(self.metrics, roots)
        # Values of all replicas' rows go only with others of all replicas' rows.
        whole = {name for index in self.tail.moved for name in ops[index].outputs}
        self.metrics.across_replicas |= self.tail.across_replicas and bool(
            whole & self.metrics.wanted.keys()
        )
        # Paddle's autodiff takes the shape of a metric that has overwritten another value.
        backward = {name for op in ops if op.role == BACKWARD for name in op.inputs}
        local |= {n for n in self.late - after_tail if not backward.isdisjoint(ops[n].outputs)}
        local |= self.needed(name for index in local for name in ops[index].inputs)
        self.dropped = self.late - local - self.state.moved

    def _downstream(self, seeds: set[int], among: set[int]) -> set[int]:
        found, names = set(seeds), set[str]()
        for index in self.forward:
            op = self.ops[index]
            if index in seeds or (index in among and not names.isdisjoint(op.inputs)):
                found.add(index)
                names.update(op.outputs)
        return found

    def _demand(self, phase: OncePhase, roots: Iterable[str] = ()) -> None:
        """Finds what a phase's ops read, and the ops that must run there too for it."""
        phase.wanted, phase.copied = {name: self._form(name, phase) for name in roots}, set()
        if not phase.wanted and not phase.moved:
            return
        for index in reversed(range(len(self.ops))):
            op = self.ops[index]
            if index not in phase.moved:
                if not any(phase.wanted.get(name) is Form.AGAIN for name in op.outputs):
                    continue
                phase.copied.add(index)
            phase.wanted.update((name, self._form(name, phase)) for name in op.inputs)
        for name, form in phase.wanted.items():
            maker = self.made_at.get(name, -1)
            if form is Form.SAME and maker >= 0 and self._is_steady_snapshot(maker):
                self.snapshots.add(maker)

    def _form(self, name: str, phase: OncePhase) -> Form:
        index, fact = self.made_at.get(name), self.analysis.facts.get(name)
        if index is None:
            return Form.JOINED if name in self.inputs else Form.SAME
        if index in phase.moved or self._is_steady_snapshot(index):
            return Form.SAME
        has_rows = fact is not None and fact.kind is Kind.ROWS
        if index in self.early.moved:
            return Form.JOINED if has_rows else Form.SAME
        if index in self.tail.moved or index in self.state.moved:
            return Form.SAME
        if fact is None or index in self.late:
            return Form.AGAIN
        if fact.kind is not Kind.BATCH_CONSTANT and self.analysis.coefficients(name) is not None:
            return Form.SIZE if self.ops[index].inputs else Form.AGAIN
        joins = has_rows and phase is not self.early and self.analysis.blocks(name) is not None
        return Form.JOINED if joins else Form.AGAIN

    def _is_steady_snapshot(self, index: int) -> bool:
        """Whether it copies state before any op has changed that by the batch."""
        op = self.ops[index]
        if Trait.SNAPSHOT not in op.traits or index in self.late:
            return False
        return not any(
            n < index and op.inputs[0] in self.ops[n].overwrites for n in self.analysis.mixing
        )

    def _with_fixed_rows(self, phase: OncePhase) -> Op | None:
        found = (phase.moved | phase.copied) & self.analysis.fixed_rows
        return self.ops[min(found)] if found else None
