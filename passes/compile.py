"""The whole compile pipeline, top to bottom."""

import functools
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace

from passes import progress
from passes.analysis.batch import BatchAnalysis
from passes.analysis.batch_facts import Kind
from passes.analysis.dataflow import forward_ops, needed_for, random_streams
from passes.analysis.phases import Phases
from passes.analysis.sharding.own_rows import RowPlan, plan_rows
from passes.analysis.steady_shapes import Edge, steady_edges, steady_sizes
from passes.errors import TranspileError
from passes.garbage import without_cycle_collection
from passes.ir import Op, Pass, Program
from passes.mesh import Mesh
from passes.ops.eager import regions_in
from passes.planner.plan import Observer, Plan, make_plan
from passes.planner.saved import has_timings_for_each_op
from passes.rewrites.backward.accumulate import Accumulate
from passes.rewrites.backward.recompute import Recompute
from passes.rewrites.backward.split_backward import SplitBackward
from passes.rewrites.comm.all_reduce import AllReduce
from passes.rewrites.comm.broadcast import Broadcast
from passes.rewrites.comm.order_transfers import OrderTransfers
from passes.rewrites.comm.send_recv import SendRecv
from passes.rewrites.comm.sync_streams import SyncStreams
from passes.rewrites.cpu.bias_gradients import BiasGradients
from passes.rewrites.cpu.fast_forms import FastForms
from passes.rewrites.cpu.faster_kernels import FasterKernels
from passes.rewrites.cpu.fuse_linear import FuseLinear
from passes.rewrites.graph.chunk_heads import ChunkHeads
from passes.rewrites.graph.fuse_attention import FuseAttention
from passes.rewrites.graph.heads import heads_in
from passes.rewrites.graph.mark_empty import mark_empty
from passes.rewrites.graph.snapshot_state import snapshot_state
from passes.rewrites.loss.expose_count import ExposeCount
from passes.rewrites.loss.gather_rows import GatherRows
from passes.rewrites.loss.hoist_state import HoistState
from passes.rewrites.loss.scale_loss import ScaleLoss
from passes.rewrites.loss.weigh_loss import WeighLoss
from passes.rewrites.offload.activations import OffloadActivations
from passes.rewrites.offload.optimizer import OffloadOptimizer
from passes.rewrites.placement.copy_shared import CopyShared
from passes.rewrites.placement.cut_sections import CutSections
from passes.rewrites.placement.hold_state import HoldState
from passes.rewrites.placement.place_startup import PlaceStartup
from passes.rewrites.placement.seed_random import SeedRandom
from passes.rewrites.precision.choose_precision import ChoosePrecision
from passes.rewrites.precision.insert_casts import InsertCasts
from passes.rewrites.precision.keep_masters import KeepMasters
from passes.rewrites.sharding.deal_experts import DealExperts
from passes.rewrites.sharding.optimizer import ShardUpdates
from passes.rewrites.sharding.split_rows import SplitRows
from passes.rewrites.sharding.split_tensors import SplitTensors
from passes.rewrites.sharding.split_tokens import SplitTokens
from passes.rewrites.sharding.weights import ShardWeights
from passes.rewrites.update.average_parameters import AverageParameters
from passes.rewrites.update.dynamic_loss_scale import DynamicLossScale
from passes.rewrites.update.merge_gradients import MergeGradients
from passes.rewrites.update.place_updates import PlaceUpdates
from passes.schedules.tasks import Schedule
from passes.sections import Section
from passes.settings import Settings
from passes.verifier import Summary, verify


