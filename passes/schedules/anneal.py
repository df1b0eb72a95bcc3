"""Shortens a schedule by moving single tasks, sweeping through time forwards and backwards.

A sweep replays the schedule. At each task it knows the exact time so far and, from the sweep
before, the longest path from every later task to the end. So it can price pulling one of the next
few tasks to the front, in a few additions. The makespan alone would be a poor price, as many paths
are critical at once and no single move shortens them all. Instead each path costs
exp((length - makespan) / temperature), which rewards slack on all the long ones. The temperature
falls from sweep to sweep. A backward sweep is a forward one on the mirrored schedule.
"""

import heapq
import math
import random
from dataclasses import dataclass

from passes.schedules.costs import Costs, with_tolerance
from passes.schedules.tasks import Placement, Schedule, Task
from passes.sections import B, F, W

_REACH = 5  # how many tasks a move may jump over
_NOISE = 0.1  # lets moves of about equal price happen
_HOT, _COLD = 0.8, 0.03  # temperatures, in units of the mean task's time
_SWEEPS_TO_COOL = 150  # from _HOT; a shorter run starts cooler


@dataclass
class _Links:
    """What each task, by number, depends on in one direction of time."""

    remote: list[int]  # the task on another rank, or -1
    delay: list[float]  # of that task's message
    local: list[list[int]]
    memory: list[float]  # what running the task in this direction adds


def anneal(schedule: Schedule, costs: Costs, limit: float, sweeps: int, goal: float) -> Schedule:
    """The best schedule seen in `sweeps` sweeps, or the first that reaches `goal`.

    `schedule` has B and W tasks, not BW, and fits in `limit`. So does the result.
    """
    state = _Annealer(schedule, costs, limit)
    unit = sum(state.durations) / len(state.durations)
    hot = _HOT * min(1.0, math.sqrt(sweeps / _SWEEPS_TO_COOL))
    for _ in range(2):
        state.sweep(temperature=0.0)
    best, shortest = state.snapshot(), state.makespan
    for left in reversed(range(sweeps)):
        if shortest <= with_tolerance(goal):
            break
        state.sweep(unit * (_COLD + hot * left / sweeps))
        if state.makespan < shortest:
            best, shortest = state.snapshot(), state.makespan
    return Schedule(schedule.placement, tuple(tuple(state.tasks[n] for n in row) for row in best))


