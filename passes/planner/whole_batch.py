"""The price of the ops that `whole_batch` takes out of the pipeline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from passes.analysis.phases import Form, Phases, likely_inputs
from passes.ir import FORWARD, Program
from passes.planner.kernels import kernels_of
from passes.planner.timings import Timings, estimate_timings
from passes.settings import Settings


@dataclass(frozen=True)
class WholeCosts:
    """For a step, by the op's index. They are empty if every op is pipelined."""

    seconds: Mapping[int, float] = field(default_factory=dict)
    bytes: Mapping[int, float] = field(default_factory=dict)


def whole_costs(
    graph: Program, settings: Settings, replicas: Sequence[int], timings: Timings
) -> WholeCosts:
    """`replicas` are the ranks of one stage. `timings` are those of one micro-batch."""
    if settings.whole_batch is False or not graph.gradients:
        return WholeCosts()
    sharing = replicas[:1] if settings.localsgd else replicas
    counts = len(sharing), len(replicas)
    tail = Phases(graph, likely_inputs(graph, settings, counts), settings, counts).tail
    if not tail.moved:
        return WholeCosts()
    rows = settings.micro_batch_size or 1
    _, of_few = _estimated(graph, settings, rows)
    sizes, of_all = _estimated(graph, settings, rows * settings.accumulate_steps * len(sharing))
    joined = {name for name, form in tail.wanted.items() if form is Form.JOINED}
    seconds, kept = {}, {}
    for index in sorted(tail.moved):
        op = graph.ops[index]
        gathered = sum(sizes[name] for name in joined.intersection(op.inputs))
        joined.difference_update(op.inputs)
        # The model says how an op grows with the rows, which is as their square for some.
        growth = of_all[index] / of_few[index] if of_few[index] else 1.0
        seconds[index] = (timings.seconds[index] + timings.weight_seconds[index]) * growth
        seconds[index] += settings.rates.all_reduce(gathered, sharing)
        made = [name for name in op.outputs if op.role == FORWARD and name not in graph.state]
        kept[index] = gathered + sum(sizes[name] for name in made)
    return WholeCosts(seconds, kept)


def _estimated(
    graph: Program, settings: Settings, rows: int
) -> tuple[Mapping[str, int], list[float]]:
    kernels = kernels_of(graph, settings, rows)
    timings = estimate_timings(kernels, settings.rates)
    return kernels.sizes, [a + b for a, b in zip(timings.seconds, timings.weight_seconds)]
