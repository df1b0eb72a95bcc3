"""What a plan is expected to do, for people to read."""

import math
from bisect import bisect_right
from dataclasses import dataclass

from passes.analysis.dataflow import forward_ops
from passes.analysis.flops import model_flops, utilization
from passes.analysis.shapes import likely_batch_inputs
from passes.ir import Op, Program, Trait
from passes.planner.choose import Choice, Planner
from passes.planner.sublayers import by_stage, names_of
from passes.schedules.simulator import simulate
from passes.schedules.tasks import Schedule
from passes.schedules.timeline import Span, Timeline
from passes.schedules.transfers import place_transfers
from passes.sections import Section


@dataclass(frozen=True)
class Stage:
    parameters: list[str]
    seconds: float  # of all its passes over one micro-batch
    bytes: int  # its state, and what it keeps of one micro-batch
    sent_bytes: int  # to other ranks, for one micro-batch
    all_to_all_bytes: int  # to the experts of other replicas and back, for one micro-batch
    ops: int  # in its forward pass
    begins: str  # its first op, and the user's line and sublayer
    whole_batch_seconds: float  # of its ops on all rows, once a step


@dataclass(frozen=True)
class Forecast:
    schedule: Schedule
    stages: list[Stage]
    spans: list[Span]
    step_seconds: float
    idle_share: float
    peak_bytes: list[int]  # by rank
    cuts: list[str] | None  # the sublayers at which stages 1, 2, ... begin
    sublayers: dict[int | None, str]  # the first and the last of each stage
    rows_per_second: float  # of all replicas
    tokens_per_second: float | None  # if an input has whole numbers for each row
    utilization: float


def timeline_of(choice: Choice) -> Timeline:
    """Unlike the search for cuts, it puts each transfer where training will."""
    schedule, costs = choice.schedule, choice.estimate.costs
    return simulate(schedule, costs, place_transfers(schedule, sorted(costs.transfer), costs))


def forecast(planner: Planner, choice: Choice) -> Forecast:
    schedule, priced, timeline = choice.schedule, choice.estimate, timeline_of(choice)
    step_seconds = priced.step_seconds(timeline)
    busy = sum(timeline.busy) + sum(priced.update) + sum(priced.whole)
    idle_share = max(0.0, 1 - busy / step_seconds / len(schedule.ranks)) if step_seconds else 0.0
    spans = _with_whole([*timeline.spans(), *priced.ending(timeline)], choice)
    peak_bytes = [round(peak) for peak in timeline.peak_memory]
    placed = planner.placed(choice.cuts)
    cuts = names_of(planner.graph, planner.segments, choice.cuts)
    stages = _stages(planner, choice, placed)
    rest = cuts, by_stage(placed), *_speed(planner, step_seconds)
    return Forecast(schedule, stages, spans, step_seconds, idle_share, peak_bytes, *rest)


def _speed(planner: Planner, seconds: float) -> tuple[float, float | None, float]:
    graph, settings, mesh = planner.graph, planner.settings, planner.layout.mesh
    size, seconds = settings.rows, seconds or math.inf
    shapes, count = planner.kernels.shapes, settings.accumulate_steps * mesh.data
    with_rows = likely_batch_inputs(graph)
    inputs = [name for name in graph.feeds if name in with_rows]
    rows = count * (shapes[inputs[0]][graph.batch_axis(inputs[0]) or 0] if inputs else 1)
    words = (n for n in inputs if "int" in graph.types[n].dtype and len(shapes[n]) == 2)
    tokens = count * max((math.prod(shapes[name]) for name in words), default=0)
    flops = model_flops(graph, size, settings.amp_configs.dtype)
    share = utilization(flops, seconds * mesh.size / count, settings.rates)
    return rows / seconds, tokens / seconds if tokens > rows else None, share


def _with_whole(spans: list[Span], choice: Choice) -> list[Span]:
    """The ops on all rows run stage after stage, and delay all that follows the forward tasks."""
    if not (delay := sum(choice.estimate.whole)):
        return spans
    pause = clock = max(span.end for span in spans if span.kind == Section.F)
    moved = [
        span._replace(
            start=span.start + (delay if span.start >= pause else 0), end=span.end + delay
        )
        if span.end > pause
        else span
        for span in spans
    ]
    for stage, seconds in enumerate(choice.estimate.whole):
        if seconds:
            rank = choice.schedule.placement[stage]
            moved.append(Span(rank, Section.WHOLE, stage, None, clock, clock + seconds))
            clock += seconds
    return moved


def _stages(planner: Planner, choice: Choice, placed: Program) -> list[Stage]:
    costs = choice.estimate.costs
    ops_of: list[list[Op]] = [[] for _ in range(costs.stages)]
    for op in forward_ops(placed):
        ops_of[op.stage or 0].append(op)
    held: list[list[str]] = [[] for _ in ops_of]
    for name, segments in planner.work.state_uses.items():
        if placed.state[name].kind == "parameter":
            for stage in {bisect_right(choice.cuts, segment) - 1 for segment in segments}:
                held[stage].append(name)
    stages = []
    for stage, ops in enumerate(ops_of):
        first = next((op for op in ops if Trait.EVERYWHERE not in op.traits), None)
        begins = " at ".join(filter(None, (first.type, first.origin))) if first else ""
        seconds = costs.forward[stage] + costs.backward[stage] + costs.weight[stage]
        size = round(choice.estimate.state_bytes[stage] + costs.memory[stage])
        sends, whole = round(choice.estimate.sent_bytes[stage]), choice.estimate.whole[stage]
        routed = round(sum(planner.work.dispatched[choice.cuts[stage] : choice.cuts[stage + 1]]))
        stages.append(Stage(held[stage], seconds, size, sends, routed, len(ops), begins, whole))
    return stages
