"""Runs one step of a compiled program on this rank."""

import contextlib
import functools
import time
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from passes import progress
from passes.analysis.dataflow import producers
from passes.analysis.idle import idle_version
from passes.analysis.sharding.experts import ops_at
from passes.compile import Compiled
from passes.ir import ROW_SCALARS, ROWS
from passes.mesh import Axes
from passes.rewrites.comm.sync_streams import with_syncs
from passes.schedules.timeline import Span
from passes.sections import AFTER_TASKS, Section, SectionKey
from passes.sharding import Sharding
from transpiler.bindings import heap, tensors
from transpiler.bindings.arrays import widened
from transpiler.bindings.executor import ops_in_order
from transpiler.runtime.eager_code import EagerCode
from transpiler.runtime.fetches import join
from transpiler.runtime.given import Given
from transpiler.runtime.handshake import Batch
from transpiler.runtime.interpreter import Backend, Frame, Interpreter
from transpiler.runtime.row_parts import cut_rows
from transpiler.runtime.step_errors import locate
from transpiler.runtime.units import sections_of
from transpiler.runtime.whole_steps import undone_on_overflow


@dataclass(frozen=True)
class Step:
    arrays: Mapping[str, np.ndarray]
    batch: Batch
    number: int
    shared_seed: int = 0
    seed: int | None = None  # the first tensor rank's, if that is another rank
    program_id: Hashable = None  # equal on ranks that run the same compiled program
    eager: EagerCode | None = None


@dataclass(frozen=True)
class StepRecord:
    """What `last_step` needs of a training step, beside the runner's own values."""

    batch: Batch
    shapes: Mapping[str, tuple[int, ...]]  # of this rank's inputs
    fetched: dict[str, np.ndarray]  # the loss, and what metrics are made of


@contextlib.contextmanager
def _building_executors() -> Iterator[None]:
    with heap.tensors_apart(), progress.doing("the first step"):
        yield


