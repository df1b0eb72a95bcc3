"""Replicas share out the ops on the whole batch, and still learn what one process learns."""

from functools import partial

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from paddle.static import data

import transpiler.fleet  # noqa: F401  (it must see the guards)
from tests.support import models as m
from tests.support.harness import Case, assert_copies_agree, assert_matches, train
from tests.support.layers import default_dtype
from tests.support.programs import AMP, PURE

UNEVEN = ((5, 3), (1, 6), (4, 0), (2, 2))
SIDE = 6


def images(rng, rows, step, dtype="float32"):
    pixels = 3 + rng.normal(size=(rows, 3, SIDE, SIDE))
    return {"x": pixels.astype(dtype), "y": rng.integers(m.CLASSES, size=(rows, 1))}


def residual_network(layout="NCHW", **norm):
    def normalised(h, channels):
        h = nn.Conv2D(channels, 4, 3, padding=1, bias_attr=False, data_format=layout)(h)
        return nn.BatchNorm2D(4, data_format=layout, **norm)(h)

    with m.on(0):
        x = data("x", [-1, 3, SIDE, SIDE])
        h = F.relu(normalised(x if layout == "NCHW" else x.transpose([0, 2, 3, 1]), 3))
    with m.on(1):
        h = F.relu(normalised(h, 4) + h)
        h = F.adaptive_avg_pool2d(h, 1, data_format=layout).flatten(1)
        return {"loss": m.classify(h), "features": h}


def in_float64():
    with default_dtype("float64"):
        return residual_network()


def of_vectors(between=lambda h: h, width=m.WIDTH):
    with m.on(0):
        h = m.dense(nn.BatchNorm1D(width)(m.dense(m.features(), width)))
    with m.on(1):
        return m.classify(m.dense(between(h)))


def centred(h):
    return (h - h.mean(axis=0)) / (h.square().sum(axis=0) + 1)


def by_its_size(h):
    rows = paddle.shape(h)[0]
    h = h.reshape([rows, 2, -1]).transpose([1, 0, 2]).tanh().transpose([1, 0, 2])
    return h.reshape([rows, m.WIDTH]) * rows.astype("float32") / h.numel().astype("float32")


def flat_tokens(h):
    return m.dense(h.reshape([-1, 2]), 2).reshape([-1, m.WIDTH])


def in_a_branch(h):
    return paddle.static.nn.cond(h.mean() > 0, lambda: h * 2, lambda: h.square())


def dropped():
    with m.on(0):
        h = nn.BatchNorm1D(m.WIDTH)(m.dense(m.features()))
        kept = F.dropout(paddle.ones_like(h) + 0 * h, 0.5)
    with m.on(1):
        return {"loss": m.classify(m.dense(h * kept)), "kept": kept}


def case(name, build, data=m.vectors, **settings):
    settings = {"replicas": 2, "rows": UNEVEN, "micro_batches": 2, **settings}
    return Case(name, build, data, **settings)


def with_one_stage(build):
    def built():
        guard, m.on = m.on, lambda stage: guard(None)
        try:
            return build()
        finally:
            m.on = guard

    return built


NETWORK = case("convolutions", residual_network, images)
EXACT = [
    NETWORK,
    case("channels last", partial(residual_network, "NHWC"), images),
    case("no gain", partial(residual_network, weight_attr=False, bias_attr=False), images),
    case("float64", in_float64, partial(images, dtype="float64")),
    case(
        "sharded and recomputed",
        residual_network,
        images,
        optimizer=m.adamw_recipe,
        strategy={"sharding": True, "recompute": True},
    ),
    case("sums over rows", partial(of_vectors, centred)),
    case("sizes", partial(of_vectors, by_its_size)),
    case("flat tokens", partial(of_vectors, flat_tokens)),
    case("gathered for one op", partial(of_vectors, lambda h: h.cumsum(axis=0))),
    case("a branch", partial(of_vectors, in_a_branch)),
    case("tensor ranks", with_one_stage(partial(of_vectors, width=64)), ranks=1, tensor=2),
    case(
        "four replicas",
        with_one_stage(residual_network),
        images,
        ranks=1,
        replicas=4,
        rows=((3, 1, 2, 5), (1, 1, 1, 1)),
    ),
]
DROPOUT = case("dropout", dropped, rows=((6, 6),))
ROUNDED = [
    case(level, of_vectors, strategy=strategy, rows=((12, 20),))
    for level, strategy in (("O1", AMP), ("O2", PURE))
]
CASES = [*EXACT, DROPOUT, *ROUNDED]


@pytest.mark.parametrize("case", EXACT, ids=str)
def test_weights_and_running_statistics_match_one_process(case, trained):
    assert_matches(case, trained(case))


@pytest.mark.parametrize("case", ROUNDED, ids=str)
def test_mixed_precision_learns_what_float32_learns(case, trained):
    assert_matches(case, trained(case), 0.05)


def test_a_replica_gets_the_loss_of_all_rows_and_the_results_of_its_own(trained):
    expected, results = train(NETWORK), trained(NETWORK)
    for step in range(len(UNEVEN)):
        for result in results:
            np.testing.assert_allclose(result[f"{step}/loss"], expected[f"{step}/loss"], 1e-4)
    features = np.concatenate([results[rank]["0/features"] for rank in (1, 3)])
    np.testing.assert_allclose(features, expected["0/features"], 1e-4, 1e-6)


def test_replicas_draw_different_masks_for_their_rows(trained):
    results = trained(DROPOUT)
    assert_copies_agree(DROPOUT, results)
    assert not np.array_equal(results[0]["0/kept"], results[2]["0/kept"])
