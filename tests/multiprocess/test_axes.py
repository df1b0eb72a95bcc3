"""Sharding stages 2 and 3, and context ranks, on real processes."""

from pathlib import Path

import pytest

from tests.support.blocks import AWKWARD, SPELLINGS
from tests.support.jobs import run_ok, slow

WORKER = Path(__file__).parent / "workers/axis_checks.py"


@pytest.mark.parametrize(
    ("ranks", "checks"),
    [
        (2, "separate attention_is_split_by_heads dropout_differs_between_tokens"),
        (2, "frozen_weights_are_sharded_too replicas_evaluate_their_own_batches"),
        (2, "one_budget partial_gradients_are_added_before_they_travel"),
        (2, "wide_values_keep_only_their_shapes"),
        slow(2, "a_replica_without_rows one_budget_on_other_axes"),
        slow(2, " ".join([*SPELLINGS, *AWKWARD])),
        slow(4, "gradient_norm checkpoints weights all_axes context_ranks_at_each_stage"),
        *(slow(4, name) for name in ("stage-2", "stage-3", "context")),
        slow(8, "all_axes"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_eager_layers(ranks, checks, tmp_path):
    run_ok([WORKER, tmp_path, *checks.split()], ranks, tmp_path, timeout=900)
