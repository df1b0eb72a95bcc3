"""The graphs that Paddle and its libraries build for CUDA train on the simulated H100."""

import importlib.util
from pathlib import Path

import pytest

from tests.support.families import FAMILIES
from tests.support.jobs import run_ok
from tests.support.simulated_device import as_h100
from tests.support.simulated_device.fixtures import plug_in  # noqa: F401

WORKERS = Path(__file__).parent / "workers"


@pytest.fixture
def passes(plug_in, tmp_path):  # noqa: F811
    def run(*cases, ranks, script="h100_training.py"):
        variables = as_h100(plug_in, SAVE_TO=str(tmp_path / "saved"))
        for outcome in run_ok([WORKERS / script, *cases], ranks, tmp_path, 600, variables):
            assert outcome.output.count("passed ") == len(cases)

    return run


def test_more_ranks_than_stages(passes):
    cases = ["layers_are_built_on_the_ranks_own_device", "a_constant_is_no_stage_mark"]
    passes(*cases, "stages_and_tensor_ranks", "no_axis_waits_for_the_device", ranks=4)


def test_offload(passes):
    cases = [
        "the_optimizers_state_stays_on_the_host",
        "offloaded_activations_need_no_wait",
    ]
    passes(*cases, ranks=2)


@pytest.mark.slow
def test_offload_and_budgets_beside_other_options(passes):
    passes("offload_beside_other_options", "automatic_recompute_needs_a_budget", ranks=2)
    passes("offloaded_activations_leave_the_device", ranks=1)


@pytest.mark.slow
def test_sharded_weights_and_split_tokens(passes):
    passes("sharded_weights_and_split_tokens", ranks=4)


def test_precision(passes):
    cases = ["auto_cast_sets_amp_or_is_refused", "auto_cast_inside_the_loss"]
    cases += ["a_micro_batch_moves_ten_bytes_to_add_a_gradient", "a_buffer_may_be_on_the_host"]
    passes(*cases, "level_o2_gets_flash_attention", ranks=2)


@pytest.mark.slow
def test_varying_lengths(passes):
    passes("varying_lengths", ranks=4)


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("paddleformers"), reason="needs PaddleFormers")
@pytest.mark.parametrize("family", FAMILIES)
def test_the_families_of_paddleformers_follow_eager_training(family, passes):
    routes = ["fastest", "fastest_from_float32", "sdpa", "sdpa_from_float32", "default"]
    passes(*(f"{family}:{route}" for route in routes), ranks=4, script="h100_families.py")
