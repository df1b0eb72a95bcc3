"""The search for the cuts with the shortest simulated step, under one schedule.

It starts from balanced stages and moves cuts while that helps. Its effort depends only on sizes,
and its random numbers are seeded, so all ranks agree.
"""

import math
import random
from collections.abc import Iterator
from itertools import pairwise, product
from typing import NamedTuple

from passes.planner.balance import Balancer
from passes.planner.estimate import estimate
from passes.planner.segments import Cuts
from passes.planner.workload import Workload
from passes.schedules.simulator import peak_memory, simulate
from passes.schedules.tasks import Schedule
from passes.sections import W

# Effort is counted in simulated tasks. Pricing a stage costs about as much as this many:
_STAGE_EFFORT = 25
_BASE_EFFORT = 30_000
_SEGMENT_EFFORT = 20
_LEAST_TRIALS = 8
_FEW_WAYS = 40_000  # to place the cuts: all of them are considered
_SKEWS = (0.0, 0.4, 1.0, -0.3)


class Found(NamedTuple):
    """Lower is better: first fit, then be fast."""

    excess: float  # the fullest rank's bytes above the limit
    seconds: float
    cuts: Cuts


def splits_backward(schedule: Schedule) -> bool:
    return any(task.kind == W for task in schedule.ranks[0])


class CutSearch:
    def __init__(self, work: Workload, schedule: Schedule, limit: float | None) -> None:
        self.work, self.schedule, self.limit = work, schedule, limit
        self.stages, self.split = len(schedule.placement), splits_backward(schedule)
        self.ranges = work.segments.ranges(self.stages)
        self.tasks = sum(map(len, schedule.ranks))
        self.trial = self.tasks + _STAGE_EFFORT * self.stages
        self.effort = max(_BASE_EFFORT + _SEGMENT_EFFORT * work.count, _LEAST_TRIALS * self.trial)
        self.seen: dict[Cuts, Found] = {}
        self.totals = [work.settings.accumulate_steps * seconds for seconds in work.passes]
        self.rng = random.Random(0)

    def best(self) -> Found:
        """If nothing fits the limit, the result is what comes closest."""
        best = self._descend(self._best_start())
        if math.prod(map(len, self.ranges)) <= _FEW_WAYS:
            return self._try_all(best)
        while self.effort > 0:
            self.effort -= _STAGE_EFFORT
            if self._is_legal(cuts := self._shaken(best.cuts)):
                best = min(best, self._descend(self._score(cuts)))
        return best

    def can_fit(self) -> bool:
        """A quick test. If it says yes, `best` will fit too."""
        best = self._best_start()
        return not best.excess or not self._descend(best).excess

    def _best_start(self) -> Found:
        balancer = Balancer(self.work, self.schedule)
        guesses = [balancer.by_time(skew, None) for skew in _SKEWS]
        if self.limit is not None:
            guesses += [balancer.by_time(0.0, self.limit), balancer.by_memory()]
        best = Found(math.inf, math.inf, ())
        for start in list(filter(None, guesses)) or [tuple(each[0] for each in self.ranges)]:
            best = min(best, self._score(start, best))
        return best

    def _try_all(self, best: Found) -> Found:
        """The best balanced first, until the work of one rank alone is more than the best step."""
        self.effort = max(self.effort, 0) + 8 * _BASE_EFFORT
        ways = filter(self._is_legal, product(*self.ranges))
        for bound, cuts in sorted((self._bound(cuts), cuts) for cuts in ways):
            if self.effort <= 0 or (not best.excess and bound >= best.seconds):
                break
            best = min(best, self._score(cuts, best))
        return best

    def _bound(self, cuts: Cuts) -> float:
        """A rank must wait for its first input, and then do all its work."""
        loads: dict[int, float] = {}
        for rank, (start, end) in zip(self.schedule.placement, pairwise(cuts)):
            loads[rank] = loads.get(rank, self.work.forward[start])
            loads[rank] += self.totals[end] - self.totals[start]
        return max(loads.values())

    def _is_legal(self, cuts: Cuts) -> bool:
        ascending = all(start < end for start, end in pairwise(cuts))
        return ascending and all(cut in allowed for cut, allowed in zip(cuts, self.ranges))

    def _score(self, cuts: Cuts, rival: Found | None = None) -> Found:
        """Cuts that cannot beat `rival` are not simulated."""
        if cuts in self.seen:
            return self.seen[cuts]
        self.effort -= self.trial - self.tasks
        priced = estimate(self.work, cuts, self.schedule.placement, self.split)
        costs, excess = priced.costs, 0.0
        if self.limit is not None:
            self.effort -= self.tasks // 4
            excess = max(0.0, max(peak_memory(self.schedule, costs)) - self.limit)
        busy, batches = list(priced.update), self.work.settings.accumulate_steps
        by_stage = zip(costs.forward, costs.backward, costs.weight)
        for rank, seconds in zip(self.schedule.placement, by_stage):
            busy[rank] += batches * sum(seconds)
        if rival and (excess, max(busy)) > rival[:2]:
            return Found(excess, math.inf, cuts)
        self.effort -= self.tasks
        found = Found(excess, priced.step_seconds(simulate(self.schedule, costs)), cuts)
        self.seen[cuts] = found
        return found

    def _descend(self, best: Found) -> Found:
        """Moves work from one stage to another, by shifting all the cuts between the two."""
        step = max(1, min(self.work.count // self.stages // 4, 8))
        while step and self.effort > 0:
            before = best
            for move in self._moves(step):
                while self.effort > 0 and self._is_legal(cuts := _shift(best.cuts, *move)):
                    if (found := self._score(cuts, best))[:2] >= best[:2]:
                        break
                    best = found
                self.effort -= self.stages // 4 + 1
                if self.effort <= 0:
                    break
            if best is before:
                step //= 2
        return best

    def _moves(self, step: int) -> Iterator[tuple[int, int, int]]:
        for width in range(1, self.stages):
            for first in range(1, self.stages - width + 1):
                yield first, first + width, step
                yield first, first + width, -step

    def _shaken(self, cuts: Cuts) -> Cuts:
        """Leaves a local optimum: one cut goes anywhere, or all move a little."""
        rng, inner = self.rng, list(cuts[1:-1])
        if rng.random() < 0.4:
            index = rng.randrange(len(inner))
            inner[index] = rng.choice(self.ranges[index + 1])
        else:
            reach = rng.choice((1, 2, 3, 5))
            inner = [cut + rng.randint(-reach, reach) for cut in inner]
        return (0, *sorted(inner), cuts[-1])


def _shift(cuts: Cuts, first: int, last: int, by: int) -> Cuts:
    return (*cuts[:first], *(cut + by for cut in cuts[first:last]), *cuts[last:])
