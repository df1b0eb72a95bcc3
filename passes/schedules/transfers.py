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

from __future__ import annotations

from collections.abc import Collection

from passes.schedules.costs import Costs
from passes.schedules.rehearsal import Message, Rehearsal
from passes.schedules.tasks import Order, Schedule


def place_transfers(
    schedule: Schedule, edges: Collection[tuple[int, int]], costs: Costs | None = None
) -> tuple[Order, ...]:
    """Each rank's tasks and transfers, given the (source, target) stages of the messages."""
    if not edges:
        return schedule.ranks
    costs = costs or Costs.uniform(len(schedule.placement))
    return _overlapping(Rehearsal(schedule, edges, costs))


def _overlapping(step: Rehearsal) -> tuple[Order, ...]:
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
    return step.result()


def _awaited(step: Rehearsal, rank: int) -> Message | None:
    waiting = step.outbox[rank] or step.missing(rank)
    return waiting[0] if waiting else None


def _break_cycle(step: Rehearsal, cycle: list[int]) -> list[int]:
    """Makes the move that has the most time to spare, and returns the ranks that it moved."""
    moves: list[tuple[float, int, Message | None]] = []
    for rank in cycle:
        if not step.outbox[rank]:
            continue
        message = step.outbox[rank][0]
        receiver = message.receiver
        needed = min(step.next_start(receiver), step.send_deadline(receiver))
        moves.append((needed - message.made - message.duration, rank, message))
        if step.can_run(rank):
            moves.append((step.send_deadline(rank) - step.next_end(rank), rank, None))
    _, rank, early = max(moves, key=lambda move: move[0])
    if early is None:
        step.run(rank)
        return [rank]
    step.deliver(early)
    return [rank, early.receiver]
