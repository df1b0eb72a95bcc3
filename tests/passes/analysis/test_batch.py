"""What becomes of losses and ops that micro-batches cannot reproduce."""

import re

import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

from tests.support import models as m
from tests.support.scripting import assert_trained_on, batch, fresh_programs, pipelined, run, start
from transpiler import PipelineOptimizer, TranspileError, layout
from transpiler.cluster import session

pytestmark = pytest.mark.filterwarnings("error::transpiler.TranspileWarning")


def minimize(loss_of, **options):
    """Returns the parameters that are not pipelined."""
    with fresh_programs() as (main, _):
        options = {"accumulate_steps": 4, **options}
        PipelineOptimizer(paddle.optimizer.SGD(0.1), **options).minimize(loss_of(m.trunk()))
        return layout(main).whole_batch


def first_loss(loss_of, **options):
    """On 7 rows, in micro-batches of 4 and 3. Also returns the loss's operand."""
    with fresh_programs() as (main, _):
        loss = loss_of(h := m.trunk())
        PipelineOptimizer(paddle.optimizer.SGD(0.1), accumulate_steps=2, **options).minimize(loss)
        start()
        return run(main, {"x": batch(rows=7)["x"]}, [loss, h])


INEXACT = {
    "sqrt": lambda h: h.square().mean().sqrt(),
    "max": lambda h: h.max(),
    "multiply": lambda h: h.mean() * h.sum(),
    "divide": lambda h: h.sum() / h.abs().sum(),
    "logsumexp": lambda h: paddle.logsumexp(h.sum(axis=1)),
    "p_norm": lambda h: paddle.linalg.norm(h.flatten()),
    "square": lambda h: h.mean(axis=0).square().sum(),
    "maximum": lambda h: paddle.maximum(h.mean(), paddle.zeros([])),
    "slice": lambda h: h[0].sum(),
    "log": lambda h: m.classify(h) + h.exp().sum().log(),
}


@pytest.mark.parametrize("op", INEXACT)
def test_a_loss_that_is_not_linear_in_sums_is_exact(op):
    def build():
        return INEXACT[op](m.trunk())

    with fresh_programs() as (main, _):
        PipelineOptimizer(paddle.optimizer.SGD(0.1), accumulate_steps=3).minimize(build())
        start()
        feed = {n: a for n, a in batch(rows=7).items() if n == "x" or op == "log"}
        run(main, feed)
        assert_trained_on(main, [feed], build)


def test_nothing_is_logged_if_all_weights_stay_pipelined(caplog):
    assert minimize(INEXACT["sqrt"]) == []
    assert not caplog.messages


def root_mean_square(h):
    return (h**2).mean() ** 0.5


@pytest.mark.parametrize("options", [{"loss_reduction": "mean"}, {"whole_batch": False}], ids=str)
def test_on_request_it_is_the_mean_of_the_micro_batches_losses(options):
    loss, h = first_loss(root_mean_square, **options)
    assert loss == pytest.approx((4 * root_mean_square(h[:4]) + 3 * root_mean_square(h[4:])) / 7)


def centred(h):
    return ((h - h.mean(0)) ** 2).mean()


def test_a_given_reduction_leaves_the_model_exact():
    loss, h = first_loss(centred, loss_reduction="mean")
    assert loss == pytest.approx(centred(h))


def test_a_given_sum_of_means_is_said_to_have_no_effect_then():
    with pytest.warns(UserWarning, match=r"no effect: because of `subtract` at \S*test_batch.py"):
        loss, h = first_loss(centred, loss_reduction="sum")
    assert loss == pytest.approx(centred(h))


def in_a_branch(layer, h):
    return paddle.static.nn.cond(paddle.ones([1]) > 0, lambda: layer(h), lambda: h * 2)


MIXING = {
    "batch_norm_": lambda h: nn.BatchNorm1D(m.WIDTH)(h).square().mean(),
    "matmul": lambda h: F.log_softmax(paddle.matmul(h, h, transpose_y=True)).mean(),
    "subtract": lambda h: (h - h.mean(axis=0)).square().mean(),
    "softmax": lambda h: F.softmax(h, axis=0).square().mean(),
    "add": lambda h: (h.sum(axis=1) + h.sum(axis=1, keepdim=True)).square().mean(),
    "roll": lambda h: (h * h.roll(1, axis=0)).mean(),
    "gather": lambda h: paddle.gather(h, m.labels().flatten()).mean(),
    "if": lambda h: in_a_branch(nn.BatchNorm1D(m.WIDTH), h).square().mean(),
    "einsum": lambda h: paddle.einsum("id,jd->ij", h, h).mean(),
    "cumsum": lambda h: h.cumsum(axis=0).mean(),
}


@pytest.mark.parametrize("op", MIXING)
def test_the_cost_of_an_op_that_mixes_rows_is_logged_with_its_line(op, caplog):
    assert minimize(lambda h: MIXING[op](h) * paddle.create_parameter([], "float32"))
    (message,) = caplog.messages
    assert re.match(rf"`{op}` at \S*test_batch.py:\d+.*not pipelined.*whole_batch=False", message)


def test_gradient_accumulation_is_given_without_a_word(caplog):
    loss, h = first_loss(centred, whole_batch=False)
    assert loss == pytest.approx((4 * centred(h[:4]) + 3 * centred(h[4:])) / 7)
    assert not caplog.messages


def test_what_is_made_from_the_rows_number_then_fits_the_micro_batch():
    with fresh_programs() as (main, _):
        h = m.trunk()
        loss = (paddle.matmul(h, h, transpose_y=True) * paddle.eye(paddle.shape(h)[0])).sum()
        pipelined(loss_reduction="sum", whole_batch=False).minimize(loss)
        start()
        found, hidden = run(main, {"x": batch(rows=5)["x"]}, [loss, h])
    assert found == pytest.approx((hidden**2).sum())


def picked_labels(h):
    rows = paddle.arange(paddle.shape(h)[0]).unsqueeze(1)
    return paddle.gather_nd(h, paddle.concat([rows, m.labels()], axis=1)).mean()


def sequence(h):
    return h.reshape([-1, 2, m.WIDTH // 2])


HARMLESS = [
    m.classify,
    picked_labels,
    lambda h: sequence(h)[paddle.arange(paddle.shape(h)[0]), m.labels().flatten()].mean(),
    lambda h: m.block(sequence(h)).mean(),
    lambda h: nn.LSTM(4, 4)(sequence(h))[0][:, -1].mean(),
    lambda h: nn.MultiHeadAttention(4, 2)(sequence(h)).mean(),
    lambda h: paddle.einsum("bij,bkj->bik", sequence(h), sequence(h)).mean(),
    lambda h: F.cosine_similarity(h, m.dense(h)).mean(),
    lambda h: F.normalize(h).cumsum(axis=1).mean(),
]


@pytest.mark.parametrize("loss_of", HARMLESS)
def test_ordinary_models_stay_pipelined(loss_of):
    assert minimize(lambda h: loss_of(h) * paddle.create_parameter([], "float32")) == []


def test_a_batch_norm_shared_by_two_ranks_is_refused():
    def shared(h):
        norm = nn.BatchNorm1D(m.WIDTH)
        with m.on(1):
            h = norm(h)
        with m.on(2):
            return norm(h).mean()

    with session.pretend(0, 3), pytest.raises(TranspileError, match="copies would drift apart"):
        minimize(shared)
