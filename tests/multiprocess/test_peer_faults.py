import re
import signal
import time
from pathlib import Path

import pytest

from tests.support.jobs import run_job, run_ok

SCRIPTS = Path(__file__).parent / "workers/fault_scripts.py"
BETWEEN_HOSTS = {"TRANSPILER_SHARED_MEMORY": "0"}


def assert_failed(outcome, message):
    assert outcome.returncode == 1, outcome.output
    assert re.search(f"PeerError: {message}", outcome.output), outcome.output


def test_a_killed_rank_ends_all_others_within_ten_seconds(tmp_path):
    outcomes = run_job([SCRIPTS, "killed"], 4, tmp_path)
    killed_at = float(re.search(r"killed at (\S+)", outcomes[1].output)[1])
    assert time.time() - killed_at < 10
    assert outcomes[1].returncode == -signal.SIGKILL
    for rank in (0, 2, 3):
        assert_failed(outcomes[rank], r"rank 1 \(stage 1\) died")


def test_an_uncaught_error_reaches_the_other_ranks(tmp_path):
    waiter, _ = run_job([SCRIPTS, "raises"], 2, tmp_path)
    assert_failed(waiter, r"rank 1 \(stage 1\) failed: ValueError: bad batch.*at all_reduce")


def test_abort_gives_its_reason_to_a_waiting_rank(tmp_path):
    aborter, waiter = run_job([SCRIPTS, "aborts"], 2, tmp_path)
    assert aborter.returncode == 0, aborter.output
    assert_failed(waiter, r"rank 0 \(stage 0\) failed: out of memory.*RECV of micro-batch 3")


@pytest.mark.parametrize("env", [{}, BETWEEN_HOSTS], ids=["one host", "as between hosts"])
def test_a_rank_that_leaves_delivers_what_it_sent_and_no_more(env, tmp_path):
    leaver, waiter = run_job([SCRIPTS, "leaves_early"], 2, tmp_path, env=env)
    assert leaver.returncode == 0, leaver.output
    assert_failed(waiter, r"rank 0 \(stage 0\) exited while rank 1 .* at second RECV")


def test_ranks_and_forked_children_that_finish_first_harm_nobody(tmp_path):
    run_ok([SCRIPTS, "finishes_first"], 3, tmp_path)


def test_a_timeout_says_who_waited_for_whom(tmp_path):
    for outcome in run_job([SCRIPTS, "times_out"], 3, tmp_path):
        assert_failed(
            outcome,
            r"rank 2 \(stage 2\) waited 2 s for rank 1 \(stage 1\) at RECV; "
            r"rank 1 \(stage 1\) is waiting for rank 0 \(stage 0\) at RECV",
        )


def test_a_world_exchange_that_crosses_a_replica_exchange_is_an_error(tmp_path):
    for outcome in run_job([SCRIPTS, "crosses"], 3, tmp_path):
        assert_failed(outcome, r".*rank 1 \(stage 1\): world\(\).barrier\(\); rank 2 .*: a step")


def test_ctrl_c_interrupts_a_wait(tmp_path):
    other, interrupted = run_job([SCRIPTS, "interrupted"], 2, tmp_path)
    assert interrupted.returncode == -signal.SIGINT, interrupted.output
    assert_failed(other, r"rank 1 \(stage 1\) failed: KeyboardInterrupt")


def test_a_blocking_send_waits_for_its_recv(tmp_path):
    env = {"TRANSPILER_BLOCKING_SENDS": "1"}
    sender, _ = run_job([SCRIPTS, "blocking_send"], 2, tmp_path, env=env)
    assert_failed(sender, r"rank 0 .* waited 1 s for rank 1 .* at the second SEND")


@pytest.mark.slow
@pytest.mark.parametrize("script", ["slow", "frozen", "frozen_at_the_end"])
def test_a_live_rank_may_outlast_gloos_deadline(script, tmp_path):
    run_ok([SCRIPTS, script], 2, tmp_path, timeout=300, env=BETWEEN_HOSTS)


@pytest.mark.slow
def test_memory_stays_flat(tmp_path):
    run_ok([SCRIPTS, "long_run"], 2, tmp_path, timeout=300)
