"""Compiles a Layer's traces. The first decides the layout, and the others keep to it."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from passes import progress
from passes.analysis.dataflow import forward_ops, needed_for
from passes.compile import compile_job, compile_training
from passes.errors import FeedError, TranspileError
from passes.garbage import without_cycle_collection
from passes.ir import BACKWARD, Program
from passes.layout import resolve_mesh
from passes.ops.eager import REGION
from passes.ops.registry import dims_of, rule_of
from passes.planner.sublayers import cut_at, cut_like
from passes.rewrites.placement.place_stages import PlaceStages
from passes.settings import Settings
from transpiler.cluster import session
from transpiler.cluster.all_gather import all_gather
from transpiler.optimizer import check_precision, warn_of_doubts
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
    imported = import_trace(trace, programs.for_graph(), weights, programs.settings, ())
    if cuts is not None:
        _check_count(cuts, programs.settings)
        imported.graph = cut_at(imported.graph, cuts)
    job.on_minimize(imported)
    check_precision(imported)
    mesh = resolve_mesh(imported.graph.marks, imported.settings, job.membership.size)
    compiled = compile_job(imported.graph, imported.settings, mesh)
    warn_of_doubts(compiled)
    pipeline = Pipeline(trace.main, imported, compiled)
    pipeline.layer, pipeline.keys = programs.model, weights.keys
    unpipelined.note(pipeline, compiled)
    return pipeline


@without_cycle_collection()
@progress.doing("compiling a new trace")
def further(programs: LayerPrograms, call: TrainerCall, trace: Trace, first: Pipeline) -> Pipeline:
    trains, plan = call is TrainerCall.STEP, first.compiled.plan
    imported = import_trace(
        trace,
        programs.for_graph() if trains else (),
        programs.weights,
        programs.settings,
        programs.with_gradients(),
    )
    stages = plan.layout.stages
    placed = PlaceStages(stages)(cut_like(imported.graph, plan.placed, stages))
    placed = _with_idle_at_home(placed, imported.idle, programs.stages)
    compiled = compile_training(plan.for_graph(placed, imported.settings))
    warn_of_doubts(compiled)
    pipeline = Pipeline(trace.main, imported, compiled)
    unpipelined.note(first, compiled)
    return pipeline


def check_joined(pipeline: Pipeline, joined: Collection[str]) -> None:
    """Each replica numbers its rows from 0, so indices of them cannot be put end to end."""
    graph = pipeline.compiled.plan.placed
    numbers = {name: name for name in joined if "int" in graph.types[name].dtype}
    of_rows = set(graph.feeds)
    for op in forward_ops(graph) if numbers else ():
        dims, read = dims_of(op, graph.types), [name for name in op.inputs if name in numbers]
        if read and not rule_of(op.type).reads_sizes:
            indexes = (
                [each for each in dims.indexes if op.inputs[each.operand] in read] if dims else []
            )
            first = (
                {own[0] for name, own in zip(op.inputs, dims.inputs) if own and name in of_rows}
                if dims
                else set()
            )
            is_unknown = dims is None or op.type == REGION
            if is_unknown or any(each.label in first for each in indexes):
                raise FeedError(
                    f"`{numbers[read[0]]}` may hold the numbers of rows, which start at 0 on each "
                    "replica, so the replicas cannot put theirs end to end. Give it an entry for "
                    "each row, as a list or a padded array.",
                    op.source,
                )
            numbers |= {
                n: numbers[read[0]] for n in op.outputs if n and not graph.types[n].is_float
            }
        if not of_rows.isdisjoint(op.inputs):
            of_rows.update(op.outputs)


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
