"""Times the ranks of a pipeline in one process, with only one rank's weights in memory at a time.

A sweep forwards records what each rank sends before it first needs a gradient. A sweep backwards
then runs whole steps, on the messages that were recorded. Collectives do nothing.
"""

import contextlib
import gc
import statistics
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, cast

import numpy as np
import paddle

from passes.analysis.dataflow import needed_for
from passes.analysis.likely_shapes import Shape
from passes.compile import Compiled
from passes.ir import Type
from passes.mesh import FIRST, Axes
from passes.ops.inserted import COMMUNICATION, SYNCS
from passes.planner.calibration import Measured
from passes.sections import TASKS, Section
from transpiler.bindings import tensors
from transpiler.bindings.arrays import converted
from transpiler.bindings.executor import Scope
from transpiler.devices import accelerator
from transpiler.frontend.program import ImportedProgram
from transpiler.lowering.lowering import Lowering
from transpiler.runtime.handshake import Batch
from transpiler.runtime.interpreter import Backend
from transpiler.runtime.runner import Runner, Step
from transpiler.runtime.startup import run_once

_STEPS = range(2, 20)  # timed ones, after one that warms up
_SECONDS = 2.0  # for all ranks together, if the fewest steps take less


class _NotSentYet(Exception):
    pass


class _Recording:
    """Stands in for a ring. All micro-batches are equal, so one message serves for them all."""

    def __init__(self, place: Any) -> None:
        self._place = place
        self._message: list[np.ndarray] | None = None

    def send(self, values: list[tensors.Tensor], task: str, *what: object) -> None:
        if self._message is None:
            self._message = [tensors.to_array(value) for value in values]

    def recv(self, task: str, kind: Hashable) -> list[tensors.Tensor]:
        if self._message is None:
            raise _NotSentYet
        return [tensors.from_array(array, self._place) for array in self._message]

    def __getattr__(self, name: str) -> Any:
        return lambda *arguments, **keywords: None


class _Waiting:
    """A device that finishes each section before the clock is read."""

    def __getattr__(self, name: str) -> Any:
        return getattr(accelerator(), name)

    def after_section(self) -> None:
        accelerator().after_section()
        accelerator().synchronize()


def measure_ranks(
    imported: ImportedProgram, compiled: Compiled, shapes: Mapping[str, Shape]
) -> list[Measured]:
    """For a pipeline with one stage on each rank. `shapes` has the inputs of one micro-batch."""
    program = compiled.program
    groups = {ring.id: _Recording(accelerator().place) for ring in program.rings}
    step = _made_up_step(compiled, shapes)

    def record(rank: int) -> None:
        with _started(imported, compiled, rank, groups) as runner, contextlib.suppress(_NotSentYet):
            runner.run(step, ())

    def measure(rank: int) -> Measured:
        with _started(imported, compiled, rank, groups) as runner:
            return _measure(runner, step, _SECONDS / program.ranks)

    for rank in range(program.ranks - 1):
        record(rank)
    return [measure(rank) for rank in reversed(range(program.ranks))][::-1]


def _measure(runner: Runner, step: Step, seconds: float) -> Measured:
    runner.run(step, ())
    samples: dict[str, list[float]] = defaultdict(list)
    deadline = time.perf_counter() + seconds
    for count in range(_STEPS.stop):
        if count >= _STEPS.start and time.perf_counter() > deadline:
            break
        runner.run(step, ())
        samples[Section.UPDATE].append(0.0)
        for span in runner.spans:
            if span.kind in TASKS:
                samples[span.kind].append(span.end - span.start)
            else:
                samples[Section.UPDATE][-1] += span.end - span.start
    return {kind: statistics.median(times) for kind, times in samples.items()}


@contextlib.contextmanager
def _started(
    imported: ImportedProgram, compiled: Compiled, rank: int, groups: Any
) -> Iterator[Runner]:
    gc.collect()  # earlier runners, with their gradients, are in cycles with their closures
    program, scope, device = compiled.program, paddle.static.Scope(), cast(Any, _Waiting())
    backend = Backend(Lowering.of(program, imported, FIRST), scope, groups, device)
    held = [name for name, holders in program.holders.items() if rank in holders]
    own = [op for op in program.startup if op.rank == rank and op.type not in COMMUNICATION + SYNCS]
    run_once(needed_for(own, held), program, backend)
    _fill_missing(scope, {name: program.types[name] for name in held})
    try:
        yield Runner(compiled, Axes(data=0, pipeline=rank), backend)
    finally:
        for name in held:  # Paddle keeps every scope for good
            tensors.release(scope, name)


def _fill_missing(scope: Scope, types: Mapping[str, Type]) -> None:
    """Weights that the script would load have no initialiser."""
    for name, type in types.items():
        if tensors.find(scope, name) is None and type.is_static:
            array = _made_up(type.dtype, type.shape, most=0.02)
            tensors.store(scope, name, tensors.from_array(array, accelerator().place))


def _made_up_step(compiled: Compiled, shapes: Mapping[str, Shape]) -> Step:
    program, count = compiled.program, compiled.plan.settings.accumulate_steps
    split = compiled.batch_inputs
    axes = {name: program.batch_axis(name) or 0 for name in split}
    arrays = {name: _made_up(program.types[name].dtype, shapes[name]) for name in program.feeds}
    arrays.update({name: np.concatenate([arrays[name]] * count, axes[name]) for name in split})
    rows = min((arrays[name].shape[axes[name]] for name in split), default=count)
    return Step(arrays, Batch(split, frozenset(arrays.keys() - split), rows, count, (rows,)), 0)


def _made_up(dtype: str, shape: Shape, most: float = 1.0) -> np.ndarray:
    """1 will do as an index, a label, a length and a mask."""
    if not Type(dtype).is_float:
        return np.ones(shape, dtype)
    numbers = np.asarray(np.random.default_rng(0).uniform(0, most, shape), "float32")
    return converted(numbers, dtype)