@dataclass(frozen=True)
class Compiled:
    program: Program
    plan: Plan
    phases: Phases
    batch_inputs: frozenset[str]  # the inputs that were taken to have rows
    summary: Summary  # of what the verifier checked

    @property
    def analysis(self) -> BatchAnalysis:
        return self.phases.analysis

    @functools.cached_property
    def logits(self) -> frozenset[str]:
        """Those of heads, which exist whole only in a program that is compiled to fetch them."""
        return frozenset().union(*(head.inner for head in heads_in(self.plan.placed)))

    @functools.cached_property
    def splits_rows(self) -> bool:
        return any(map(self.program.has_own_rows, self.program.shardings))

    @functools.cached_property
    def steady_edges(self) -> frozenset[Edge]:
        return steady_edges(self.program, self.plan.placed)

    @functools.cached_property
    def steady_sizes(self) -> frozenset[str]:
        return steady_sizes(self.program, self.plan.placed)

    @functools.cached_property
    def feeds_by_rank(self) -> list[set[str]]:
        """The inputs that each pipeline rank reads."""
        program = self.program
        read: list[set[str]] = [set() for _ in range(program.ranks)]
        for op in program.ops:
            read[program.rank_of(op)].update(op.inputs)
        return [names.intersection(program.feeds) for names in read]


def prepare(
    graph: Program,
    settings: Settings,
    attention: FuseAttention,
    narrow: Collection[str] = (),
    observe: Observer | None = None,
) -> Program:
    """The graph that is planned, and that the verifier holds each rank's program to.

    `narrow` is the state that is stored in 16 bits, even if the graph has it as float32.
    """
    passes: list[Pass] = [mark_empty, snapshot_state]
    if not has_timings_for_each_op(settings.plan, graph):
        passes.append(attention)
    if narrow:
        passes.append(KeepMasters(narrow))
    if settings.amp:
        passes.append(ChoosePrecision(settings.amp_configs, narrow, settings.amp_is_implied))
    return _apply(passes, graph, observe)


def compile_job(
    graph: Program, settings: Settings, mesh: Mesh, observe: Observer | None = None
) -> Compiled:
    """The verified programs of all ranks. It changes nothing, and needs no other rank."""
    return compile_training(make_plan(graph, settings, mesh, observe), observe=observe)


@without_cycle_collection()
@progress.doing("compiling")
def compile_training(
    plan: Plan,
    batch_inputs: Collection[str] | None = None,
    observe: Observer | None = None,
    fetched: Collection[str] = (),
    splits_rows: bool = True,
) -> Compiled:
    """`batch_inputs` are the inputs that have rows, if a feed has shown that.

    A value that must be computed from all rows, and that training does not need, is left out unless
    it is among the `fetched`. `splits_rows` needs every replica to have rows, of the same shapes.
    """
    if plan.placed.loss_gradient is None:
        return _compile_inference(plan, batch_inputs, observe)
    inputs = plan.likely_inputs(plan.placed) if batch_inputs is None else frozenset(batch_inputs)
    program, phases = _sections(plan, inputs, fetched, observe)
    rows = plan_rows(phases) if splits_rows else RowPlan()
    program = _apply(_training_passes(plan, phases.analysis, rows, fetched), program, observe)
    program = _apply(plan.settings.passes, program, observe)
    return Compiled(program, plan, phases, inputs, verify(program, plan, inputs, fetched))


def _sections(
    plan: Plan, inputs: frozenset[str], fetched: Collection[str], observe: Observer | None
) -> tuple[Program, Phases]:
    """Cuts the graph into sections whose micro-batches add up to the whole batch."""
    settings = plan.settings
    first: list[Pass] = [CopyShared(), CutSections(plan.schedule, plan.layout.mesh)]
    program = _apply(first, plan.placed, observe)
    phases = plan.phases(program, inputs, fetched)
    is_inferred = phases.is_split and not phases.is_given and not phases.tail.moved
    if program.loss and is_inferred and phases.analysis.facts[program.loss].kind is Kind.QUOTIENT:
        program = _apply([ExposeCount(phases.analysis)], program, observe)
        phases = plan.phases(program, inputs, fetched)
    weigh = WeighLoss(
        phases.analysis,
        settings.accumulate_steps,
        plan.gradient_replicas,
        phases.reduction,
        settings.loss_weight if program.loss else None,
        phases.fetched,
    )
    return _apply(
        [GatherRows(phases), HoistState(phases.analysis), weigh], program, observe
    ), phases


