"""The published schedules. Each is one function from a placement to the ranks' tasks."""

from itertools import pairwise

from passes.schedules.tasks import Placement, Schedule, Task
from passes.sections import BW, B, F, W


def looped(ranks: int, chunks: int) -> Placement:
    """0 1 2 0 1 2 ..."""
    return tuple(range(ranks)) * chunks


def wave(ranks: int, chunks: int) -> Placement:
    """0 1 2 2 1 0 0 1 2 ...; with two chunks, a V."""
    down = tuple(range(ranks))
    runs = (down[::-1] if chunk % 2 else down for chunk in range(chunks))
    return tuple(rank for run in runs for rank in run)


def stages_by_rank(placement: Placement) -> list[list[int]]:
    stages: list[list[int]] = [[] for _ in range(max(placement) + 1)]
    for stage, rank in enumerate(placement):
        stages[rank].append(stage)
    return stages


def forward_then_backward(placement: Placement, micro_batches: int) -> Schedule:
    """GPipe: all forward passes, then all backward passes. Any placement."""
    batches = range(micro_batches)
    orders = (
        [Task(F, stage, batch) for stage in stages for batch in batches]
        + [Task(BW, stage, batch) for stage in reversed(stages) for batch in batches]
        for stages in stages_by_rank(placement)
    )
    return Schedule(placement, tuple(map(tuple, orders)))


def one_at_a_time(placement: Placement, micro_batches: int, split: bool) -> Schedule:
    """Each micro-batch ends before the next starts: the least memory. Any placement."""
    kinds = (B, W) if split else (BW,)
    orders = []
    for stages in stages_by_rank(placement):
        passes = [(F, stage) for stage in stages]
        passes += [(kind, stage) for stage in reversed(stages) for kind in kinds]
        orders.append([Task(*each, batch) for batch in range(micro_batches) for each in passes])
    return Schedule(placement, tuple(map(tuple, orders)))


def one_forward_one_backward(placement: Placement, micro_batches: int, split: bool) -> Schedule:
    """1F1B on a looped placement, interleaved if ranks have several stages.

    With `split` it is ZB-H1: rank r runs each W r backward passes late, so the last ones fill the
    time in which the pipeline drains.
    """
    by_rank = stages_by_rank(placement)
    ranks, chunks = len(by_rank), len(by_rank[0])
    # Micro-batches go through a chunk in rounds. A round shorter than the ranks would leave them
    # idle, so a remainder is spread over the rounds.
    count = max(1, micro_batches // ranks)
    starts = [micro_batches * index // count for index in range(count + 1)]
    rounds = [range(*ends) for ends in pairwise(starts)]
    kind = B if split else BW
    orders = []
    for rank, stages in enumerate(by_rank):
        forwards = [Task(F, s, batch) for run in rounds for s in stages for batch in run]
        backwards = [Task(kind, s, batch) for run in rounds for s in stages[::-1] for batch in run]
        warm_up = ranks - 1 - rank
        if chunks > 1:
            warm_up = 2 * warm_up + (chunks - 1) * max(map(len, rounds))
        weights = [Task(W, s, batch) for _, s, batch in backwards] if split else []
        order = forwards[:warm_up]
        for index, task in enumerate(backwards):
            order += forwards[warm_up + index : warm_up + index + 1]
            order.append(task)
            if split and index >= rank:
                order.append(weights[index - rank])
        orders.append(tuple(order + weights[max(0, len(weights) - rank) :]))
    return Schedule(placement, tuple(orders))


def zero_bubble_v(placement: Placement, micro_batches: int) -> Schedule:
    """ZB-V (Qi et al., 2024), on a V placement."""
    by_rank = stages_by_rank(placement)
    ranks = len(by_rank)
    # The pattern needs enough micro-batches to fill the V. Those that do not exist drop out.
    padded = max(micro_batches, 2 * ranks - 1)
    orders = []
    for rank, (down, up) in enumerate(by_rank):
        f0, b0, w0 = ((F, down),), ((B, down),), ((W, down),)
        f1, b1, w1 = ((F, up),), ((B, up),), ((W, up),)
        below = ranks - rank
        warm_up = f0 * (2 * below - 1) + (f1 + f0) * rank + (f1 + b1 + w1) * below
        cycle = b0 + w0 + f1 + b1 + w1
        steady = (f0 + cycle) * (padded - 2 * ranks + rank + 1) + cycle * (below - 1)
        cool_down = (b0 + b1) * rank + (b0 + w0) * below + w1 * rank + w0 * rank
        numbers = {each: iter(range(padded)) for each in f0 + cycle}
        tasks = (Task(*each, next(numbers[each])) for each in warm_up + steady + cool_down)
        orders.append(tuple(task for task in tasks if task.micro_batch < micro_batches))
    return Schedule(placement, tuple(orders))
