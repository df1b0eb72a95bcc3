"""However a loss combines rows, its gradient and its fetched value are the whole batch's."""

from dataclasses import replace

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle.static import data

from tests.support import models as m
from tests.support.harness import Case, assert_matches, train
from tests.support.models import classify, dense, features, on, trunk

LOSSES = []


def loss(build):
    LOSSES.append(build)
    return build


def batch(rng, rows, step):
    mask = (rng.random((rows, 1)) < 0.6).astype("float32")
    mask[:2], mask[-1] = 0, 1  # the first micro-batch is all padding
    feed = m.vectors(rng, rows, step)
    feed["y"][:2], feed["y"][-1] = 0, 1
    return {**feed, "mask": mask, "weights": np.array([0.1, 1, 3, 9], "float32")}


def each_row():
    return classify(trunk(), reduction="none").reshape([-1, 1])


def mask():
    return data("mask", [-1, 1])


def class_weights():
    return data("weights", [m.CLASSES])


@loss
def summed():
    return m.chain(reduction="sum") * 0.1


@loss
def ignored_labels():
    return m.chain(ignore_index=0)


@loss
def weighted_classes():
    return m.chain(weight=class_weights())


@loss
def constant_class_weights():
    return m.chain(weight=paddle.to_tensor([0.1, 1, 3, 9]), ignore_index=2)


@loss
def negative_log_likelihood():
    scores = F.log_softmax(m.logits_of(trunk()))
    # No label is ignored here: plain Paddle corrupts its heap on those, on the CPU.
    return F.nll_loss(scores, m.labels().flatten(), class_weights())


@loss
def masked_mean():
    kept = mask()
    return (each_row() * kept).sum() / kept.sum()


@loss
def masked_mean_with_a_floor():
    kept = mask()
    return (each_row() * kept).sum() / (kept.sum().clip(min=1) + 0.5)


@loss
def ratio_of_means():
    kept = mask()
    return (each_row() * kept).mean() / kept.mean()


@loss
def integer_count():
    kept = mask() > 0
    return paddle.where(kept, each_row(), 0.0).sum() / kept.sum().astype("float32")


@loss
def divided_by_the_rows():
    each = each_row()
    return each.sum() / paddle.shape(each)[0].astype("float32")


@loss
def divided_by_the_elements():
    h = trunk()
    return h.square().sum() / h.numel().astype("float32")


@loss
def selected_rows():
    h = trunk()
    kept = mask() > 0
    return paddle.masked_select(dense(h, 1).square(), kept).mean() + classify(h)


@loss
def indexed_rows():
    return trunk()[mask().flatten() > 0].square().mean()


@loss
def terms_of_every_kind():
    with on(0):
        kept, h = mask(), dense(features())
        early = (h.square() * kept).sum() / kept.sum()
        total = h.abs().sum()
    with on(1):
        gain = paddle.create_parameter([1], "float32", "gain")
        main = classify(dense(h), ignore_index=0)
        return main * gain.exp() + 0.5 * early + 0.01 * total + gain.square()


@loss
def count_from_an_earlier_stage():
    with on(0):
        x = features()
        kept, h = (x[:, :1] > 0).astype("float32"), dense(x)
    with on(1):
        return (dense(h).square() * kept).sum() / (kept.sum() + 1)


@loss
def stacked_terms():
    h = trunk()
    return paddle.stack([classify(h), h.mean(), h.sum(axis=0).mean()]).mean()


@loss
def terms_chosen_by_a_branch():
    h = trunk()
    first, second = classify(h, ignore_index=0), h.sum() * 0.1
    return paddle.static.nn.cond(paddle.ones([1]) > 0, lambda: first + second * 2, lambda: first)


@loss
def count_that_the_model_decides():
    each = each_row()
    hard = (each > 1.3).astype("float32")
    return 2 * (each.sum() / hard.sum().clip(min=1))


@loss
def labels_that_the_model_decides():
    logits = m.logits_of(trunk())
    return F.cross_entropy(logits, logits.argmax(axis=1, keepdim=True), ignore_index=0)


@loss
def rows_that_the_model_selects():
    each = each_row()
    return paddle.masked_select(each, each > 1.0).mean()


@loss
def given_weight():
    kept = mask()
    count = kept.sum()
    return {"loss": (each_row() * kept).sum() / count, "options": {"loss_weight": count}}


@loss
def given_sum():
    return {"loss": m.chain(reduction="sum"), "options": {"loss_reduction": "sum"}}


@loss
def regression():
    h, target = trunk(), features_again()
    divergence = F.kl_div(F.log_softmax(h), F.softmax(target), reduction="batchmean")
    binary = F.binary_cross_entropy_with_logits(h, F.sigmoid(target))
    return F.mse_loss(h, target) + F.smooth_l1_loss(h, target) + binary + divergence


def features_again():
    return mask().tile([1, m.WIDTH]) * paddle.arange(m.WIDTH, dtype="float32")


ALONE = [Case(build.__name__, build, batch, whole=("weights",)) for build in LOSSES]
REPLICATED = [
    replace(case, name=f"{case}-replicated", replicas=2, rows=((8, 5), (3, 6))) for case in ALONE
]
CASES = ALONE + REPLICATED
pytestmark = pytest.mark.filterwarnings("ignore:The value .* is not found in program")


@pytest.mark.parametrize("case", CASES, ids=str)
def test_matches_one_process(case, trained):
    assert_matches(case, trained(case))


@pytest.mark.parametrize("case", REPLICATED, ids=str)
def test_a_replica_reports_the_loss_of_its_own_rows(case, trained):
    results = trained(case)
    for replica in range(2):
        own = case.feed(0, replica)
        expected = train(replace(case, replicas=1, rows=(1,), data=lambda *_, own=own: own))
        for result in results[2 * replica :][:2]:
            np.testing.assert_allclose(result["0/loss"], expected["0/loss"], rtol=1e-4)
