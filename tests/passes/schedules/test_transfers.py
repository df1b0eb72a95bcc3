from collections import Counter
from dataclasses import replace
from itertools import permutations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from passes.schedules.costs import Costs
from passes.schedules.modes import build_schedule
from passes.schedules.simulator import simulate
from passes.schedules.tasks import Task, Transfer
from passes.schedules.transfers import chain_edges, place_transfers
from tests.support import schedule_oracle as oracle


def assert_each_message_links_its_tasks(schedule, edges, orders):
    tasks = [task for order in schedule.ranks for task in order]
    backward = "B" if Task("B", 0, 0) in tasks else "BW"
    expected = Counter(tasks)
    for source, target in edges:
        kind = "F" if source < target else backward
        sender, receiver = orders[schedule.placement[source]], orders[schedule.placement[target]]
        for batch in {task.micro_batch for task in tasks}:
            send = Transfer("SEND", source, batch, target)
            receive = Transfer("RECV", target, batch, source)
            assert sender.index(Task(kind, source, batch)) < sender.index(send)
            assert receiver.index(receive) < receiver.index(Task(kind, target, batch))
            expected.update([send, receive])
    assert Counter(item for order in orders for item in order) == expected


@settings(max_examples=150, deadline=None, derandomize=True)
@given(oracle.schedules(), st.booleans(), st.data())
def test_any_messages_are_safe_when_transfers_block(case, blocking, data):
    schedule, costs = case
    where = schedule.placement
    possible = [(a, b) for a, b in permutations(range(len(where)), 2) if where[a] != where[b]]
    edges = data.draw(st.sets(st.sampled_from(possible)))
    edges ^= set(data.draw(st.sampled_from([chain_edges(where), []])))
    orders = place_transfers(schedule, edges, replace(costs, blocking=blocking))

    assert [tuple(each for each in order if isinstance(each, Task)) for order in orders] == list(
        schedule.ranks
    )
    assert_each_message_links_its_tasks(schedule, edges, orders)
    assert oracle.completes_when_blocking(orders)
    empty = data.draw(st.sets(st.integers(0, 6)))
    rest = [[item for item in order if item.micro_batch not in empty] for order in orders]
    assert oracle.completes_when_blocking(rest)
    for sender, receiver in permutations(range(len(orders)), 2):
        sent = [x[1:] for x in orders[sender] if x.kind == "SEND" and where[x[3]] == receiver]
        taken = [x[:0:-1] for x in orders[receiver] if x.kind == "RECV" and where[x[3]] == sender]
        assert sent == taken


@settings(max_examples=60, deadline=None, derandomize=True)
@given(oracle.schedules())
def test_instant_overlapping_transfers_cost_nothing(case):
    schedule, costs = case[0], replace(case[1], latency=0.0, transfer={})
    orders = place_transfers(schedule, chain_edges(schedule.placement), costs)
    ideal = oracle.makespan(schedule, costs)
    assert simulate(schedule, costs, orders).makespan == pytest.approx(ideal)


@pytest.mark.parametrize(("mode", "chunks"), [("ZBH1", 1), ("ZBV", 2), ("auto", 2)])
@pytest.mark.parametrize("micro_batches", [8, 16])
@pytest.mark.parametrize(("blocking", "speed_up"), [(False, 1.87), (True, 1.82)])
def test_two_ranks_stay_busy(mode, chunks, micro_batches, blocking, speed_up):
    times = (1 / chunks, 1.2 / chunks, 0.8 / chunks)
    costs = Costs.uniform(2 * chunks, *times, latency=0.05, blocking=blocking)
    schedule = build_schedule(mode, 2, micro_batches, chunks, costs)
    orders = place_transfers(schedule, chain_edges(schedule.placement), costs)
    assert 6 * micro_batches / simulate(schedule, costs, orders).makespan > speed_up
