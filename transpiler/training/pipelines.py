"""Compiles a Layer's traces. The first decides the layout, and the others keep to it."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from passes.analysis.dataflow import needed_for
from passes.analysis.sharding.search import find_splits
from passes.compile import compile_job, compile_training
from passes.errors import TranspileError
from passes.ir import BACKWARD, Program
from passes.layout import resolve_mesh
from passes.planner.sublayers import cut_at, cut_like
from passes.rewrites.placement.place_stages import PlaceStages
from passes.settings import Settings
from transpiler.cluster import session
from transpiler.cluster.all_gather import all_gather
from transpiler.frontend.program import without_cycle_collection
from transpiler.optimizer import warn_of_doubts
from transpiler.runtime import unpipelined
from transpiler.runtime.pipeline import Pipeline
from transpiler.tracing.importing import import_trace
from transpiler.tracing.tracer import Trace
from transpiler.training.programs import LayerPrograms, TrainerCall


@contextlib.contextmanager
def refusing_together(call: str) -> Iterator[None]:
    with (
        contextlib.nullcontext()
        if session.current().offline
        else all_gather(call, blame="Rank {}: ")
    ):
        yield


@without_cycle_collection()
def first(programs: LayerPrograms, trace: Trace, cuts: Sequence[str] | None) -> Pipeline:
    job, weights = session.current(), programs.weights
    imported = import_trace(trace, programs.optimizers, weights, programs.settings, ())
    if cuts is not None:
        _check_count(cuts, programs.settings)
        imported.graph = cut_at(imported.graph, cuts)
    job.on_minimize(imported)
    mesh = resolve_mesh(imported.graph.marks, imported.settings, job.membership.size)
    compiled = compile_job(imported.graph, imported.settings, mesh)
    warn_of_doubts(compiled)
    pipeline = Pipeline(trace.main, imported, compiled)
    pipeline.layer, pipeline.keys = programs.model, weights.keys
    unpipelined.note(pipeline, compiled)
    return pipeline


@without_cycle_collection()
def further(programs: LayerPrograms, call: TrainerCall, trace: Trace, first: Pipeline) -> Pipeline:
    trains, plan = call is TrainerCall.STEP, first.compiled.plan
    imported = import_trace(
        trace,
        programs.optimizers if trains else (),
        programs.weights,
        programs.settings,
        programs.with_gradients(),
    )
    stages = plan.layout.stages
    placed = PlaceStages(stages)(cut_like(imported.graph, plan.placed, stages))
    placed = _with_idle_at_home(placed, imported.idle, programs.stages)
    tensors = find_splits(placed, plan.tensors.parts, first.program.shards_on("tensor"))
    plan = replace(plan, placed=placed, settings=imported.settings, tensors=tensors)
    compiled = compile_training(plan)
    warn_of_doubts(compiled)
    pipeline = Pipeline(trace.main, imported, compiled)
    unpipelined.note(first, compiled)
    return pipeline


def _with_idle_at_home(
    placed: Program, idle: Collection[str], stages: Mapping[str, int]
) -> Program:
    """A parameter that this trace does not use is updated where it was last used."""
    homes = {placed.gradients[name]: stages.get(name, 0) for name in idle}
    makers = needed_for([op for op in placed.ops if op.role == BACKWARD], homes)
    moved = {}
    for op in reversed(makers):
        stage = next(homes[name] for name in op.outputs if name in homes)
        homes.update(dict.fromkeys(op.inputs, stage))
        moved[op.key] = stage
    return placed.with_ops(
        replace(op, stage=moved[op.key]) if op.key in moved else op for op in placed.ops
    )


def _check_count(cuts: Sequence[str], settings: Settings) -> None:
    stages, degree, chunks = len(cuts) + 1, settings.pipeline_degree, settings.chunks
    chunks = chunks or (2 if settings.schedule_mode == "ZBV" else 1)
    if (degree or 1) > 1 and stages != (degree or 1) * chunks:
        raise TranspileError(
            f"cuts makes {stages} stages, but pipeline_degree={degree} with chunks={chunks} needs "
            f"{(degree or 1) * chunks}. Give one cut fewer than that, or leave pipeline_degree out."
        )
