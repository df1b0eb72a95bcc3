"""Empty selections, unset outputs, lists of optimizers and shared scopes, on two ranks."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from paddle.static import data

from tests.support import models as m
from tests.support.harness import Case, assert_matches
from tests.support.jobs import run_ok
from tests.support.models import WIDTH, dense, on


def masked(rng, rows, step):
    """Most micro-batches select nothing."""
    return m.vectors(rng, rows, step) | {
        "keep": np.arange(rows) == step,
        "first": np.zeros(rows, int),
    }


def inputs():
    return m.features(), data("keep", [-1], "bool"), data("first", [-1], "int64"), m.labels()


def layers_on_no_rows():
    x, keep, _, y = inputs()
    with on(0):
        h, y = dense(x)[keep] + nn.LayerNorm(WIDTH)(x[keep]), y[keep]
    with on(1):
        wide = F.gelu(nn.LayerNorm(128)(dense(h, 128))).reshape([-1, 16, WIDTH])
        steps = nn.TransformerEncoderLayer(WIDTH, 2, 8, 0.0)(wide)
        both = [nn.LSTM(WIDTH, WIDTH)(steps)[0].mean(1), nn.Embedding(m.CLASSES, 2)(y[:, 0])]
        logits = m.logits_of(dense(paddle.concat(both, 1), trainable=False))
        return {"loss": F.cross_entropy(logits, y), "selected": h}


def rows_put_back():
    x, keep, _, _ = inputs()
    with on(0):
        h, index = dense(x), paddle.nonzero(keep).flatten()
        routed = dense(paddle.gather(h, index))
    with on(1):
        return paddle.index_add(paddle.scatter(h, index, routed), index, 0, routed).square().sum()


def unset_output():
    x, _, first, _ = inputs()
    with on(0):
        pooled = paddle.geometric.segment_sum(dense(x), first)  # it leaves `summed_ids` unset
    with on(1):
        return m.logits_of(pooled).sin().sum()


def weight_norm():
    x, _, _, y = inputs()
    return F.cross_entropy(m.logits_of(nn.utils.weight_norm(nn.Linear(WIDTH, WIDTH))(x)), y)


def momentum():
    return paddle.optimizer.Momentum(0.1)


BF16 = {"amp": True, "amp_configs": {"use_pure_bf16": True}}
CASES = [
    Case("layers_on_no_rows", layers_on_no_rows, masked, schedule="ZBH1"),
    Case("recomputed", layers_on_no_rows, masked, strategy={"recompute": True}),
    Case("rows_put_back", rows_put_back, masked, schedule="ZBH1"),
    Case("in_16_bits", rows_put_back, masked, schedule="ZBH1", strategy=BF16),
    Case("unset_output", unset_output, masked, micro_batches=1, schedule="ZBH1"),
    Case("weight_norm", weight_norm, masked, 1, 2, optimizer=momentum, strategy={"sharding": True}),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_matches_one_process(case, trained):
    results = trained(case)
    reference = assert_matches(case, results, 0.05 if "amp" in case.strategy else 1e-3)
    if "0/selected" in reference:
        np.testing.assert_allclose(results[0]["0/selected"], reference["0/selected"], 1e-4, 1e-6)


def test_lists_of_optimizers_and_shared_scopes(tmp_path):
    run_ok(["tests/multiprocess/workers/trap_checks.py"], 2, tmp_path)
