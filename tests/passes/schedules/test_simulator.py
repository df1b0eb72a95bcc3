import pytest
from hypothesis import given, settings

from passes.errors import VerificationError
from passes.schedules.costs import Costs
from passes.schedules.modes import build_schedule
from passes.schedules.simulator import simulate
from passes.schedules.tasks import Schedule, Task, Transfer
from tests.support import schedule_oracle as oracle
from tools.schedule_benchmark import SETTINGS, costs_of


@pytest.mark.parametrize(
    ("mode", "chunks", "peer"),
    [("1F1B", 1, "1F1B"), ("ZBH1", 1, "ZB-H1"), ("ZBV", 2, "torch-2.13 ZBV")],
)
def test_reproduces_the_peers_makespans_exactly(mode, chunks, peer):
    for setting in SETTINGS:
        schedule = build_schedule(mode, setting["ranks"], setting["micro_batches"], chunks)
        timeline = simulate(schedule, costs_of(setting, chunks))
        assert timeline.makespan == setting["makespan"][peer]
        assert max(timeline.peak_memory) == pytest.approx(setting["ranks"])


@settings(max_examples=60, deadline=None, derandomize=True)
@given(oracle.schedules())
def test_agrees_with_the_longest_path_on_uneven_stages(case):
    timeline = simulate(*case)
    assert timeline.makespan == pytest.approx(oracle.makespan(*case))
    assert list(timeline.peak_memory) == pytest.approx(oracle.peak_memory(*case))


@pytest.mark.parametrize(("blocking", "starts"), [(False, [0, 1, 3.5]), (True, [0, 1.5, 4])])
def test_a_blocking_send_waits_for_its_receive(blocking, starts):
    first, second = Task("F", 0, 0), Task("F", 0, 1)
    others = (Task("F", 1, 0), Task("W", 1, 0), Task("F", 1, 1))
    orders = (
        (first, Transfer("SEND", 0, 0, 1), second, Transfer("SEND", 0, 1, 1)),
        (Transfer("RECV", 1, 0, 0), *others[:2], Transfer("RECV", 1, 1, 0), others[2]),
    )
    costs = Costs.uniform(2, weight=1, latency=0.5, blocking=blocking)
    timeline = simulate(Schedule((0, 1), ((first, second), others)), costs, orders)
    start = {span[1:4]: span.start for span in timeline.spans()}
    assert [start[first], start[second], start[others[2]]] == starts
    assert timeline.idle_share == pytest.approx(1 - 5 / (2 * timeline.makespan))


def test_crossing_sends_deadlock_only_if_they_block():
    orders = (
        (Transfer("SEND", 0, 1, 1), Transfer("RECV", 0, 0, 1)),
        (Transfer("SEND", 1, 0, 0), Transfer("RECV", 1, 1, 0)),
    )
    schedule = Schedule((0, 1), ((), ()))
    assert simulate(schedule, Costs.uniform(2, latency=2), orders).makespan == 2
    with pytest.raises(VerificationError, match=r"deadlocks: rank 0 at .*SEND"):
        simulate(schedule, Costs.uniform(2, blocking=True), orders)


def test_a_backward_pass_before_its_forward_pass_deadlocks():
    with pytest.raises(VerificationError, match="deadlocks"):
        simulate(Schedule((0,), ((Task("BW", 0, 0), Task("F", 0, 0)),)), Costs.uniform(1))
