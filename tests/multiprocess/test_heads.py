"""A product with a large vocabulary, and its cross entropy, never hold all the logits."""

import json
from pathlib import Path

import numpy as np
import paddle
import pytest

from tests.support.harness import Case, assert_matches, started, train
from tests.support.jobs import run_ok

WORKER, WORDS = Path(__file__).parent / "workers/head_checks.py", 4 * 4096
O2 = {"amp": True, "amp_configs": {"use_pure_bf16": True, "use_pure_fp16": True}, "tolerance": 0.3}
STAGE_3 = {"sharding": True, "sharding_configs": {"stage": 3}}
MORE = [{"pipeline_degree": 2, "schedule_mode": "ZBH1"}, STAGE_3 | {"recompute": True}, O2]


@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        (2, [{"tensor_degree": 2}, {"context_degree": 2}]),
        pytest.param(2, MORE, marks=pytest.mark.slow),
        pytest.param(4, [{"tensor_degree": 2, "context_degree": 2}], marks=pytest.mark.slow),
    ],
)
def test_layers_learn_as_they_do_eagerly(ranks, layouts, tmp_path):
    run_ok([WORKER, *map(json.dumps, layouts)], ranks, tmp_path, timeout=300)


def with_large_head():
    logits = paddle.nn.Linear(2, WORDS)(paddle.static.data("x", [-1, 2]))
    with_large_head.logits = logits
    return paddle.nn.functional.cross_entropy(logits, paddle.static.data("y", [-1, 1], "int64"))


def words(rng, rows, step):
    return {
        "x": rng.normal(size=(rows, 2)).astype("float32"),
        "y": rng.integers(WORDS, size=(rows, 1)),
    }


def test_a_static_graph_may_still_fetch_its_logits():
    case, found = Case("head", with_large_head, words, ranks=1), []
    assert_matches(case, [train(case, rank=0)])
    for rank in (None, 0):
        with started(case, rank) as run:
            run.step(0)
            found += run.executor.run(run.main, case.feed(1), [with_large_head.logits])
    np.testing.assert_allclose(*found, atol=1e-5)
