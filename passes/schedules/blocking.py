"""A step acted out one task or message at a time, to find an order for its transfers."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from passes.errors import VerificationError
from passes.schedules.costs import Costs
from passes.schedules.tasks import Schedule, Task, Transfer
from passes.sections import F, Section, W

Edges = Collection[tuple[int, int]]  # the source and target stages of messages
_ByTask = list[list[list["Message"]]]


@dataclass(slots=True, eq=False)
class Message:
    source: int
    target: int
    micro_batch: int
    sender: int
    receiver: int
    duration: float
    consumer: int  # the index of the task that needs it, on the receiver
    arrival: float = math.inf  # at the earliest
    deadline: float = math.inf  # if it leaves after this, the step takes longer


class BlockingSimulation:
    """Records `run` and `deliver` calls as orders, and keeps each rank's clock.

    A delivery writes both ends of a transfer at once, which is what makes the orders safe.
    """

    def __init__(self, schedule: Schedule, edges: Edges, costs: Costs):
        self._tasks = schedule.ranks
        self._blocking = costs.blocking
        durations = costs.durations()
        self._durations = [[durations[kind][s] for kind, s, _ in tasks] for tasks in self._tasks]
        # By rank and index of the task. One more index stands for the end of the step.
        self._inputs: _ByTask = [[[] for _ in range(len(tasks) + 1)] for tasks in self._tasks]
        self._outputs: _ByTask = [[[] for _ in tasks] for tasks in self._tasks]
        self._connect(schedule, edges, costs)
        self._latest = self._latest_starts(*self._ideal_run())
        self._next = [0] * len(self._tasks)
        self.clock = [0.0] * len(self._tasks)
        self.orders: list[list[Task | Transfer]] = [[] for _ in self._tasks]
        self.outbox: list[list[Message]] = [[] for _ in self._tasks]  # most urgent first

    def missing(self, rank: int) -> list[Message]:
        """The messages that the rank's next task still waits for."""
        return self._inputs[rank][self._next[rank]]

    def can_run(self, rank: int) -> bool:
        return self._next[rank] < len(self._tasks[rank]) and not self.missing(rank)

    def next_duration(self, rank: int) -> float:
        return self._durations[rank][self._next[rank]]

    def deadline(self, rank: int) -> float:
        """The time by which the rank must go on computing and sending, not to delay the step."""
        latest = self._latest[rank][self._next[rank]]
        return min(latest, self.outbox[rank][0].deadline) if self.outbox[rank] else latest

    def run(self, rank: int) -> list[Message]:
        """Runs the rank's next task, and returns the messages that it made."""
        index = self._next[rank]
        self._next[rank] += 1
        self.clock[rank] += self._durations[rank][index]
        self.orders[rank].append(self._tasks[rank][index])
        made = self._outputs[rank][index]
        if made:
            self.outbox[rank] += made
            self.outbox[rank].sort(key=lambda message: message.deadline)
        return made

    def deliver(self, message: Message) -> None:
        source, target, batch = message.source, message.target, message.micro_batch
        sender, receiver, clock = message.sender, message.receiver, self.clock
        self.orders[sender].append(Transfer(Section.SEND, source, batch, target))
        self.orders[receiver].append(Transfer(Section.RECV, target, batch, source))
        self.outbox[sender].remove(message)
        self._inputs[receiver][message.consumer].remove(message)
        if self._blocking:
            clock[sender] = clock[receiver] = max(clock[sender], clock[receiver]) + message.duration
        else:
            clock[receiver] = max(clock[receiver], clock[sender] + message.duration)

    def _connect(self, schedule: Schedule, edges: Edges, costs: Costs) -> None:
        index_of: dict[tuple[bool, int], dict[int, int]] = defaultdict(dict)
        for tasks in schedule.ranks:
            for index, (kind, stage, batch) in enumerate(tasks):
                if kind != W:
                    index_of[kind == F, stage][batch] = index
        for source, target in sorted(set(edges)):
            sender, receiver = schedule.placement[source], schedule.placement[target]
            duration = costs.message(source, target)
            consumers = index_of[source < target, target]
            for batch, index in index_of[source < target, source].items():
                consumer = consumers[batch]
                message = Message(source, target, batch, sender, receiver, duration, consumer)
                self._inputs[receiver][consumer].append(message)
                self._outputs[sender][index].append(message)

    def _ideal_run(self) -> tuple[list[int], float]:
        """The rank of each task, producers before consumers, and the makespan."""
        done, clock = [0] * len(self._tasks), [0.0] * len(self._tasks)
        sequence = []
        awake = set(range(len(self._tasks)))
        while awake:
            rank = awake.pop()
            for index in range(done[rank], len(self._tasks[rank])):
                inputs, start = self._inputs[rank][index], clock[rank]
                for message in inputs:
                    start = max(start, message.arrival)
                if start == math.inf:
                    break
                if len(inputs) > 1:
                    inputs.sort(key=lambda message: message.arrival)
                clock[rank] = start + self._durations[rank][index]
                done[rank] += 1
                sequence.append(rank)
                for message in self._outputs[rank][index]:
                    message.arrival = clock[rank] + message.duration
                    awake.add(message.receiver)
        for rank, tasks in enumerate(self._tasks):
            if done[rank] < len(tasks):
                stuck = tasks[done[rank]]
                raise VerificationError(f"The schedule deadlocks: rank {rank} at {stuck}.")
        return sequence, max(clock)

    def _latest_starts(self, sequence: list[int], makespan: float) -> list[list[float]]:
        latest = [[makespan] * (len(tasks) + 1) for tasks in self._tasks]
        left = [len(tasks) for tasks in self._tasks]
        for rank in reversed(sequence):
            index = left[rank] = left[rank] - 1
            end = latest[rank][index + 1]
            for message in self._outputs[rank][index]:
                message.deadline = latest[message.receiver][message.consumer] - message.duration
                end = min(end, message.deadline)
            latest[rank][index] = end - self._durations[rank][index]
        return latest
