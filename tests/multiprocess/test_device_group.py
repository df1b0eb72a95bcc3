"""The accelerator and its rings, on the simulated device and real processes."""

import re
from pathlib import Path

import pytest

from tests.support.jobs import run_job, run_ok
from tests.support.simulated_device import environment
from tests.support.simulated_device.fixtures import plug_in  # noqa: F401

CHECKS = Path(__file__).parent / "workers/device_checks.py"
ENDLESS = {"SIM_TRANSFER_DELAY_US": "600000000"}


@pytest.fixture
def check(plug_in, tmp_path):  # noqa: F811
    def run(*names, ranks=2, runner=run_ok, **variables):
        return runner([CHECKS, *names], ranks, tmp_path, 60, environment(plug_in, **variables))

    return run


def test_the_device_and_its_rings(check):
    names = ["selection", "executor_places", "random_state", "memory_figures"]
    names += ["messages", "collectives", "uneven_parts", "known_shapes"]
    for outcome in check(*names, ranks=3):
        assert outcome.output.count("passed") == len(names)


def test_work_is_asynchronous_and_an_absent_peer_is_an_error(check):
    slow = {"SIM_STREAM_DELAY_US": "100000", "SIM_TRANSFER_DELAY_US": "400000"}
    check("streams", "stale_until_wait", "receive_overtakes_compute", "absent_peer", **slow)


def test_gloo_carries_device_tensors_through_the_host(check):
    check("selection", "messages", "collectives", "uneven_parts", TRANSPILER_BACKEND="gloo")


@pytest.mark.slow
def test_a_peers_failure_in_a_transfer_raises_before_any_copy_can_hang(check):
    survivor, _ = check("fails_in_transfer", runner=run_job, **ENDLESS)
    assert survivor.output.count("raised\n") == 3 and survivor.returncode == 1, survivor.output


@pytest.mark.slow
@pytest.mark.parametrize("name", ["killed_in_transfer", "leaves_in_transfer"])
def test_a_rank_that_ends_in_a_transfer_raises_on_its_peer(name, check):
    survivor, _ = check(name, runner=run_job, **ENDLESS)
    assert f"passed {name}" in survivor.output and survivor.returncode == 1, survivor.output


@pytest.mark.slow
def test_a_peer_that_does_not_come_to_a_queued_call_is_an_error(check):
    survivor, _ = check("late_peer", runner=run_job)
    assert "passed late_peer" in survivor.output and survivor.returncode == 1, survivor.output


@pytest.mark.slow
def test_the_last_resort_needs_no_gil_and_spares_a_healthy_job(check):
    survivor, _ = check("hangs_with_the_gil", runner=run_job, **ENDLESS)
    assert "rank 0 hangs with the GIL held" in survivor.output
    assert "killed by the test" not in survivor.output
    check("holds_the_gil_in_a_healthy_job")


@pytest.mark.slow
def test_two_ranks_on_one_device_are_refused_unless_gloo_carries_their_tensors(check):
    for outcome in check(runner=run_job, SIM_DEVICE_COUNT="1"):
        assert re.search("0 and 1 would share one sim.*TRANSPILER_BACKEND=gloo", outcome.output)
    check("collectives", SIM_DEVICE_COUNT="1", TRANSPILER_BACKEND="gloo")


@pytest.mark.slow
def test_a_transfer_that_does_not_end_is_an_error(check):
    check("stuck_transfer", SIM_TRANSFER_DELAY_US="2000000", PADDLE_PG_TIMEOUT="200")
