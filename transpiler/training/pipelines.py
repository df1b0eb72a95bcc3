"""Compiles a Layer's traces. The first decides the layout, and the others keep to it."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from passes.analysis.tensor.search import find_splits
from passes.compile import compile_job, compile_training
from passes.errors import TranspileError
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
from transpiler.tracing.weights import AGAIN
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
    imported = import_trace(trace, programs.optimizers, weights, programs.settings)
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
        trace, programs.optimizers if trains else (), programs.weights, programs.settings
    )
    stages = plan.layout.stages
    placed = PlaceStages(stages)(cut_like(imported.graph, plan.placed, stages))
    tensors = find_splits(placed, plan.tensors.parts, first.program.splits)
    plan = replace(plan, placed=placed, settings=imported.settings, tensors=tensors)
    compiled = compile_training(plan)
    warn_of_doubts(compiled)
    pipeline = Pipeline(trace.main, imported, compiled)
    if trains:
        _check_same_state(pipeline, first)
    unpipelined.note(first, compiled)
    return pipeline


def _check_count(cuts: Sequence[str], settings: Settings) -> None:
    stages, degree, chunks = len(cuts) + 1, settings.pipeline_degree, settings.chunks
    chunks = chunks or (2 if settings.schedule_mode == "ZBV" else 1)
    if (degree or 1) > 1 and stages != (degree or 1) * chunks:
        raise TranspileError(
            f"cuts makes {stages} stages, but pipeline_degree={degree} with chunks={chunks} needs "
            f"{(degree or 1) * chunks}. Give one cut fewer than that, or leave pipeline_degree out."
        )


def _check_same_state(pipeline: Pipeline, first: Pipeline) -> None:
    """What a step changes must stay on its ranks. What it only reads can be copied to others."""
    new, old = pipeline.program, first.program
    changed = {name for op in new.ops for name in op.overwrites if name in new.state}
    for name in sorted(changed):
        is_moved = new.holders.get(name) != old.holders.get(name)
        if is_moved or new.shards.get(name) != old.shards.get(name):
            raise TranspileError(
                f"The model has changed since parallelize, and its step now updates `{name}`, "
                f"which the ranks do not hold in that way. {AGAIN}"
            )
