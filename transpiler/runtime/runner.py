"""Runs one step of a compiled program on this rank."""

from __future__ import annotations

import functools
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from passes.analysis.dataflow import producers
from passes.compile import Compiled
from passes.ir import AFTER_TASKS, GLOBAL_SHARE, REPLICA_SHARE, ROW_WEIGHT
from passes.schedules.tasks import Transfer
from passes.schedules.timeline import Span
from transpiler.bindings import tensors
from transpiler.bindings.executor import Scope, ops_in_order
from transpiler.bindings.tensors import Tensor
from transpiler.comm.group import Group
from transpiler.devices import Accelerator
from transpiler.lowering.lowering import Lowering
from transpiler.runtime.fetches import join
from transpiler.runtime.handshake import Batch
from transpiler.runtime.interpreter import Frame, Machine
from transpiler.runtime.units import SectionKey, sections_of


@dataclass(frozen=True)
class Step:
    arrays: Mapping[str, np.ndarray]
    batch: Batch
    number: int


class Runner:
    def __init__(
        self,
        compiled: Compiled,
        lowering: Lowering,
        rank: int,
        scope: Scope,
        groups: Mapping[int, Group],
        device: Accelerator,
    ) -> None:
        self.compiled, self.program, self.device = compiled, compiled.program, device
        replica, self.position = divmod(rank, self.program.ranks)
        ops = [op for op in self.program.ops if self.program.rank_of(op) == self.position]
        ops = [op for op in ops if op.runs_on(replica)]
        self.machine = Machine(
            sections_of(ops), self.program.state, lowering, scope, groups, device
        )
        self.machine.host.now.replica = replica
        self.rank = rank
        self.spans: list[Span] = []  # of the latest step, by `time.perf_counter`
        self._computed = producers(op for op in ops if op.type != "recv_v2").keys()
        self._order = [
            (
                (task.kind, task.stage, task.peer_stage if isinstance(task, Transfer) else None),
                task.micro_batch,
                f"{task.kind} of stage {task.stage}, micro-batch {task.micro_batch}",
            )
            for task in self.program.orders[self.position]
        ]

    def run(self, step: Step, wanted: Collection[str]) -> dict[str, np.ndarray]:
        """Returns those of the wanted values that this rank computes or holds."""
        sources = {name: self._source_of(name) for name in wanted}
        weight = self._source_of(self.compiled.plan.settings.loss_weight or "")
        keep = frozenset(name for name in (*sources.values(), weight) if name)
        frames = [
            Frame(functools.partial(self._given, step, index))
            for index in range(step.batch.micro_batches)
        ]
        now, generator = self.machine.host.now, self.device.get_rng_state()
        now.seed, now.step = self.device.initial_seed(), step.number
        self.spans, self.machine.busy_seconds = [], 0.0
        self.machine.values.clear()
        try:
            with ops_in_order():
                self._run_sections(frames, keep)
        finally:
            self.device.set_rng_state(generator)
        self.device.synchronize()
        if weight and all(weight in frame.kept for frame in frames):
            weights = [tensors.to_array(frame.kept[weight]).item() for frame in frames]
        else:
            weights = [self._rows(step.batch, index) for index in range(len(frames))]
        found = {n: self._fetch(n, source, step, frames, weights) for n, source in sources.items()}
        return {name: array for name, array in found.items() if array is not None}

    def _run_sections(self, frames: list[Frame], keep: frozenset[str]) -> None:
        self._run(("begin", None, None), "the start of the step", keep)
        for index, frame in enumerate(frames):
            self._run(("count", None, None), "counting the batch", keep, index, frame)
        self._run(("total", None, None), "counting the batch", keep)
        for key, index, task in self._order:
            if index < len(frames):
                self._run(key, task, keep, index, frames[index])
        for section in AFTER_TASKS:
            self._run((section, None, None), f"the step's {section}", keep)

    def _run(
        self,
        key: SectionKey,
        task: str,
        keep: frozenset[str],
        micro_batch: int | None = None,
        frame: Frame | None = None,
    ) -> None:
        if key in self.machine.sections:
            now, start = self.machine.host.now, time.perf_counter()
            now.task, now.micro_batch = task, micro_batch or 0
            self.machine.run(key, keep, frame)
            end = time.perf_counter()
            self.spans.append(Span(self.rank, str(key[0]), key[1], micro_batch, start, end))

    @staticmethod
    def _rows(batch: Batch, micro_batch: int) -> int:
        start, end = batch.bounds(micro_batch, batch.rows)
        return end - start

    def _given(self, step: Step, micro_batch: int, name: str) -> Tensor:
        batch, plan = step.batch, self.compiled.plan
        if name in step.arrays:
            array = step.arrays[name]
            if name in batch.split:
                array = array[slice(*batch.bounds(micro_batch, len(array)))]
        else:
            rows = self._rows(batch, micro_batch)
            share = rows / (batch.all_rows if plan.gradient_replicas > 1 else batch.rows)
            value = {
                REPLICA_SHARE: rows / batch.rows,
                GLOBAL_SHARE: share,
                ROW_WEIGHT: share * plan.settings.micro_batches * plan.gradient_replicas,
            }[name]
            array = np.array(value, self.program.types[name].dtype)
        return tensors.from_array(array, self.device.place)

    def _source_of(self, name: str) -> str | None:
        names = self.program.aliases.get(name, (name,))
        return next((each for each in names if each in self._computed), None)

    def _fetch(
        self, name: str, source: str | None, step: Step, frames: list[Frame], weights: list[float]
    ) -> np.ndarray | None:
        if name in self.program.state:
            tensor = tensors.find(self.machine.scope, name)
            return None if tensor is None else tensors.to_array(tensor)
        if source is None:
            return step.arrays[name].copy() if name in step.arrays else None
        if source in self.machine.values:
            array = tensors.to_array(self.machine.values[source])
            as_declared = self.program.types[name].dtype.replace("bfloat16", "float32")
            return array.astype(as_declared) if array.dtype.kind == "f" else array
        parts = [tensors.to_array(frame.kept[source]) for frame in frames if source in frame.kept]
        return join(parts, weights, self.compiled.rows.facts.get(name)) if parts else None
