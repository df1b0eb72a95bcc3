"""Eager Layers through `parallelize`, on real processes."""

import importlib.util
from pathlib import Path

import pytest

from tests.support.jobs import run_ok
from tests.support.simulated_device import environment
from tests.support.simulated_device.fixtures import plug_in  # noqa: F401

WORKERS = Path(__file__).with_name("workers")
QUICK = ["tied_model_with_other_lengths", "weight_that_only_evaluation_uses", "ranks_that_differ"]
QUICK += ["replicas_with_their_own_lengths"]
VISION = ["lenet", "resnet", "mobilenet_v2", "mobilenet_v3", "shufflenet", "squeezenet"]


def test_two_ranks(tmp_path):
    run_ok([WORKERS / "trainer_checks.py", tmp_path, *QUICK], 2, tmp_path, timeout=300)


@pytest.mark.slow
def test_two_replicas_under_each_schedule_and_strategy(tmp_path):
    checks = [*QUICK, "schedules_and_strategies"]
    run_ok([WORKERS / "trainer_checks.py", tmp_path, *checks], 4, tmp_path, timeout=900)


@pytest.mark.slow
def test_two_ranks_on_the_simulated_device(tmp_path, plug_in):  # noqa: F811
    checks = [WORKERS / "trainer_checks.py", tmp_path, *QUICK[:2]]
    run_ok(checks, 2, tmp_path, timeout=600, env=environment(plug_in))


@pytest.mark.slow
def test_paddles_own_models(tmp_path):
    run_ok(
        [WORKERS / "library_models.py", "transformer", "lstm", *VISION], 2, tmp_path, timeout=1800
    )


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("paddleformers"), reason="needs PaddleFormers")
def test_paddleformers_models(tmp_path):
    families = ["llama", "ernie4_5", "phi3", "gemma3"]
    run_ok([WORKERS / "library_models.py", *families], 2, tmp_path, timeout=1800)
