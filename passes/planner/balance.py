"""First guesses for the cuts, from running totals alone: bisection over a greedy fill."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial

from passes.planner.segments import Cuts
from passes.planner.workload import Workload
from passes.schedules.tasks import Schedule
from passes.sections import F, W

_HALVINGS = 14
_LOOK_BACK = 256  # segments in which a stage looks for a narrower place to end


class Balancer:
    """A rank's stages are taken to share its time and its memory equally."""

    def __init__(self, work: Workload, schedule: Schedule) -> None:
        self._work, self._stages = work, len(schedule.placement)
        self._ranges = work.segments.ranges(self._stages)
        self._chunks = self._stages / len(schedule.ranks)
        self._in_flight = _in_flight(schedule)
        self._batches = work.settings.accumulate_steps
        updates = [seconds / self._batches for seconds in work.update.before]
        self._total = [passes + update for passes, update in zip(work.passes, updates)]
        # What a cut adds to each of the two stages beside it.
        crossing = zip(work.values.across, work.gradients.across, work.gradient_bytes.across)
        link = work.network.link(0, len(schedule.ranks) - 1)
        self._cut_cost = [
            (values + gradients + 4 * tied / self._batches) / link.bytes_per_second / 2
            for values, gradients, tied in crossing
        ]

    def by_time(self, skew: float, limit: float | None) -> Cuts | None:
        """The slowest stage is as fast as can be. With `skew`, later stages get less."""
        most = (self._total[-1] + 2 * max(self._cut_cost)) * 2 + 1e-9
        slope = skew / self._batches
        return _bisect(lambda seconds: self._fill(seconds, slope, limit), most / self._stages, most)

    def by_memory(self) -> Cuts:
        """The fullest stage is as small as can be."""
        whole = self._memory(max(self._in_flight), 0, self._work.count)
        cuts = _bisect(lambda limit: self._fill(math.inf, 0.0, limit), whole / self._stages, whole)
        return cuts or tuple(each[0] for each in self._ranges)

    def _memory(self, in_flight: int, start: int, end: int) -> float:
        """The bytes on a rank whose stages are all like this one."""
        work = self._work
        fixed = work.state.within(start, end) + work.transient(start, end) / self._chunks
        return (fixed + in_flight * work.activations(start, end)) * self._chunks

    def _fill(self, seconds: float, slope: float, limit: float | None) -> Cuts | None:
        total, cut_cost = self._total, self._cut_cost
        cuts = [0]
        for stage, allowed in enumerate(self._ranges[1:]):
            start = cuts[-1]
            reach = seconds + total[start] * (1 - slope) - cut_cost[start]
            stop = min(allowed.stop, bisect_right(total, reach))
            ends = range(max(allowed.start, start + 1), stop)
            if limit is not None:
                needed = partial(self._memory, self._in_flight[stage], start)
                ends = ends[: bisect_right(ends, limit, key=needed)]
            best, progress = None, -math.inf
            for end in ends[: -_LOOK_BACK - 1 : -1]:
                if total[end] <= progress:
                    break
                if total[end] + cut_cost[end] <= reach and total[end] - cut_cost[end] > progress:
                    best, progress = end, total[end] - cut_cost[end]
            if best is None:
                return None
            cuts.append(best)
        return tuple(cuts)


def _bisect(attempt: Callable[[float], Cuts | None], guess: float, most: float) -> Cuts | None:
    """The result for the lowest bound that has one."""
    low, high = 0.0, guess
    while (best := attempt(high)) is None:
        if high >= 2 * most:
            return None
        low, high = high, 2 * high
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        if (found := attempt(middle)) is None:
            low = middle
        else:
            best, high = found, middle
    return best


def _in_flight(schedule: Schedule) -> Sequence[int]:
    """The most micro-batches that each stage has begun and not finished."""
    now, most = [0] * len(schedule.placement), [0] * len(schedule.placement)
    for tasks in schedule.ranks:
        for kind, stage, _ in tasks:
            now[stage] += 1 if kind == F else 0 if kind == W else -1
            most[stage] = max(most[stage], now[stage])
    return most