def _training_passes(
    plan: Plan, analysis: BatchAnalysis, rows: RowPlan, fetched: Collection[str]
) -> Iterator[Pass]:
    settings, mesh = plan.settings, plan.layout.mesh
    wire_dtype = "float16" if settings.fp16_allreduce else None
    yield ScaleLoss(settings.accumulate_steps, plan.gradient_replicas)
    yield Accumulate()
    yield ChunkHeads(settings.micro_batch_size, fetched)
    if settings.cpu_speedups:
        yield BiasGradients()
    if settings.amp:
        yield InsertCasts()
    is_split = (
        mesh.tensor * mesh.context > 1 or bool(rows.strategies) or settings.sharding_stage > 1
    )
    chosen = plan.recomputed
    everything = settings.recompute is True and not chosen.level
    yield Recompute(everything, frozenset(settings.checkpoints), is_split, chosen.values)
    if any(task.kind == Section.W for task in plan.schedule.ranks[0]):
        yield SplitBackward()
    yield HoldState()
    yield PlaceUpdates(plan.gradient_replicas)
    yield PlaceStartup()
    yield from _strategy_passes(settings, plan.layout.mesh, analysis)
    yield from _splitting_passes(plan)
    if rows.strategies:
        yield SplitRows(rows)
    for weights in plan.weights:
        yield ShardWeights(weights, settings.bucket_bytes, settings.overlaps, wire_dtype)
        yield ShardUpdates(weights.group, settings.bucket_bytes)
    if settings.cpu_speedups:
        yield from (FuseLinear(), FasterKernels(), FastForms(settings.rows))
    if chosen.offloaded:
        yield OffloadActivations(chosen.offloaded, chosen.blocks)
    yield SeedRandom(random_streams(plan.placed))
    yield SendRecv()
    yield AllReduce(plan.gradient_replicas, settings.bucket_bytes, wire_dtype)
    yield Broadcast(mesh.data, settings.bucket_bytes)
    if settings.offloads_optimizer:
        yield OffloadOptimizer(settings.bucket_bytes)
    yield SyncStreams()
    yield OrderTransfers(plan.costs)


def _splitting_passes(plan: Plan) -> Iterator[Pass]:
    if plan.layout.mesh.tensor > 1:
        yield SplitTensors(plan.splits("tensor"), plan.placed)
    if plan.layout.mesh.context > 1:
        yield SplitTokens(plan.splits("context"), plan.placed)
    if plan.experts.weights:
        yield DealExperts(plan.experts, plan.placed)


def _strategy_passes(settings: Settings, mesh: Mesh, analysis: BatchAnalysis) -> Iterator[Pass]:
    """Each wraps the update section as the ones before it left it."""
    merge, local = settings.gradient_merge_configs, settings.localsgd_configs
    if settings.scales_loss:
        yield DynamicLossScale(settings.amp_configs, analysis.nonlinear)
    if merge.k_steps > 1:
        yield MergeGradients(merge.k_steps, merge.avg)
    if settings.localsgd:  # it counts updates, which gradient merge makes rarer
        period, begin = local.k_steps * merge.k_steps, local.begin_step * merge.k_steps
        yield AverageParameters(mesh.data, period, begin, settings.bucket_bytes)


