"""A step acted out one task or message at a time, to find an order for its transfers."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from passes.errors import VerificationError
from passes.schedules.costs import Costs
from passes.schedules.tasks import Order, Schedule, Task, Transfer


@dataclass(slots=True, eq=False)
class Message:
    """`made` and `needed` are when its two tasks end and start, if no transfer is in the way."""

    source: int
    target: int
    micro_batch: int
    sender: int
    receiver: int
    duration: float
    waiters: list[Message]  # what the task that needs it still lacks
    made: float = math.inf
    needed: float = math.inf


class Rehearsal:
    """Records `run` and `deliver` calls as orders. A delivery is both ends of a transfer at once."""

    def __init__(self, schedule: Schedule, edges: Collection[tuple[int, int]], costs: Costs):
        self._tasks = schedule.ranks
        self._inputs, self._outputs = _messages(schedule, edges, costs)
        self._starts, self._ends = self._ideal_times(costs)
        self._next = [0] * len(self._tasks)
        self.orders: list[list[Task | Transfer]] = [[] for _ in self._tasks]
        self.outbox: list[list[Message]] = [[] for _ in self._tasks]

    def missing(self, rank: int) -> list[Message]:
        """The messages that the rank's next task still waits for."""
        return self._inputs[rank][self._next[rank]]

    def can_run(self, rank: int) -> bool:
        return self._next[rank] < len(self._tasks[rank]) and not self.missing(rank)

    def next_start(self, rank: int) -> float:
        return self._starts[rank][self._next[rank]]

    def next_end(self, rank: int) -> float:
        return self._ends[rank][self._next[rank]]

    def send_deadline(self, rank: int) -> float:
        """The time by which the rank must go on sending, to delay nobody."""
        return min([each.needed - each.duration for each in self.outbox[rank]], default=math.inf)

    def run(self, rank: int) -> Task:
        index = self._next[rank]
        self._next[rank] += 1
        task = self._tasks[rank][index]
        self.orders[rank].append(task)
        if self._outputs[rank][index]:
            self.outbox[rank] += self._outputs[rank][index]
            self.outbox[rank].sort(key=lambda message: message.needed)
        return task

    def deliver(self, message: Message) -> None:
        source, target, batch = message.source, message.target, message.micro_batch
        self.orders[message.sender].append(Transfer("SEND", source, batch, target))
        self.orders[message.receiver].append(Transfer("RECV", target, batch, source))
        self.outbox[message.sender].remove(message)
        message.waiters.remove(message)

    def result(self) -> tuple[Order, ...]:
        return tuple(map(tuple, self.orders))

    def _ideal_times(self, costs: Costs) -> tuple[list[list[float]], list[list[float]]]:
        durations = costs.durations()
        starts: list[list[float]] = [[] for _ in self._tasks]
        ends: list[list[float]] = [[] for _ in self._tasks]
        awake = set(range(len(self._tasks)))
        while awake:
            rank = awake.pop()
            tasks, inputs, outputs = self._tasks[rank], self._inputs[rank], self._outputs[rank]
            now = ends[rank][-1] if ends[rank] else 0.0
            for index in range(len(ends[rank]), len(tasks)):
                for message in inputs[index]:
                    now = max(now, message.made + message.duration)
                if now == math.inf:
                    break
                for message in inputs[index]:
                    message.needed = now
                inputs[index].sort(key=lambda message: message.made)
                starts[rank].append(now)
                now += durations[tasks[index].kind][tasks[index].stage]
                ends[rank].append(now)
                for message in outputs[index]:
                    message.made = now
                    awake.add(message.receiver)
        for rank, tasks in enumerate(self._tasks):
            if len(ends[rank]) < len(tasks):
                raise VerificationError(
                    f"The schedule deadlocks: rank {rank} at {tasks[len(ends[rank])]}."
                )
            starts[rank].append(math.inf)
            ends[rank].append(math.inf)
        return starts, ends


_ByTask = list[list[list[Message]]]


def _messages(
    schedule: Schedule, edges: Collection[tuple[int, int]], costs: Costs
) -> tuple[_ByTask, _ByTask]:
    """The inputs and the outputs of each task, by rank and position. One more marks the end."""
    inputs: _ByTask = [[[] for _ in range(len(tasks) + 1)] for tasks in schedule.ranks]
    outputs: _ByTask = [[[] for _ in tasks] for tasks in schedule.ranks]
    position: dict[tuple[bool, int], dict[int, int]] = defaultdict(dict)
    for tasks in schedule.ranks:
        for index, (kind, stage, batch) in enumerate(tasks):
            if kind != "W":
                position[kind == "F", stage][batch] = index
    for source, target in sorted(set(edges)):
        sender, receiver = schedule.placement[source], schedule.placement[target]
        duration = costs.message(source, target)
        consumers = position[source < target, target]
        for batch, index in position[source < target, source].items():
            waiters = inputs[receiver][consumers[batch]]
            message = Message(source, target, batch, sender, receiver, duration, waiters)
            waiters.append(message)
            outputs[sender][index].append(message)
    return inputs, outputs
