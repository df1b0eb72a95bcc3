"""Places sends and receives among the tasks of a schedule.

The fastest order sends right after the task that makes a value and receives right before the task
that needs it. That order deadlocks when transfers block:

    rank 0:  F1  SEND f1  RECV b0  B0
    rank 1:  B0  SEND b0  RECV f1  F1

So we act the step out with blocking transfers, and write down what happens. Whenever ranks wait
for each other in a cycle, we receive one message early or send one late, whichever has the most
time to spare. The result is the ranks' view of one global sequence, so it cannot deadlock, and
neither can any part of it.
"""

import heapq
from collections.abc import Sequence

from passes.schedules.blocking import BlockingSimulation, Edges, Message
from passes.schedules.costs import Costs
from passes.schedules.tasks import Order, Schedule

_PATIENCE = (0.0, 0.25, 0.5)  # how much of its next task's time a rank waits for a busy peer


def place_transfers(
    schedule: Schedule, edges: Edges, costs: Costs | None = None
) -> tuple[Order, ...]:
    """Each rank's tasks and transfers, given the (source, target) stages of the messages."""
    if not edges:
        return schedule.ranks
    costs = costs or Costs.uniform(len(schedule.placement))
    best = _overlapping(BlockingSimulation(schedule, edges, costs))
    if costs.blocking:
        others = (_blocking(BlockingSimulation(schedule, edges, costs), each) for each in _PATIENCE)
        best = min(best, *others, key=lambda step: max(step.clock))
    return tuple(map(tuple, best.orders))


def chain_edges(placement: Sequence[int]) -> list[tuple[int, int]]:
    """The messages of a model in which each stage feeds only the next."""
    cuts = [s for s in range(1, len(placement)) if placement[s - 1] != placement[s]]
    return [edge for stage in cuts for edge in ((stage - 1, stage), (stage, stage - 1))]


def _overlapping(step: BlockingSimulation) -> BlockingSimulation:
    for first in range(len(step.orders)):
        chain = [first]  # each of these ranks waits for the next
        while chain:
            rank = chain[-1]
            while not step.outbox[rank] and step.can_run(rank):
                step.run(rank)
            message = _awaited(step, rank)
            if message is None:
                chain.pop()
                continue
            peer = message.receiver if message.sender == rank else message.sender
            if _awaited(step, peer) is message:
                step.deliver(message)
                moved = [rank, peer]
            elif peer in chain:
                moved = _break_cycle(step, chain[chain.index(peer) :])
            else:
                chain.append(peer)
                continue
            del chain[min(chain.index(each) for each in moved if each in chain) + 1 :]
    return step


def _awaited(step: BlockingSimulation, rank: int) -> Message | None:
    waiting = step.outbox[rank] or step.missing(rank)
    return waiting[0] if waiting else None


def _break_cycle(step: BlockingSimulation, cycle: list[int]) -> list[int]:
    """Makes the move that has the most time to spare, and returns the ranks that it moved."""
    moves: list[tuple[float, int, Message | None]] = []
    for rank in cycle:
        if not step.outbox[rank]:
            continue
        message = step.outbox[rank][0]
        now = step.clock[rank]
        moves.append((step.deadline(message.receiver) - now - message.duration, rank, message))
        if step.can_run(rank):
            moves.append((message.deadline - now - step.next_duration(rank), rank, None))
    _, rank, early = max(moves, key=lambda move: move[0])
    if early is None:
        step.run(rank)
        return [rank]
    step.deliver(early)
    return [rank, early.receiver]


def _blocking(step: BlockingSimulation, patience: float) -> BlockingSimulation:
    """Here a transfer holds up both ends, so it goes where their gaps between tasks are closest."""
    inbox: list[list[Message]] = [[] for _ in step.orders]
    events = [(0.0, rank) for rank in range(len(step.orders))]
    while events:
        now, rank = heapq.heappop(events)
        if now < step.clock[rank]:
            continue
        ready = step.can_run(rank)
        candidates = []
        for message in step.outbox[rank] + inbox[rank]:
            start = max(step.clock[message.sender], step.clock[message.receiver])
            if not ready or _worth_waiting(step, rank, message, start, patience):
                candidates.append((start, message.deadline, message))
        if candidates:
            start, _, message = min(candidates, key=lambda candidate: candidate[:2])
            if start > now and not ready:
                continue  # the peer will call when it is free, unless another one does first
            step.deliver(message)
            inbox[message.receiver].remove(message)
            moved = [message.sender, message.receiver]
        elif ready:
            for message in step.run(rank):
                inbox[message.receiver].append(message)
            moved = [rank]
        else:
            continue
        for each in moved:
            heapq.heappush(events, (step.clock[each], each))
    return step


def _worth_waiting(
    step: BlockingSimulation, rank: int, message: Message, start: float, patience: float
) -> bool:
    """Whether the rank should wait until `start` for a transfer, rather than run its next task."""
    now, duration = step.clock[rank], step.next_duration(rank)
    late_by_waiting = start + message.duration - step.deadline(rank)
    late_by_running = now + duration - message.deadline
    is_soon = start - now <= patience * duration
    return is_soon or (start < now + duration and late_by_waiting <= late_by_running)
