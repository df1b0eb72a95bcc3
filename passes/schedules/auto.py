"""The search for the fastest schedule within a memory limit.

It tries the published schedules, tunes a list scheduler, and anneals the best result. Its effort
depends only on the number of tasks and its random numbers are seeded, so all ranks agree.
"""

import math
import random
from collections.abc import Iterator, Sequence
from itertools import accumulate

from passes.errors import TranspileError
from passes.schedules import fixed
from passes.schedules.anneal import anneal
from passes.schedules.costs import Costs, with_tolerance
from passes.schedules.greedy import ListScheduler, Phase, Policy
from passes.schedules.simulator import chain_delays, peak_memory, simulate
from passes.schedules.tasks import Placement, Schedule, Task
from passes.schedules.transfers import chain_edges, place_transfers
from passes.sections import Section

# The most tasks that tuning and annealing may each visit, over all their rounds.
_TUNING_STEPS = 2_000_000
_ANNEALING_STEPS = 900_000

# A policy as a flat list of numbers: three phases, then the rest. The range of each, and the
# policies that tuning starts from.
_RANGES = (
    *((-1, 4), (-1, 1), (0.8, 2.5), (0, 0.6)),
    *((-1, 4), (-1, 1), (0.8, 2.5), (0, 0.3)),
    *((0, 6), (-1, 1), (0.8, 3), (0, 0.6)),
    *((0, 1.5), (0, 1)),
)
_STARTS = (
    (2.6, -0.3, 1.4, 0.32, 2.0, -0.6, 1.4, 0.0, 3.3, 0.0, 2.9, 0.14, 0.1, 0.9),
    (2.4, -0.3, 1.56, 0.32, 2.0, -0.6, 1.4, 0.0, 2.2, 0.0, 2.8, 0.42, 0.2, 0.85),
    (0.3, -0.2, 2.2, 0.0, -0.6, -0.7, 1.7, 0.0, 3.2, 0.3, 2.0, 0.3, 1.0, 0.8),
)


