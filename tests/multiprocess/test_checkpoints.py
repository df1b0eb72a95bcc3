"""Checkpoints and the calls around the loop, on real processes."""

import signal
from pathlib import Path

import pytest

from tests.support import models
from tests.support.checkpointing import after, assert_close, case, tied
from tests.support.jobs import run_job, run_ok
from tests.support.simulated_device import environment
from tests.support.simulated_device.fixtures import plug_in  # noqa: F401
from transpiler import load_checkpoint, save_checkpoint

SCRIPT = Path(__file__).parent / "workers/checkpoint_checks.py"
CHECKS = [
    "same_layout_is_bit_identical",
    "moves_between_layouts",
    "replicas_without_local_sgd_start_equal",
    "refusals_reach_all_ranks",
    "a_stop_request_on_one_rank_reaches_all",
    "only_whole_and_finite_steps_are_saved",
    "loads_agree_beside_a_rival_save",
    "weights_and_norm_are_those_of_one_process",
    "norm_counts_every_replicas_own_parameter",
    "buffers_are_broadcast_or_averaged",
    "paddle_never_saves_a_part",
    "paddle_loads_each_ranks_share",
]
LANGUAGE = case(tied, models.tokens, rows=(16,) * 6)


@pytest.fixture(scope="module", params=[2, pytest.param(4, marks=pytest.mark.slow)])
def job(request, tmp_path_factory):
    """One job runs all the checks, and ends with its last rank killed while it saves."""
    folder = tmp_path_factory.mktemp("checkpoints")
    with after(1, LANGUAGE) as run:
        save_checkpoint(folder / "moves_between_layouts", run.main)
    arguments = [SCRIPT, folder, *CHECKS, "killed_in_mid_save"]
    return folder, run_job(arguments, request.param, folder, timeout=600)


@pytest.mark.parametrize("check", CHECKS)
def test_on_every_rank(check, job):
    outputs = [outcome.output for outcome in job[1]]
    assert all(f"passed {check}" in output for output in outputs), "\n".join(
        output[-3000:] for output in outputs
    )


def test_six_steps_under_changing_layouts_match_plain_paddle(job):
    with after(6, LANGUAGE, rank=None) as plain:
        expected = plain.weights()
    with after(0, LANGUAGE) as run:
        assert load_checkpoint(job[0] / "moves_between_layouts", run.main).step == 5
        run.step(5)
        assert_close(run.weights(), expected)


def test_a_kill_leaves_the_previous_checkpoint_and_the_next_save_cleans_up(job):
    folder, outcomes = job[0] / "killed_in_mid_save", job[1]
    assert outcomes[-1].returncode == -signal.SIGKILL and outcomes[0].returncode > 0
    assert len(list(folder.glob("save-*"))) == 2
    with after(1, case(rows=(16,)), rank=None) as plain:
        expected = plain.weights()
    with after(0, case()) as run:
        assert load_checkpoint(folder, run.main).step == 1
        assert_close(run.weights(), expected)
        save_checkpoint(folder, run.main)
    assert len(list(folder.glob("save-*"))) == 1


@pytest.mark.slow
def test_on_the_simulated_device(plug_in, tmp_path):  # noqa: F811
    checks = ["same_layout_is_bit_identical", "buffers_are_broadcast_or_averaged"]
    checks.append("only_whole_and_finite_steps_are_saved")
    run_ok([SCRIPT, tmp_path, *checks], 2, tmp_path, 300, environment(plug_in))
