"""Eager regions, batches with sides and optimizers' own steps, on real processes."""

from pathlib import Path

import pytest

from tests.support.jobs import run_ok
from tests.support.simulated_device import environment
from tests.support.simulated_device.fixtures import plug_in  # noqa: F401

WORKER = Path(__file__).with_name("workers") / "region_checks.py"
QUICK = {
    "stages": "rare_branch_that_mixes_rows weight_that_is_used_late counter_and_generators "
    "generator_of_two_sublayers failure_on_one_rank lion normalised",
    "replicas": "idle_experts_keep_still branch_on_the_mask two_sets_of_points boxes_for_each_row "
    "positions_on_replicas",
}


@pytest.mark.parametrize("layout", QUICK)
def test_two_ranks(layout, tmp_path):
    run_ok([WORKER, tmp_path, layout, *QUICK[layout].split()], 2, tmp_path, timeout=300)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "ranks"), [("stages", 2), ("stages", 4), ("sharded", 2), ("tensors", 2)]
)
def test_all_cases(layout, ranks, tmp_path):
    run_ok([WORKER, tmp_path, layout], ranks, tmp_path, timeout=900)


@pytest.mark.slow
def test_on_the_simulated_device(tmp_path, plug_in):  # noqa: F811
    cases = ["branch_on_the_mean", "listed_sublayer_stays_pipelined", "loss_on_the_host", "lion"]
    variables = environment(plug_in)
    run_ok([WORKER, tmp_path, "stages", *cases], 2, tmp_path, timeout=600, env=variables)
