"""Training on the simulated device learns what plain Paddle learns on the CPU."""

import json
import re
from pathlib import Path

import pytest

from tests.support.jobs import run_job, run_ok
from tests.support.simulated_device import H100_KERNELS, KERNELS, environment
from tests.support.simulated_device.fixtures import plug_in  # noqa: F401

SCRIPT = Path(__file__).parent / "workers/device_training.py"
TOLERANCE = 1e-5
# With these too, no op of a step falls back to the host.
STEP_KERNELS = {"cast", "concat", "equal", "fill", "masked_fill", "maximum", "reshape", "sqrt"}
STEP_KERNELS |= {"squared_l2_norm", "stack"}


@pytest.fixture
def failures(plug_in, tmp_path):  # noqa: F811
    """Runs cases of the script in one job, and returns those that differ on some rank."""

    def run(*cases, ranks, **device):
        outcomes = run_ok([SCRIPT, *cases], ranks, tmp_path, 120, environment(plug_in, **device))
        lines = [line for outcome in outcomes for line in outcome.output.splitlines()]
        results = [json.loads(line) for line in lines if line.startswith('{"case"')]
        assert len(results) == ranks * len(cases)
        return {result["case"] for result in results if result["difference"] > TOLERANCE}

    return run


def test_two_stages(failures):
    cases = ["mlp", "mixed", "recompute", "zero_bubble", "batch_norm", "loaded_on_host"]
    assert not failures(*cases, "early_executor", "float16", "selecting", ranks=2)


def test_a_step_with_known_shapes_never_waits_for_the_device(failures, tmp_path):
    cases, kernels = ["queued", "queued_zero_bubble", "draining"], KERNELS | STEP_KERNELS
    assert not failures(*cases, ranks=4, kernels=kernels, SCRATCH=str(tmp_path))


def test_fused_kernels_of_a_plug_in(failures):
    assert not failures("pure_float16", "host_output", ranks=2, kernels=H100_KERNELS, SIM_H100="1")


def test_replicas_share_a_batch_norms_sums(failures):
    assert not failures("batch_norm", ranks=4)


def test_two_by_two_needs_its_waits_for_transfers(failures):
    mutants = {"c_sync_comm_stream@RECV", "c_sync_comm_stream@reduce"}
    cases = ["mlp", "mixed", "strategies"]
    found = failures(*cases, *sorted(mutants), ranks=4, SIM_TRANSFER_DELAY_US="10000")
    assert found == mutants


def test_two_by_two_on_a_lazy_device_needs_its_waits_for_compute(failures):
    """Only a lazy device shows this: on others, Paddle's executor and groups wait by themselves."""
    mutants = {"c_sync_calc_stream@SEND", "c_sync_calc_stream@reduce"}
    timing = {"SIM_LAUNCH_DELAY_US": "20000", "SIM_TRANSFER_DELAY_US": "0"}
    assert failures("mlp", *sorted(mutants), ranks=4, lazy=True, **timing) == mutants


def test_updates_that_fall_back_to_the_host_reach_the_device(failures):
    kernels = KERNELS - {"momentum", "adamw", "add"}
    cases = ["mlp", "mixed", "batch_norm", "update_in_a_branch", "merged"]
    assert not failures(*cases, ranks=1, kernels=kernels)


@pytest.mark.slow
@pytest.mark.parametrize(
    "device", [{"kernels": ()}, {"lazy": True}, {"TRANSPILER_BACKEND": "gloo"}], ids=str
)
def test_two_by_two_on_other_devices(failures, device):
    cases = ["mlp", "mixed", "recompute", "zero_bubble", "loaded_on_host"]
    assert not failures(*cases, ranks=4, **device)


def test_a_peers_failure_in_a_transfer_ends_the_step(plug_in, tmp_path):  # noqa: F811
    endless = environment(plug_in, SIM_TRANSFER_DELAY_US="600000000")
    for outcome in (
        outcomes := run_job([SCRIPT, "peer_fails_in_a_send"], 2, tmp_path, 60, endless)
    ):
        assert outcome.returncode == 1, outcome.output
    assert re.search(r"PeerError: rank 1 \(stage 1\) failed: .* no room", outcomes[0].output)
