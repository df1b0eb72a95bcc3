"""What `minimize` says of losses and ops that micro-batches cannot reproduce."""

import warnings

import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

from tests.support import models as m
from tests.support.scripting import batch, fresh_programs, pipelined, run, start
from transpiler import PipelineOptimizer, TranspileError, TranspileWarning
from transpiler.cluster import session


def minimize(loss_of, **options):
    paddle.enable_static()
    with paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()):
        options = {"accumulate_steps": 4, **options}
        PipelineOptimizer(paddle.optimizer.SGD(0.1), **options).minimize(loss_of(m.trunk()))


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
def test_an_inexact_loss_is_refused_with_its_op_and_line(op):
    with pytest.raises(TranspileError, match=rf"test_batch.py:\d+: .*`{op}`.*\n.*loss_reduction"):
        minimize(INEXACT[op])


@pytest.mark.parametrize("options", [{"loss_reduction": "mean"}, {"accumulate_steps": 1}])
def test_it_is_accepted_if_the_user_says_how_or_nothing_is_split(options):
    minimize(INEXACT["sqrt"], **options)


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
def test_ops_that_mix_rows_get_a_warning(op):
    with pytest.warns(TranspileWarning, match=rf"`{op}` at test_batch.py:\d+"):
        minimize(MIXING[op])


def test_what_is_made_from_the_rows_number_fits_the_micro_batch_after_a_warning():
    with fresh_programs() as (main, _):
        h = m.trunk()
        loss = (paddle.matmul(h, h, transpose_y=True) * paddle.eye(paddle.shape(h)[0])).sum()
        with pytest.warns(TranspileWarning, match="`matmul` at"):
            pipelined(loss_reduction="sum").minimize(loss)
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
def test_ordinary_models_get_none(loss_of):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        minimize(loss_of)
    assert not [each for each in caught if each.category is TranspileWarning]


def test_a_batch_norm_shared_by_two_ranks_is_refused():
    def shared(h):
        norm = nn.BatchNorm1D(m.WIDTH)
        with m.on(1):
            h = norm(h)
        with m.on(2):
            return norm(h).mean()

    with session.pretend(0, 3), pytest.raises(TranspileError, match="copies would drift apart"):
        minimize(shared)