def search(
    placements: Sequence[Placement], micro_batches: int, costs: Costs, limit: float | None
) -> Schedule:
    """The fastest schedule found on any of `placements`. No limit means the peak of 1F1B."""
    least = min(_least_memory(where, costs) for where in placements)
    if limit is None:
        limit = max(least, _memory_of_1f1b(max(placements[0]) + 1, micro_batches, costs))
    allowed = with_tolerance(limit)
    if least > allowed:
        raise TranspileError(
            f"No schedule fits a memory limit of {limit:g}: even one micro-batch at a time needs "
            f"{least:.10g}. Raise the limit, or use recompute, more ranks or smaller micro-batches."
        )
    placements = [where for where in placements if _least_memory(where, costs) <= allowed]
    goal = min(lower_bound(where, micro_batches, costs) for where in placements)
    published = (each for where in placements for each in _published(where, micro_batches))
    fitting = [each for each in published if max(peak_memory(each, costs)) <= allowed]
    best, shortest = _fastest(fitting, costs)
    if shortest <= with_tolerance(goal):
        return best

    # Small schedules get less than the budget: they are built inside `minimize`, and converge fast.
    tasks = 3 * costs.stages * micro_batches
    trials = max(1, min(20 + tasks // 8, 400, _TUNING_STEPS // tasks))
    sweeps = min(20 + tasks**2 // 8000, 600, _ANNEALING_STEPS // tasks)
    found = _tune(placements, micro_batches, costs, limit, trials, goal)
    if sweeps:
        start, _ = _fastest([found, _split(best)], costs)
        found = anneal(start, costs, limit, sweeps, goal)
    return _fastest([best, found], costs)[0]


def lower_bound(where: Placement, micro_batches: int, costs: Costs) -> float:
    """No schedule beats a rank's work plus the time before it can start, whatever the memory."""
    hops = zip(costs.forward, chain_delays(where, costs, -1)[1:])
    first_start = list(accumulate((forward + delay for forward, delay in hops), initial=0.0))
    work = [sum(each) for each in zip(costs.forward, costs.backward, costs.weight)]
    return max(
        first_start[own[0]] + micro_batches * sum(work[stage] for stage in own)
        for own in fixed.stages_by_rank(where)
    )


def _least_memory(where: Placement, costs: Costs) -> float:
    return max(peak_memory(fixed.one_at_a_time(where, 1, split=False), costs))


def _memory_of_1f1b(ranks: int, micro_batches: int, costs: Costs) -> float:
    """The peak of plain 1F1B, with neighbouring stages merged into one for each rank."""
    merged = [0.0] * ranks
    for stage, memory in enumerate(costs.memory):
        merged[stage * ranks // costs.stages] += memory
    in_flight = [min(micro_batches, ranks - rank) for rank in range(ranks)]
    return max(costs.resident(rank) + in_flight[rank] * merged[rank] for rank in range(ranks))


def _published(where: Placement, micro_batches: int) -> Iterator[Schedule]:
    """The fixed schedules for a placement, the simplest and leanest first."""
    ranks = max(where) + 1
    yield fixed.one_at_a_time(where, micro_batches, split=False)
    if where == fixed.looped(ranks, len(where) // ranks):
        yield fixed.one_forward_one_backward(where, micro_batches, split=False)
        yield fixed.one_forward_one_backward(where, micro_batches, split=True)
    if where == fixed.wave(ranks, 2):
        yield fixed.zero_bubble_v(where, micro_batches)
    yield fixed.forward_then_backward(where, micro_batches)


def _fastest(schedules: Sequence[Schedule], costs: Costs) -> tuple[Schedule, float]:
    """The first of the fastest, and its makespan. Transfers that block count where they stand."""
    best, shortest = schedules[0], math.inf
    for each in schedules:
        edges = chain_edges(each.placement)
        orders = place_transfers(each, edges, costs) if costs.blocking else None
        makespan = simulate(each, costs, orders).makespan
        if with_tolerance(makespan) < shortest:
            best, shortest = each, makespan
    return best, shortest


def _split(schedule: Schedule) -> Schedule:
    """Each BW as a B and a W, which is never slower and needs no more memory."""
    orders = (
        tuple(Task(Section(part), stage, batch) for kind, stage, batch in order for part in kind)
        for order in schedule.ranks
    )
    return Schedule(schedule.placement, tuple(orders))


def _tune(
    placements: Sequence[Placement],
    micro_batches: int,
    costs: Costs,
    limit: float,
    trials: int,
    goal: float,
) -> Schedule:
    """Tries known policies, then random ones, then changes to the best so far."""
    rng = random.Random(0)
    known = [(where, list(start)) for start in _STARTS for where in placements]
    best_where, best_numbers = known[0]
    best, shortest = None, math.inf
    for trial in range(trials):
        if trial < len(known):
            where, numbers = known[trial]
        elif trial < trials // 5 - 10:  # a short search does better to stay near the known ones
            where, numbers = rng.choice(placements), [rng.uniform(*each) for each in _RANGES]
        else:
            where, numbers = best_where, list(best_numbers)
            for index in rng.sample(range(len(_RANGES)), rng.randint(1, 4)):
                low, high = _RANGES[index]
                # Halfway or all the way to a random value.
                numbers[index] += (rng.uniform(low, high) - numbers[index]) / rng.randint(1, 2)
        scheduler = ListScheduler(where, micro_batches, costs, limit, _policy(numbers))
        makespan = scheduler.run()
        if makespan <= shortest:
            best, shortest, best_where, best_numbers = scheduler, makespan, where, numbers
        if shortest <= with_tolerance(goal):
            break
    assert best is not None
    return best.schedule()


def _policy(numbers: Sequence[float]) -> Policy:
    warm_up, steady, cool_down = (Phase(*numbers[first : first + 4]) for first in (0, 4, 8))
    return Policy(warm_up, steady, cool_down, *numbers[12:])
