"""Mixtures of experts on real processes, pipelined and with their experts dealt out."""

from pathlib import Path

import pytest

from tests.support.jobs import run_ok, slow
from tests.support.mixtures import LOOKALIKES, LOOPS
from tests.support.simulated_device import as_h100
from tests.support.simulated_device.fixtures import plug_in  # noqa: F401

WORKER = Path(__file__).parent / "workers/expert_checks.py"


@pytest.mark.parametrize(
    ("ranks", "checks"),
    [
        (2, "idle_experts_keep_still"),
        slow(2, " ".join(LOOPS)),
        slow(2, " ".join([*LOOKALIKES, "a_mixture_after_an_op_that_mixes_rows"])),
        slow(2, "statistics idle_experts_in_other_loops idle_experts_keep_their_masters"),
        slow(
            2, "a_replica_without_rows a_replica_without_labels replicas_evaluate_their_own_batches"
        ),
        slow(2, "gradient_merge degrees_that_do_not_fit an_optimizer_with_its_own_step"),
        slow(2, "a_cut_between_experts amp pure-amp recompute lamb offload region"),
        slow(4, "gradient_norm checkpoints weights groups tensors context"),
        slow(4, "F-then-B ZBH1 ZBV stage-1 stage-2 stage-3"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_eager_layers(ranks, checks, tmp_path):
    run_ok([WORKER, tmp_path, *checks.split()], ranks, tmp_path, timeout=900)


@pytest.mark.slow
def test_beside_stages_on_the_simulated_device(tmp_path, plug_in):  # noqa: F811
    checks = ["1F1B", "a_replica_without_rows"]
    run_ok([WORKER, tmp_path, *checks], 4, tmp_path, 900, as_h100(plug_in))
