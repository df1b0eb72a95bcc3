"""The accelerator and its rings, on the simulated device and real processes."""

from pathlib import Path

import pytest

from tests.support.jobs import run_job, run_ok
from tests.support.simulated_device import environment
from tests.support.simulated_device.fixtures import plug_in  # noqa: F401

CHECKS = Path(__file__).parent / "workers/device_checks.py"


@pytest.fixture
def check(plug_in, tmp_path):  # noqa: F811
    def run(*names, ranks=2, runner=run_ok, **variables):
        return runner([CHECKS, *names], ranks, tmp_path, 60, environment(plug_in, **variables))

    return run


def test_the_device_and_its_rings(check):
    names = ["selection", "executor_places", "random_state", "memory_figures"]
    names += ["messages", "collectives"]
    for outcome in check(*names, ranks=3):
        assert outcome.output.count("passed") == len(names)


def test_work_is_asynchronous_and_an_absent_peer_is_an_error(check):
    slow = {"SIM_STREAM_DELAY_US": "100000", "SIM_TRANSFER_DELAY_US": "400000"}
    check("streams", "stale_until_wait", "absent_peer", **slow)


def test_gloo_carries_device_tensors_through_the_host(check):
    check("selection", "messages", "collectives", TRANSPILER_BACKEND="gloo")


@pytest.mark.slow
def test_a_rank_killed_in_a_transfer_ends_its_peer(check):
    survivor, _ = check("killed_in_transfer", runner=run_job, SIM_TRANSFER_DELAY_US="500000")
    assert survivor.returncode == 1
    assert "rank 1 died" in survivor.output


@pytest.mark.slow
def test_a_transfer_that_does_not_end_is_an_error(check):
    check("stuck_transfer", SIM_TRANSFER_DELAY_US="2000000", PADDLE_PG_TIMEOUT="200")
