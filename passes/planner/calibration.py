"""Corrects the estimated time of each op by the measured time of the section that it is in."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import pairwise

from passes.ir import FORWARD, OPTIMIZE, Program
from passes.planner.segments import Cuts
from passes.planner.timings import Timings
from passes.planner.workload import Workload
from passes.sections import BW, B, F, Section, W

# Seconds of one stage: "F", and "BW" or "B" and "W", for a micro-batch; "update" for a step.
Measured = Mapping[str, float]


def even_slices(work: Workload, count: int) -> Cuts:
    """About `count` runs of segments that take equal times. A slow segment runs alone."""
    total, cuts = work.passes, [0]
    for segment in range(1, work.count):
        if total[segment + 1] - total[cuts[-1]] > total[-1] / count:
            cuts.append(segment)
    return (*cuts, work.count)


def calibrated(
    graph: Program, timings: Timings, work: Workload, cuts: Cuts, measured: Sequence[Measured]
) -> Timings:
    """`measured` is of these cuts, with each stage on a rank of its own."""
    factors = [_factors(work, *run, each) for run, each in zip(pairwise(cuts), measured)]
    expected = sum(work.update.within(*run) + work.common.update_seconds for run in pairwise(cuts))
    overhead = len(measured) * work.rates.task_seconds
    took = _net(sum(each[Section.UPDATE] for each in measured), overhead)
    update = _ratio(took, expected * work.network.parts(1))  # measured without sharding
    seconds, weight_seconds = list(timings.seconds), list(timings.weight_seconds)
    for index, op in enumerate(graph.ops):
        if op.role == OPTIMIZE:
            seconds[index] *= update
        elif index in work.located:
            forward, backward, weight = factors[bisect_right(cuts, work.located[index]) - 1]
            seconds[index] *= forward if op.role == FORWARD else backward
            weight_seconds[index] *= weight
    return Timings(tuple(seconds), tuple(weight_seconds), measured=True)


def _factors(work: Workload, start: int, end: int, measured: Measured) -> tuple[float, ...]:
    net = {kind: _net(seconds, work.rates.task_seconds) for kind, seconds in measured.items()}
    forward, backward, weight = (
        total[end] - total[start] for total in (work.forward, work.backward, work.weight)
    )
    took_forward, took_backward = net.get(F, 0.0), net.get(B, net.get(BW, 0.0))
    if work.settings.recompute:
        backward, took_backward = backward - forward, _net(took_backward, took_forward)
    if W in net:
        took = _ratio(took_backward, backward), _ratio(net[W], weight)
    else:
        took = (_ratio(took_backward, backward + weight),) * 2
    return _ratio(took_forward, forward), *took


def _net(seconds: float, overhead: float) -> float:
    return max(seconds - overhead, seconds / 10)


def _ratio(measured: float, expected: float) -> float:
    return measured / expected if expected > 1e-12 and measured else 1.0