@without_cycle_collection()
@progress.doing("compiling")
def compile_evaluation(
    plan: Plan,
    wanted: Collection[str],
    batch_inputs: Collection[str] | None = None,
    observe: Observer | None = None,
) -> Compiled:
    """A forward-only pipeline that computes `wanted`, on each replica's own rows.

    Replicas meet in it only for the weights and experts that they have shared out.
    """
    graph, settings = plan.placed, plan.settings
    loss = graph.loss if graph.loss in wanted else None
    roots = [*wanted, *([settings.loss_weight] if loss and settings.loss_weight else [])]
    roots += [op.outputs[0] for op in regions_in(graph)]  # for their effects
    ops = map(_in_test_mode, needed_for(forward_ops(graph), roots, given=graph.state))
    graph = replace(graph, inner=tuple(map(_in_test_mode, graph.inner)))
    inputs = plan.likely_inputs(graph) if batch_inputs is None else frozenset(batch_inputs)
    forward_only = Schedule(
        plan.schedule.placement,
        tuple(
            tuple(task for task in tasks if task.kind == Section.F) for tasks in plan.schedule.ranks
        ),
    )
    plan = replace(plan, schedule=forward_only, is_evaluation=True)
    if not plan.replicas_share_weights:
        alone = replace(plan.layout, mesh=replace(plan.layout.mesh, data=1))
        plan = replace(plan, layout=alone, weights=tuple(x for x in plan.weights if x.weights))
    program = graph.with_ops(ops, startup=(), loss=loss, loss_gradient=None, gradients={})
    program = replace(program, given=frozenset())
    pruned = replace(plan, placed=program)
    program, phases = _sections(pruned, inputs, wanted, observe)
    program = _apply(_evaluation_passes(pruned, wanted), program, observe)
    return Compiled(program, plan, phases, inputs, verify(program, pruned, inputs, wanted))


def _evaluation_passes(plan: Plan, wanted: Collection[str]) -> Iterator[Pass]:
    yield ChunkHeads(plan.settings.micro_batch_size, wanted)
    if plan.settings.amp:
        yield InsertCasts()
    yield from _splitting_passes(plan)
    for weights in plan.weights:
        yield ShardWeights(weights, plan.settings.bucket_bytes, plan.settings.overlaps)
    if plan.settings.cpu_speedups:
        yield FastForms()
    yield SeedRandom(random_streams(plan.placed))
    yield from (SendRecv(), SyncStreams(), OrderTransfers(plan.costs))


def _in_test_mode(op: Op) -> Op:
    is_affected = "is_test" in op.attrs
    return replace(op, random=False, attrs={**op.attrs, "is_test": True}) if is_affected else op


def _compile_inference(
    plan: Plan, batch_inputs: Collection[str] | None, observe: Observer | None
) -> Compiled:
    """For a graph with no optimizer: all of it, with the ranks that hold its weights."""
    graph = plan.placed
    computed = [name for op in graph.ops for name in op.outputs if name]
    compiled = compile_evaluation(plan, computed, batch_inputs, observe)
    # Replicas meet only to start from the same weights.
    rings = tuple(dict.fromkeys((*plan.layout.mesh.standard_rings(), *compiled.program.rings)))
    program = replace(compiled.program, startup=graph.startup, given=graph.given, rings=rings)
    last: list[Pass] = [HoldState(), PlaceStartup()]
    last.append(Broadcast(plan.layout.mesh.data, plan.settings.bucket_bytes))
    program = _apply(last, program, observe)
    startup = SyncStreams()(program.with_ops(())).startup
    return replace(compiled, program=replace(program, startup=startup), plan=plan)


def pass_name(rewrite: Pass) -> str:
    """As in `dump --after`: ScaleLoss is scale-loss, and a function goes by its name."""
    name = getattr(rewrite, "__name__", type(rewrite).__name__)
    return re.sub(r"(?<=[a-z])(?=[A-Z])|_", "-", name).lower()


def _apply(rewrites: Iterable[Pass], program: Program, observe: Observer | None) -> Program:
    for rewrite in rewrites:
        progress.at(pass_name(rewrite))
        program = rewrite(program)
        if not isinstance(program, Program):
            raise TranspileError(
                f"The pass {pass_name(rewrite)} returned {type(program).__name__}. "
                "A pass takes a passes.ir.Program and returns one."
            )
        if observe:
            observe(pass_name(rewrite), program)
    return program