class Runner:
    def __init__(self, compiled: Compiled, at: Axes, backend: Backend) -> None:
        self.compiled, self.program, self.device = compiled, compiled.program, backend.device
        own = (op for op in self.program.ops if self.program.rank_of(op) == at.pipeline)
        ops = list(ops_at(own, self.program, at))
        self.interpreter = Interpreter(sections_of(ops), self.program.state, backend)
        if self.device.backend != "gloo":  # whose messages describe themselves
            self.interpreter.host.context.steady = compiled.steady_edges
            self.interpreter.host.context.sizes = compiled.steady_sizes
        self._idle = self._idle_interpreter(at, backend)
        self._read = dict.fromkeys(name for op in ops for name in op.inputs)
        self.rank = compiled.plan.layout.mesh.rank_at(at)
        self.spans: list[Span] = []  # of the latest step, by `time.perf_counter`
        self._computed = producers(op for op in ops if op.type != "recv_v2").keys()
        self.before_writing: Callable[[], None] = lambda: None  # to the state
        writes = [(op, name) for op in ops for name in op.outputs if name in self.program.state]
        self._writers = {op.section_key for op, _ in writes}
        self._statistics = {name for op, name in writes if op.section not in AFTER_TASKS}
        is_shared_out = compiled.plan.gradient_replicas > 1 and not compiled.phases.tail.moved
        names = [self.program.loss, self.program.scaling.factor] if is_shared_out else []
        self._objective = frozenset(filter(None, names))
        self.lengths: dict[str, int] = {}  # of the latest step's rows of tokens
        self.record: StepRecord | None = None
        self.flops: dict[Hashable, Counter[str]] = {}  # by the shapes of a replica's inputs
        self._losses: list[dict[str, tensors.Tensor]] = []
        self._has_run = False
        self._order = [
            (task.section_key, task.micro_batch, "{} of stage {}, micro-batch {}".format(*task))
            for task in self.program.orders[at.pipeline]
        ]

    def run(self, step: Step, wanted: Collection[str]) -> dict[str, np.ndarray]:
        """Returns those of the wanted values that this rank computes or holds."""
        sources = {name: self._source_of(name) for name in wanted}
        watched = map(self._source_of, step.eager.watched if step.eager else ())
        keep = frozenset(filter(None, [*sources.values(), *watched])) | self._objective
        fed, alike = step.batch.lengths, self.compiled.plan.tokens.lengths.items()
        self.lengths = {name: fed[each] for name, names in alike for each in names if each in fed}
        self.interpreter.host.context.lengths = self.lengths
        given = Given(self.compiled, step.arrays, step.batch, self.device.place)
        if self.device.name != "cpu":
            given.upload(self._read)
        frames = [
            Frame(functools.partial(given.tensor, n)) for n in range(step.batch.micro_batches)
        ]
        context, generator = self.interpreter.host.context, self.device.get_rng_state()
        context.seed = self.device.initial_seed() if step.seed is None else step.seed
        context.replica_rows = step.batch.replica_rows
        context.shared_seed, context.step, context.eager = step.shared_seed, step.number, step.eager
        self.interpreter.given = functools.partial(given.tensor, 0)
        self._batch, self._program_id = step.batch, step.program_id
        self.interpreter.host.arrivals.clear()
        self.spans, self.interpreter.busy_seconds = [], 0.0
        self.interpreter.values.clear()
        found_inf = self.program.scaling.found_inf
        updates = (
            step.number + 1
        ) % self.compiled.plan.settings.gradient_merge_configs.k_steps == 0
        undo = undone_on_overflow(self.interpreter, self._statistics, found_inf, updates)
        first = contextlib.nullcontext() if self._has_run else _building_executors()
        self._has_run = True
        try:
            with ops_in_order(), first, undo:
                self._run_sections(frames, keep)
        finally:
            self.device.set_rng_state(generator)
            context.eager = None
        self.interpreter.host.drain()
        self.interpreter.given = self.interpreter.values.__getitem__  # lets go of the feed
        complete = (frame.kept for frame in frames if self._objective <= frame.kept.keys())
        self._losses = [{name: kept[name] for name in self._objective} for kept in complete]
        lasting = {*self.program.gradients.values(), found_inf, self.program.scaling.divisor}
        found = {name: self._fetch(name, each, step, frames) for name, each in sources.items()}
        for name in self.interpreter.values.keys() - lasting:
            del self.interpreter.values[name]  # `last_step` reads only those
        return {name: array for name, array in found.items() if array is not None}

    def has_overflowed(self) -> bool:
        """Whether the latest step did."""
        flag = self.interpreter.values.get(self.program.scaling.found_inf or "")
        return flag is not None and bool(tensors.to_array(flag).any())

    def share_of_loss(self) -> float | None:
        """What this replica has added to the loss of all, if they take it a micro-batch at a time.

        Each micro-batch's loss counts as its gradient does. Only the loss's own rank has any.
        """
        if not self._objective:
            return None
        scaling, plan, total = self.program.scaling, self.compiled.plan, 0.0
        for kept in self._losses:
            if factor := _number(kept[scaling.factor or ""]):  # else the loss may be NaN
                total += factor * _number(kept[self.program.loss or ""])
        divisor = _number(self.interpreter.values[scaling.divisor]) if scaling.divisor else 1.0
        return total and total / (divisor * plan.settings.accumulate_steps * plan.gradient_replicas)

    def sharding_of(self, name: str) -> Sharding:
        """That of what `run` returns for a value."""
        is_state = name in self.program.state
        return self.program.sharding_of(name if is_state else self._source_of(name) or "")

    def take_over(self, other: "Runner") -> None:
        """Shares the gradients' memory with the runner of the step before."""
        self.interpreter.host.buckets = other.interpreter.host.buckets
        other.interpreter.values.clear()

    def _run_sections(self, frames: list[Frame], keep: frozenset[str]) -> None:
        self._run(SectionKey(Section.BEGIN), "the start of the step", keep)
        for index, frame in enumerate(frames):
            self._run(SectionKey(Section.COUNT), "counting the batch", keep, index, frame)
        empty = range(len(frames), self.compiled.plan.settings.accumulate_steps)
        idle_frames = {index: Frame(self.interpreter.given) for index in empty if self._idle}
        for frame in idle_frames.values():
            self._run_idle(SectionKey(Section.COUNT), "counting the batch", frame)
        self._run(SectionKey(Section.TOTAL), "counting the batch", keep)
        for key, index, task in self._order:
            if key.section == Section.WHOLE:
                self._run(key, "the ops on the whole batch", keep)
            elif index < len(frames):
                self._run(key, task, keep, index, frames[index])
            elif idle_frames:
                self._run_idle(key, task, idle_frames[index])
        for section in AFTER_TASKS:
            if section == Section.UPDATE and (eager := self.interpreter.host.context.eager):
                self.interpreter.host.drain()
                eager.before_update(self._values_of(eager.watched, frames))
            has_rows = frames or self.compiled.phases.metrics.across_replicas
            if has_rows or section != Section.METRICS:
                self._run(SectionKey(section), f"the step's {section}", keep)

    def _values_of(
        self, names: Collection[str], frames: list[Frame]
    ) -> Iterator[tuple[str, tensors.Tensor]]:
        tables = [self.interpreter.values, *(frame.kept for frame in frames)]
        for name in names:
            source = self._source_of(name) or ""
            yield from ((name, each[source]) for each in tables if source in each)

    def _run(
        self,
        key: SectionKey,
        task: str,
        keep: frozenset[str],
        micro_batch: int | None = None,
        frame: Frame | None = None,
    ) -> None:
        if key in self._writers:
            self.before_writing()
        if key in self.interpreter.sections:
            context, start = self.interpreter.host.context, time.perf_counter()
            context.task, context.micro_batch = task, micro_batch or 0
            progress.at(task)
            if frame and context.steady:
                rows = self._batch.rows_of(context.micro_batch)
                context.shapes = self._program_id, self._batch, rows
            if frame and self.compiled.phases.early.moved:
                context.rows = self._bounds(
                    *self._batch.bounds(context.micro_batch, self._batch.rows)
                )
            try:
                self.interpreter.run(key, keep, frame)
            except Exception as error:
                locate(error, task)
                raise
            end = time.perf_counter()
            self.spans.append(Span(self.rank, str(key.section), key.stage, micro_batch, start, end))

    def _idle_interpreter(self, at: Axes, backend: Backend) -> Interpreter | None:
        """For empty micro-batches, if other replicas wait for this one in them."""
        program, sections = self.program, self.interpreter.sections
        route = [
            SectionKey(Section.COUNT),
            *(task.section_key for task in program.orders[at.pipeline]),
        ]
        units = (unit for key in dict.fromkeys(route) for unit in sections.get(key, ()))
        given = [*self.compiled.batch_inputs, ROWS, *ROW_SCALARS]
        rings = {ring.id: ring for ring in program.rings if at.pipeline in ring.pipeline_ranks}
        ops = idle_version([op for unit in units for op in unit.ops], given, rings).ops
        if not ops:
            return None
        idle = Interpreter(sections_of(with_syncs(ops, program)), program.state, backend)
        idle.values, idle.host = self.interpreter.values, self.interpreter.host
        return idle

    def _run_idle(self, key: SectionKey, task: str, frame: Frame) -> None:
        assert self._idle is not None
        self._idle.host.context.task = task
        self._idle.run(key, frozenset(), frame)

    def _bounds(self, start: int, stop: int) -> tuple[int, int, int]:
        """Where some of this replica's rows lie among those that share a gradient."""
        batch = self._batch
        if self.compiled.plan.gradient_replicas == 1:
            return start, stop, batch.rows
        return batch.first_row + start, batch.first_row + stop, batch.all_rows

    def _source_of(self, name: str) -> str | None:
        names = self.program.aliases.get(name, (name,))
        return next((each for each in names if each in self._computed), None)

    def _fetch(
        self, name: str, source: str | None, step: Step, frames: list[Frame]
    ) -> np.ndarray | None:
        analysis = self.compiled.analysis
        if name in self.program.state:
            tensor = tensors.find(self.interpreter.scope, name)
            return None if tensor is None else tensors.to_array(tensor)
        if source is None:
            return step.arrays[name].copy() if name in step.arrays else None
        if source in self.interpreter.values:
            array = tensors.to_array(self.interpreter.values[source])
            if self.compiled.phases.has_all_rows(name) and not self.program.has_own_rows(source):
                axis, blocks = analysis.facts[name].axis or 0, analysis.blocks(name) or 1
                array = cut_rows(array, axis, blocks, self._bounds(0, step.batch.rows))
            declared = self.program.types[name]  # totals are kept in a wider type
            if declared.is_float and array.dtype.kind == "f":
                return array.astype(declared.dtype.replace("bfloat16", "float32"))
            return array
        parts = [tensors.to_array(frame.kept[source]) for frame in frames if source in frame.kept]
        rows = [step.batch.rows_of(index) for index in range(len(frames))]
        return join(name, parts, rows, analysis) if parts else None


def _number(tensor: tensors.Tensor) -> float:
    return float(widened(tensors.to_array(tensor)).item())
