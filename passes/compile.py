"""The whole compile pipeline, top to bottom."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace

from passes.analysis.batch import Rows, analyse_rows, likely_batch_inputs
from passes.analysis.dataflow import forward_ops, needed_for
from passes.analysis.dependence import Kind
from passes.degrees import check_degrees
from passes.errors import TranspileError
from passes.ir import Pass, Program
from passes.layout import Layout
from passes.planner.plan import Observer, Plan, make_plan
from passes.rewrites.backward.accumulate import Accumulate
from passes.rewrites.backward.recompute import Recompute
from passes.rewrites.backward.split_backward import SplitBackward
from passes.rewrites.comm.all_reduce import AllReduce
from passes.rewrites.comm.broadcast import Broadcast
from passes.rewrites.comm.order_transfers import OrderTransfers
from passes.rewrites.comm.send_recv import SendRecv
from passes.rewrites.comm.sync_streams import SyncStreams
from passes.rewrites.cpu.bias_gradients import BiasGradients
from passes.rewrites.cpu.faster_kernels import FasterKernels
from passes.rewrites.cpu.fuse_linear import FuseLinear
from passes.rewrites.loss.expose_count import ExposeCount
from passes.rewrites.loss.hoist_state import HoistState
from passes.rewrites.loss.scale_loss import ScaleLoss
from passes.rewrites.loss.weigh_loss import WeighLoss
from passes.rewrites.placement.copy_shared import CopyShared
from passes.rewrites.placement.cut_sections import CutSections
from passes.rewrites.placement.hold_state import HoldState
from passes.rewrites.placement.place_startup import PlaceStartup
from passes.rewrites.placement.seed_random import SeedRandom
from passes.rewrites.update.average_parameters import AverageParameters
from passes.rewrites.update.dynamic_loss_scale import DynamicLossScale
from passes.rewrites.update.merge_gradients import MergeGradients
from passes.rewrites.update.place_updates import PlaceUpdates
from passes.rewrites.update.shard_updates import ShardUpdates
from passes.schedules.tasks import Schedule
from passes.settings import Settings
from passes.verifier import Summary, verify

__all__ = ["Compiled", "Plan", "compile_evaluation", "compile_training", "make_plan", "pass_name"]


@dataclass(frozen=True)
class Compiled:
    program: Program
    plan: Plan
    rows: Rows
    batch_inputs: frozenset[str]  # the inputs that were taken to have rows
    summary: Summary  # of what the verifier checked


def compile_training(
    plan: Plan, batch_inputs: Collection[str] | None = None, observe: Observer | None = None
) -> Compiled:
    """The verified programs of all ranks."""
    inputs = likely_batch_inputs(plan.placed) if batch_inputs is None else frozenset(batch_inputs)
    program, rows = _sections(plan, plan.placed, inputs, plan.gradient_replicas, observe)
    program = _apply(_training_passes(plan), program, observe)
    return Compiled(program, plan, rows, inputs, verify(program, plan, inputs))


def _sections(
    plan: Plan, program: Program, inputs: frozenset[str], replicas: int, observe: Observer | None
) -> tuple[Program, Rows]:
    """Cuts the graph into sections whose micro-batches add up to the whole batch."""
    settings = plan.settings
    first: list[Pass] = [CopyShared(), CutSections(plan.schedule, plan.layout.replicas)]
    program = _apply(first, program, observe)
    rows = analyse_rows(program, inputs)
    inferred = not (settings.loss_reduction or settings.loss_weight)
    several = settings.micro_batches * replicas > 1
    if program.loss and inferred and several and rows.facts[program.loss].kind is Kind.QUOTIENT:
        program = _apply([ExposeCount(rows)], program, observe)
        rows = analyse_rows(program, inputs)
    weight = settings.loss_weight if program.loss else None
    weigh = WeighLoss(rows, settings.micro_batches, replicas, settings.loss_reduction, weight)
    return _apply([HoistState(rows), weigh], program, observe), rows


def _training_passes(plan: Plan) -> Iterator[Pass]:
    settings, replicas = plan.settings, plan.layout.replicas
    yield ScaleLoss(settings.micro_batches, plan.gradient_replicas)
    yield Accumulate()
    if settings.cpu_speedups:
        yield BiasGradients()
    yield Recompute(settings.recompute, frozenset(settings.checkpoints))
    if any(task.kind == "W" for task in plan.schedule.ranks[0]):
        yield SplitBackward()
    yield HoldState()
    yield PlaceUpdates(plan.gradient_replicas)
    yield PlaceStartup()
    yield from _strategy_passes(settings, plan.layout)
    if settings.cpu_speedups:
        yield from (FuseLinear(), FasterKernels())
    yield SeedRandom()
    yield SendRecv()
    yield AllReduce(plan.gradient_replicas, settings.bucket_bytes, settings.wire_dtype)
    yield Broadcast(replicas, settings.bucket_bytes)
    yield SyncStreams()
    yield OrderTransfers(plan.costs)
    yield from settings.passes


def _strategy_passes(settings: Settings, layout: Layout) -> Iterator[Pass]:
    """Each wraps the update section as the ones before it left it."""
    check_degrees(settings, layout)
    if settings.sharding:
        yield ShardUpdates(layout.replicas, settings.bucket_bytes)
    if settings.loss_scaling:
        yield DynamicLossScale(settings.loss_scaling)
    if settings.merge_steps > 1:
        yield MergeGradients(settings.merge_steps, settings.merge_average)
    if settings.local_steps:  # it counts updates, which gradient merge makes rarer
        period = settings.local_steps * settings.merge_steps
        begin = settings.local_begin * settings.merge_steps
        yield AverageParameters(layout.replicas, period, begin, settings.bucket_bytes)


def compile_evaluation(
    plan: Plan, wanted: Collection[str], batch_inputs: Collection[str] | None = None
) -> Compiled:
    """A forward-only pipeline that computes `wanted`, for one replica on its own."""
    graph, settings = plan.placed, plan.settings
    loss = graph.loss if graph.loss in wanted else None
    roots = [*wanted, *([settings.loss_weight] if loss and settings.loss_weight else [])]
    ops = [
        replace(op, random=False) if "is_test" in op.attrs else op
        for op in needed_for(forward_ops(graph), roots, given=graph.state)
    ]
    inputs = likely_batch_inputs(graph) if batch_inputs is None else frozenset(batch_inputs)
    forward_only = Schedule(
        plan.schedule.placement,
        tuple(tuple(task for task in tasks if task.kind == "F") for tasks in plan.schedule.ranks),
    )
    plan = replace(plan, schedule=forward_only, layout=replace(plan.layout, replicas=1))
    program = graph.with_ops(ops, startup=(), loss=loss, loss_gradient=None, gradients={})
    pruned = replace(plan, placed=program)
    program, rows = _sections(plan, program, inputs, 1, None)
    last: list[Pass] = [SeedRandom(), SendRecv(), SyncStreams(), OrderTransfers(plan.costs)]
    program = _apply(last, program, None)
    return Compiled(program, plan, rows, inputs, verify(program, pruned, inputs))


def pass_name(rewrite: Pass) -> str:
    """As in `dump --after`: ScaleLoss is scale-loss, and a function goes by its name."""
    name = getattr(rewrite, "__name__", type(rewrite).__name__)
    return re.sub(r"(?<=[a-z])(?=[A-Z])|_", "-", name).lower()


def _apply(rewrites: Iterable[Pass], program: Program, observe: Observer | None) -> Program:
    for rewrite in rewrites:
        program = rewrite(program)
        if not isinstance(program, Program):
            raise TranspileError(
                f"The pass {pass_name(rewrite)} returned {type(program).__name__}. "
                "A pass takes a passes.ir.Program and returns one."
            )
        if observe:
            observe(pass_name(rewrite), program)
    return program
