"""What a fine-tune needs beside its steps, on real processes."""

from pathlib import Path

import pytest

from tests.support.jobs import run_ok

WORKER = Path(__file__).parent / "workers/fine_tuning.py"


@pytest.mark.parametrize(
    ("ranks", "stages", "tensor_ranks"),
    [(4, 2, 1), (2, 1, 2), pytest.param(4, 2, 2, marks=pytest.mark.slow)],
)
def test_metrics_fused_tensors_adapters_and_16_bits(ranks, stages, tensor_ranks, tmp_path):
    run_ok([WORKER, tmp_path, stages, tensor_ranks], ranks, tmp_path)
