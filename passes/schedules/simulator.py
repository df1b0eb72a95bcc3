"""Replays a schedule under given costs."""

from collections.abc import Sequence
from itertools import accumulate

from passes.errors import TranspileError, VerificationError
from passes.schedules.costs import Costs
from passes.schedules.tasks import Order, Schedule, Transfer
from passes.schedules.timeline import Timeline
from passes.sections import F, Section, W

MessageKey = tuple[int, int, int]  # source stage, target stage, micro-batch
_Times = tuple[list[list[float]], list[list[float]]]


def simulate(schedule: Schedule, costs: Costs, orders: Sequence[Order] | None = None) -> Timeline:
    """Starts every task as early as its rank and its inputs allow.

    Without `orders`, stages form a chain and messages are ideal: each leaves when its task ends
    and delays only the task that needs it. With `orders`, ranks wait for each other only at the
    transfers listed there, which overlap with compute or block, as `costs.blocking` says.
    """
    check_costs_match(costs, schedule.placement)
    if orders is None:
        orders = schedule.ranks
        starts, ends = _replay_chain(schedule, costs)
    else:
        starts, ends = _replay_orders(schedule.placement, orders, costs)
    stuck = [
        f"rank {rank} at {order[len(ends[rank])]}"
        for rank, order in enumerate(orders)
        if len(ends[rank]) < len(order)
    ]
    if stuck:
        raise VerificationError(f"The schedule deadlocks: {', '.join(stuck[:8])}.")
    durations = costs.durations()
    busy = tuple(sum([durations[kind][s] for kind, s, _ in tasks]) for tasks in schedule.ranks)
    return Timeline(tuple(orders), starts, ends, busy, peak_memory(schedule, costs))


def peak_memory(schedule: Schedule, costs: Costs) -> tuple[float, ...]:
    """The most memory that each rank holds. It depends on the order alone, not on the times."""
    changes = costs.memory_changes()
    return tuple(
        costs.resident(rank)
        + max(accumulate([changes[kind][stage] for kind, stage, _ in tasks], initial=0.0))
        for rank, tasks in enumerate(schedule.ranks)
    )


def check_costs_match(costs: Costs, placement: Sequence[int]) -> None:
    ranks = max(placement) + 1
    if costs.stages != len(placement):
        raise TranspileError(
            f"The costs describe {costs.stages} stages, but the schedule has {len(placement)}. "
            "Give costs for each stage."
        )
    if costs.fixed_memory and len(costs.fixed_memory) != ranks:
        raise TranspileError(
            f"fixed_memory has {len(costs.fixed_memory)} entries. Give one for each of the "
            f"{ranks} ranks, or none."
        )


def message_of(transfer: Transfer) -> MessageKey:
    kind, stage, micro_batch, peer = transfer
    return (stage, peer, micro_batch) if kind == Section.SEND else (peer, stage, micro_batch)


def chain_delays(placement: Sequence[int], costs: Costs, step: int) -> list[float]:
    """For each stage, the time that a message from stage + step takes to reach it."""
    return [
        costs.message(stage + step, stage)
        if 0 <= stage + step < len(placement) and placement[stage + step] != rank
        else 0.0
        for stage, rank in enumerate(placement)
    ]


def _replay_chain(schedule: Schedule, costs: Costs) -> _Times:
    placement, durations = schedule.placement, costs.durations()
    last = len(placement) - 1
    from_earlier, from_later = chain_delays(placement, costs, -1), chain_delays(placement, costs, 1)
    forward_end: list[dict[int, float]] = [{} for _ in placement]
    backward_end: list[dict[int, float]] = [{} for _ in placement]
    starts: list[list[float]] = [[] for _ in schedule.ranks]
    ends: list[list[float]] = [[] for _ in schedule.ranks]
    awake = set(range(len(schedule.ranks)))
    while awake:
        rank = awake.pop()
        tasks, rank_starts, rank_ends = schedule.ranks[rank], starts[rank], ends[rank]
        now = rank_ends[-1] if rank_ends else 0.0
        for index in range(len(rank_ends), len(tasks)):
            kind, stage, batch = tasks[index]
            if kind == F:
                ready = forward_end[stage - 1].get(batch) if stage else 0.0
                delay = from_earlier[stage]
            elif kind == W:
                ready, delay = backward_end[stage].get(batch), 0.0
            else:
                ready = (forward_end[last] if stage == last else backward_end[stage + 1]).get(batch)
                delay = from_later[stage]
            if ready is None:
                break
            if ready + delay > now:
                now = ready + delay
            rank_starts.append(now)
            now += durations[kind][stage]
            rank_ends.append(now)
            if kind == F:
                forward_end[stage][batch] = now
                if stage < last:
                    awake.add(placement[stage + 1])
            elif kind != W:
                backward_end[stage][batch] = now
                if stage:
                    awake.add(placement[stage - 1])
    return starts, ends


def _replay_orders(placement: Sequence[int], orders: Sequence[Order], costs: Costs) -> _Times:
    durations, blocking = costs.durations(), costs.blocking
    issued: dict[str, dict[MessageKey, float]] = {Section.SEND: {}, Section.RECV: {}}
    starts: list[list[float]] = [[] for _ in orders]
    ends: list[list[float]] = [[] for _ in orders]
    awake = set(range(len(orders)))
    while awake:
        rank = awake.pop()
        order, rank_starts, rank_ends = orders[rank], starts[rank], ends[rank]
        now = rank_ends[-1] if rank_ends else 0.0
        for index in range(len(rank_ends), len(order)):
            item, end = order[index], now
            if isinstance(item, Transfer):
                message, sending = message_of(item), item.kind == Section.SEND
                if message not in issued[item.kind]:
                    issued[item.kind][message] = now
                    awake.add(placement[item.peer_stage])
                if blocking or not sending:
                    peer_issued = issued[Section.RECV if sending else Section.SEND].get(message)
                    if peer_issued is None:
                        break
                    leaves = max(now, peer_issued) if blocking else peer_issued
                    end = max(now, leaves + costs.message(message[0], message[1]))
            else:
                end += durations[item.kind][item.stage]
            rank_starts.append(now)
            rank_ends.append(end)
            now = end
    return starts, ends
