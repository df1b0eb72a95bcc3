"""The price of the ops that `whole_batch` takes out of the pipeline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from passes.analysis.phases import Form, Phases, likely_inputs
from passes.analysis.sharding.own_rows import plan_rows
from passes.ir import FORWARD, Program
from passes.planner.collectives import collectives_in, on_one_rank
from passes.planner.kernels import Kernels, kernels_of
from passes.planner.timings import Timings, estimate_timings
from passes.rewrites.backward.accumulate import Accumulate
from passes.rewrites.loss.gather_rows import GatherRows
from passes.rewrites.sharding.split_rows import SplitRows
from passes.sections import Section
from passes.settings import Settings


@dataclass(frozen=True)
class WholeCosts:
    """For a step, by the op's index. They are empty if every op is pipelined."""

    seconds: Mapping[int, float] = field(default_factory=dict)
    bytes: Mapping[int, float] = field(default_factory=dict)


class WholeBatch:
    """For one graph, under settings that differ only in the layout."""

    def __init__(self, graph: Program) -> None:
        self._graph = graph
        self._pipelined: set[tuple[bool, ...]] = set()  # the ways to split that leave no such op

    def costs(self, settings: Settings, replicas: Sequence[int], timings: Timings) -> WholeCosts:
        """`replicas` are the ranks of one stage. `timings` are those of one micro-batch."""
        graph, sharing = self._graph, replicas[:1] if settings.localsgd else replicas
        counts = len(sharing), len(replicas)
        way = tuple(count > 1 for count in (settings.accumulate_steps, *counts))
        if settings.whole_batch is False or not graph.gradients or way in self._pipelined:
            return WholeCosts()
        phases = Phases(graph, likely_inputs(graph, settings, counts), settings, counts)
        if phases.tail.moved:
            return _costs(phases, sharing, timings)
        self._pipelined.add(way)
        return WholeCosts()


def _costs(phases: Phases, sharing: Sequence[int], timings: Timings) -> WholeCosts:
    graph, settings = phases.program, phases.settings
    rows, plan = settings.rows, plan_rows(phases)
    own_rows = rows * settings.accumulate_steps
    _, of_few = _estimated(graph, settings, rows)
    on_own = on_all = _estimated(graph, settings, own_rows)
    if len(sharing) > 1:
        on_all = _estimated(graph, settings, own_rows * len(sharing))
    joined = {name for name, form in phases.tail.wanted.items() if form is Form.JOINED}
    seconds, kept = {}, {}
    for index in sorted(phases.tail.moved):
        op = graph.ops[index]
        kernels, of_many = on_own if op.key in plan.strategies else on_all
        # The model says how an op grows with the rows, which is as their square for some.
        growth = of_many[index] / of_few[index] if of_few[index] else 1.0
        seconds[index] = (timings.seconds[index] + timings.weight_seconds[index]) * growth
        made = [name for name in op.outputs if op.role == FORWARD and name not in graph.state]
        kept[index] = sum(kernels.sizes[name] for name in (*made, *joined.intersection(op.inputs)))
        joined.difference_update(op.inputs)
    if len(sharing) > 1:
        split = SplitRows(plan)(Accumulate()(GatherRows(phases)(on_one_rank(graph))))
        index_of = {graph.ops[index].key: index for index in seconds}
        for key, op, size in collectives_in(split, on_all[0].shapes):
            if op.section == Section.WHOLE:
                index = index_of.get(key, min(seconds))
                seconds[index] += settings.rates.collective(op.type, size, sharing)
    return WholeCosts(seconds, kept)


def _estimated(graph: Program, settings: Settings, rows: int) -> tuple[Kernels, list[float]]:
    kernels = kernels_of(graph, settings, rows)
    timings = estimate_timings(kernels, settings.rates)
    return kernels, [a + b for a, b in zip(timings.seconds, timings.weight_seconds)]
