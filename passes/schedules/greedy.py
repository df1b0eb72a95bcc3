"""List scheduling: whenever a rank is free, it starts its most urgent task that is ready.

A micro-batch takes 2 × stages steps: forward through the stages, then back. Steps are numbered
along that path. W tasks are on no path, so they fill gaps and run when memory is short.
"""

import heapq
import math
from collections import deque
from typing import NamedTuple

from passes.schedules.costs import Costs, with_tolerance
from passes.schedules.fixed import stages_by_rank
from passes.schedules.simulator import chain_delays
from passes.schedules.tasks import Placement, Schedule, Task
from passes.sections import B, F, W


class Phase(NamedTuple):
    """What is urgent in one part of the step. By default, the oldest micro-batch."""

    early_steps: float  # favours the start of the path, over an older micro-batch further on
    forward_steps: float  # favours F over B
    in_flight: float  # caps unfinished micro-batches, as a multiple of those that fit in memory
    patience: float  # the part of a task's time that a rank idles for a more urgent one


class Policy(NamedTuple):
    warm_up: Phase  # until the first micro-batch is back
    steady: Phase
    cool_down: Phase
    cool_down_start: float  # micro-batches yet to start by then, as a multiple of the ranks
    first_patience: float  # patience for the first micro-batch, which every rank waits for


class ListScheduler:
    """One run of a policy. One micro-batch must fit in `limit` on every rank."""

    def __init__(
        self, placement: Placement, micro_batches: int, costs: Costs, limit: float, policy: Policy
    ) -> None:
        self._placement, self._micro_batches = placement, micro_batches
        self._costs, self._policy = costs, policy
        self._stages = stages_by_rank(placement)
        ranks, steps = len(self._stages), 2 * len(placement)
        self._rank_of = placement + placement[::-1]
        self._durations = costs.forward + costs.backward[::-1]
        self._delays = chain_delays(placement, costs, -1) + chain_delays(placement, costs, 1)[::-1]
        self._steps = [[steps - 1 - s for s in own] + own[::-1] for own in self._stages]
        # For each step: when its inputs arrive, by micro-batch, and how many it has run.
        self._arrivals = [[0.0] * micro_batches] + [[] for _ in range(steps - 1)]
        self._done = [0] * steps
        self._free = [with_tolerance(limit) - costs.resident(rank) for rank in range(ranks)]
        needs = (sum(costs.memory[stage] for stage in own) for own in self._stages)
        self._room = min([micro_batches, *(f / need for f, need in zip(self._free, needs) if need)])
        self._weights: list[deque[tuple[str, int, int]]] = [deque() for _ in range(ranks)]
        self._orders: list[list[tuple[str, int, int]]] = [[] for _ in range(ranks)]
        self._busy_until = [0.0] * ranks
        self._alarm = [0.0] * ranks
        self._events = [(0.0, rank) for rank in range(ranks)]
        self._cool_down_at = max(1, micro_batches - round(policy.cool_down_start * ranks))
        self._enter(policy.warm_up)

    def run(self) -> float:
        """Schedules every task, and returns the makespan."""
        while self._events:
            now, rank = heapq.heappop(self._events)
            if now == self._alarm[rank]:
                self._alarm[rank] = math.inf
                self._wake(rank, self._act(rank, now))
        assert self._done[-1] == self._micro_batches, "the oldest micro-batch can always go on"
        return max(self._busy_until)

    def schedule(self) -> Schedule:
        orders = (tuple(map(Task._make, order)) for order in self._orders)
        return Schedule(self._placement, tuple(orders))

    def _enter(self, phase: Phase) -> None:
        ranks, stages = len(self._stages), len(self._placement)
        early, forward, steps = phase.early_steps, phase.forward_steps, 2 * stages
        of_backward = [0.0] * stages + [forward] * stages
        self._bias = [ranks * (early * s / steps + of_backward[s]) for s in range(steps)]
        self._cap = max(1, round(phase.in_flight * self._room))
        self._patience = phase.patience

    def _wake(self, rank: int, time: float) -> None:
        if time < self._alarm[rank]:
            self._alarm[rank] = time
            heapq.heappush(self._events, (time, rank))

    def _act(self, rank: int, now: float) -> float:
        """Starts a task or waits. Returns when to look again, if no message comes before."""
        done, stages = self._done, len(self._placement)
        best, best_key, starved_key = -1, math.inf, math.inf  # a lower key is more urgent
        coming = []
        for step in self._steps[rank]:
            batch, arrivals = done[step], self._arrivals[step]
            if batch == len(arrivals) or (step == 0 and batch - done[-1] >= self._cap):
                continue
            key = batch + self._bias[step] if batch else -math.inf
            if step < stages and not self._has_memory(rank, step):
                starved_key = min(starved_key, key)
            elif arrivals[batch] > now:
                coming.append((arrivals[batch], key))
            elif key < best_key:
                best, best_key = step, key
        weights = self._weights[rank]
        fill = weights and (best < 0 or starved_key < best_key)
        if fill:
            best_key, duration = starved_key, self._costs.weight[weights[0][1]]
        elif best >= 0:
            duration = self._durations[best]
        else:
            return min(coming)[0] if coming else math.inf
        for arrival, key in sorted(coming):
            patience = self._policy.first_patience if key == -math.inf else self._patience
            if key < best_key and arrival - now < patience * duration:
                return arrival
        end = self._busy_until[rank] = now + duration
        if fill:
            self._free[rank] += self._costs.weight_memory[weights[0][1]]
            self._orders[rank].append(weights.popleft())
        else:
            self._take_step(rank, best, end)
        return end

    def _has_memory(self, rank: int, stage: int) -> bool:
        """Leaves room for the oldest micro-batch's forward passes, or all could stop."""
        done, memory, own = self._done, self._costs.memory, self._stages[rank]
        need, oldest = memory[stage], done[own[-1]]
        if done[stage] != oldest:
            for later in own:
                if done[later] == oldest:
                    need += memory[later]
        return need <= self._free[rank]

    def _take_step(self, rank: int, step: int, end: float) -> None:
        batch, last = self._done[step], len(self._done) - 1
        self._done[step] += 1
        if step < len(self._placement):
            self._orders[rank].append((F, step, batch))
            self._free[rank] -= self._costs.memory[step]
            if step == 0 and batch + 1 == self._cool_down_at:
                self._enter(self._policy.cool_down)
        else:
            stage = last - step
            self._orders[rank].append((B, stage, batch))
            self._weights[rank].append((W, stage, batch))
            self._free[rank] += self._costs.memory[stage] - self._costs.weight_memory[stage]
        if step < last:
            arrival, receiver = end + self._delays[step + 1], self._rank_of[step + 1]
            self._arrivals[step + 1].append(arrival)
            self._wake(receiver, max(arrival, self._busy_until[receiver]))
        elif batch == 0 and self._done[0] < self._cool_down_at:
            self._enter(self._policy.steady)