class _Annealer:
    def __init__(self, schedule: Schedule, costs: Costs, limit: float) -> None:
        self.tasks = [task for order in schedule.ranks for task in order]
        number = {task: index for index, task in enumerate(self.tasks)}
        durations = costs.durations()
        self.durations = [durations[kind][stage] for kind, stage, _ in self.tasks]
        self.makespan = 0.0
        self._orders = [[number[task] for task in order] for order in schedule.ranks]
        self._rank_of = [schedule.placement[task.stage] for task in self.tasks]
        self._room = [with_tolerance(limit) - costs.resident(r) for r in range(len(self._orders))]
        self._before, self._after = _links(number, schedule.placement, costs)
        # Idle time arises while the pipeline fills and drains, so only so many tasks at each end of
        # an order may move: those of about two micro-batches for each rank of the pipeline.
        self._margin = max(100, 6 * len(schedule.placement))
        self._mirrored = False
        self._tails: list[float] = []  # from each task's start to the end of the step
        self._old_ends: list[float] = []  # from the last sweep in this direction
        self._ends: list[float] = []  # -1 until this sweep has run the task
        self._random = random.Random(0).random

    def snapshot(self) -> list[list[int]]:
        return [order[:: -1 if self._mirrored else 1] for order in self._orders]

    def sweep(self, temperature: float) -> None:
        """Replays the schedule, moving tasks if `temperature` is above zero, and mirrors it."""
        before, after, orders = self._before, self._after, self._orders
        ends = self._ends = [-1.0] * len(self.tasks)
        cursor, clock, room = [0] * len(orders), [0.0] * len(orders), list(self._room)
        events: list[tuple[float, int]] = []

        def queue_next(rank: int) -> None:
            if cursor[rank] < len(orders[rank]):
                task = orders[rank][cursor[rank]]
                source = before.remote[task]
                if source < 0:
                    heapq.heappush(events, (clock[rank], rank))
                elif ends[source] >= 0:
                    start = max(clock[rank], ends[source] + before.delay[task])
                    heapq.heappush(events, (start, rank))

        for rank in range(len(orders)):
            queue_next(rank)
        while events:
            start, rank = heapq.heappop(events)
            order, index = orders[rank], cursor[rank]
            if temperature and not self._margin <= index < len(order) - self._margin:
                jump = self._best_jump(order, index, clock[rank], start, room[rank], temperature)
                if jump:
                    self._pull(order, index, jump)
            task, start = order[index], clock[rank]
            if before.remote[task] >= 0:
                start = max(start, ends[before.remote[task]] + before.delay[task])
            clock[rank] = ends[task] = start + self.durations[task]
            room[rank] -= before.memory[task]
            cursor[rank] += 1
            queue_next(rank)
            target = after.remote[task]
            if target >= 0:
                peer = self._rank_of[target]
                if orders[peer][cursor[peer]] == target:
                    queue_next(peer)
        self.makespan = max(clock)
        for order in orders:
            order.reverse()
        self._before, self._after, self._mirrored = after, before, not self._mirrored
        self._old_ends, self._tails = self._tails, ends

    def _best_jump(
        self, order: list[int], index: int, free_at: float, now: float, room: float, heat: float
    ) -> int:
        """How far ahead the task is that had best run next. Zero keeps the order."""
        before, after, ends, tails = self._before, self._after, self._ends, self._tails
        makespan, exp = self.makespan, math.exp
        passed: list[tuple[float, float, float]] = []
        best, best_ratio = 0, 1.0
        end, price, held, peak = free_at, 0.0, 0.0, 0.0
        for jump, task in enumerate(order[index : index + _REACH + 1]):
            source, target, duration = before.remote[task], after.remote[task], self.durations[task]
            arrival, known = 0.0, source < 0 or ends[source] >= 0
            if source >= 0:
                made = ends[source] if known else max(self._old_ends[source], now)
                arrival = made + before.delay[task]
            # Add a task's end to `beyond`, and you have how far its message overruns the makespan.
            beyond = tails[target] + after.delay[task] - makespan if target >= 0 else -math.inf
            movable = jump and known and arrival < end and peak + before.memory[task] <= room
            end = (end if end > arrival else arrival) + duration
            price += exp(min(50.0, (end + beyond) / heat))
            if movable and all(ends[other] >= 0 for other in before.local[task]):
                new_end, new_price = free_at, 0.0
                for ready, length, overrun in ((arrival, duration, beyond), *passed):
                    new_end = (new_end if new_end > ready else ready) + length
                    new_price += exp(min(50.0, (new_end + overrun) / heat))
                following = index + jump + 1
                rest = (tails[order[following]] if following < len(order) else 0.0) - makespan
                new = new_price + exp(min(50.0, (new_end + rest) / heat)) + 1e-300
                old = price + exp(min(50.0, (end + rest) / heat)) + 1e-300
                ratio = new / old * (1 + _NOISE * (self._random() - 0.5))
                if ratio < best_ratio:
                    best, best_ratio = jump, ratio
            passed.append((arrival, duration, beyond))
            held += before.memory[task]
            if held > peak:
                peak = held
        return best

    def _pull(self, order: list[int], index: int, jump: int) -> None:
        """Moves a task to `index`, and corrects the tails of those that it passed."""
        order.insert(index, order.pop(index + jump))
        after, tails, following = self._after, self._tails, index + jump + 1
        tail = tails[order[following]] if following < len(order) else 0.0
        for task in order[index + jump : index : -1]:
            if after.remote[task] >= 0:
                tail = max(tail, tails[after.remote[task]] + after.delay[task])
            tail = tails[task] = tail + self.durations[task]


def _links(number: dict[Task, int], placement: Placement, costs: Costs) -> tuple[_Links, _Links]:
    """The dependencies of the schedule, and those of its mirror image."""
    changes, count, last = costs.memory_changes(), len(number), len(placement) - 1
    added = [changes[kind][stage] for kind, stage, _ in number]
    before, after = (
        _Links([-1] * count, [0.0] * count, [[] for _ in number], [sign * each for each in added])
        for sign in (1, -1)
    )
    for (kind, stage, batch), task in number.items():
        sources = [Task(kind, stage, batch - 1)] if batch else []
        if kind == W:
            sources.append(Task(B, stage, batch))
        elif kind == B:
            sources.append(Task(F, last, batch) if stage == last else Task(B, stage + 1, batch))
        elif stage:
            sources.append(Task(F, stage - 1, batch))
        for source in sources:
            other = number[source]
            if placement[source.stage] == placement[stage]:
                before.local[task].append(other)
                after.local[other].append(task)
            else:
                before.remote[task], after.remote[other] = other, task
                before.delay[task] = after.delay[other] = costs.message(source.stage, stage)
    return before, after
