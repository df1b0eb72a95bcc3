import re
import signal
import time

import pytest

from tests.multiprocess.workers.agreement_checks import CHECKS
from tests.support.jobs import run_job, run_ok

FAULTS = ["-m", "tests.multiprocess.workers.training_faults"]


def assert_ended_with(outcomes, message):
    for outcome in outcomes:
        assert outcome.returncode == 1, outcome.output
        assert re.search(message, outcome.output, re.DOTALL), outcome.output


@pytest.fixture(scope="module")
def agreement(tmp_path_factory):
    arguments, env = (
        ["-m", "tests.multiprocess.workers.agreement_checks"],
        {"TRANSPILER_BLOCKING_SENDS": "1"},
    )
    return run_job(arguments, 4, tmp_path_factory.mktemp("job"), 300, env, stop_on_failure=True)


@pytest.mark.parametrize("check", CHECKS)
def test_on_four_ranks(check, agreement):
    logs = [outcome.output for outcome in agreement]
    assert all(f"passed {check}\n" in log for log in logs), "\n".join(logs)


def test_a_killed_rank_ends_the_others_within_ten_seconds(tmp_path):
    busy, killed, waiting = run_job([*FAULTS, "killed"], 3, tmp_path)
    assert killed.returncode == -signal.SIGKILL, killed.output
    assert time.time() - float(re.search(r"killed at (\S+)", killed.output)[1]) < 10
    assert_ended_with([busy, waiting], r"PeerError: rank 1 \(stage 1\) died")


def test_a_kernels_error_ends_all_ranks(tmp_path):
    *others, failed = run_job([*FAULTS, "kernel_error"], 3, tmp_path)
    assert_ended_with([failed], "label.*99")
    assert "PeerError" not in failed.output
    assert_ended_with(others, r"PeerError: rank 2 \(stage 2\) failed: .*label.*99")


def test_a_timeout_says_who_waited_for_whom_at_which_task(tmp_path):
    assert_ended_with(
        run_job([*FAULTS, "times_out"], 3, tmp_path),
        r"PeerError: rank 0 \(stage 0\) waited 3 s for rank 1 \(stage 1\) at RECV of stage 0, "
        r"micro-batch 0; rank 1 \(stage 1\) is waiting for rank 2 \(stage 2\) at RECV of stage 1",
    )


@pytest.mark.slow
def test_a_rank_that_pauses_past_gloos_deadline_ends_nothing(tmp_path):
    run_ok([*FAULTS, "pauses"], 4, tmp_path, timeout=300)


@pytest.mark.slow
def test_memory_stays_flat_over_5000_steps(tmp_path):
    run_ok([*FAULTS, "long_run"], 2, tmp_path, timeout=900)
