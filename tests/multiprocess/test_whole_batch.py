"""Graphs in which rows meet, against plain Paddle on the same global batch."""

from dataclasses import replace

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from paddle.static import data

import transpiler.fleet  # it must see the guards
from tests.support import models as m
from tests.support.harness import Case, assert_matches, train

WHOLE = {"whole_batch": True}
UNEVEN = ((5, 3), (2, 6), (4, 0))


def row_numbers(x):
    return paddle.arange(paddle.shape(x)[0])


def two_towers():
    with m.on(0):
        queries, keys = m.dense(m.features()), m.dense(data("other", [-1, m.WIDTH]))
    with m.on(1):
        queries, keys = F.normalize(m.dense(queries)), F.normalize(m.dense(keys))
        scale = nn.Layer().create_parameter([1], is_bias=True).exp()
        scores = paddle.matmul(queries, keys, transpose_y=True) * scale
        labels = row_numbers(scores)
        loss = F.cross_entropy(scores, labels) + F.cross_entropy(scores.T, labels)
        return {"loss": loss, "best": scores.argmax(axis=1)}


def experts(h, count=4):
    """Each token goes to its two best experts. Returns the result and the balance loss."""
    gate = F.softmax(nn.Linear(m.WIDTH, count)(h))
    weights, chosen = paddle.topk(gate, 2)
    result = paddle.zeros_like(h)
    for expert in range(count):
        tokens, slots = paddle.nonzero(chosen == expert).unbind(1)
        weight = paddle.gather_nd(weights, paddle.stack([tokens, slots], 1)).unsqueeze(1)
        result = paddle.index_add(result, tokens, 0, m.dense(paddle.gather(h, tokens)) * weight)
    load = F.one_hot(chosen, count).sum(axis=1).mean(axis=0)
    return h + result, count * (load * gate.mean(axis=0)).sum()


def mixture_of_experts(balance=0.1):
    with m.on(0):
        h, first = experts(m.dense(m.features()))
    with m.on(1):
        h, second = experts(h)
        loss = m.classify(h)
        return loss + balance * (first + second) if balance else loss


def normalised():
    with m.on(0):
        h = m.dense(nn.BatchNorm1D(m.WIDTH)(m.dense(m.features(), 8)))
    with m.on(1):
        return m.classify(m.dense(h))


def stacked_views():
    """The encoder stays pipelined, although its rows are those of two inputs."""
    with m.on(0):
        h = m.dense(paddle.concat([m.features(), data("other", [-1, m.WIDTH])]))
    with m.on(1):
        h = m.dense(h)
        return paddle.logsumexp(paddle.matmul(h, h, transpose_y=True).tril(-1), axis=1).mean()


def hard_mining_in_a_branch():
    each = m.classify(m.trunk(), reduction="none").flatten()
    worst = paddle.topk(each, 2)[0]
    with m.on(1):
        return paddle.static.nn.cond(worst.mean() > 0, lambda: worst.square().mean(), worst.sum)


def of_the_feed():
    """No option is needed where only the inputs' rows meet."""
    with m.on(0):
        x = m.features()
        h = m.dense((x - x.mean(axis=0)) / x.abs().max())
    with m.on(1):
        each = m.classify(m.dense(h), reduction="none").flatten()
        place = row_numbers(x).astype("float32") + 1
        return (each * place).sum() / (paddle.shape(x)[0] - 1).astype("float32").sqrt()


def counting_state():
    h = m.trunk()
    frozen = paddle.ParamAttr(initializer=nn.initializer.Constant(1.0), trainable=False)
    with m.on(1):
        seen = nn.Layer().create_parameter([m.WIDTH], frozen)
        loss = m.classify(h - seen)
        paddle.assign(0.9 * seen + h.detach().square().sum(axis=0), seen)
    return loss


def time_major():
    with m.on(0):
        h = m.dense(data("steps", [-1, -1, m.WIDTH]))
    with m.on(1):
        h = nn.GRU(m.WIDTH, m.WIDTH, time_major=True)(h)[0] * data("gains", [-1]).reshape(
            [-1, 1, 1]
        )
        return {"loss": h.square().mean(), "options": {"batch_axes": {"steps": 1, "gains": None}}}


def metrics():
    with m.on(0):
        first = m.dense(m.features())
    with m.on(1):
        logits, labels = m.logits_of(m.dense(first)), m.labels()
        hits = (logits.argmax(axis=1) == labels.flatten()).astype("float32")
        sure = (logits.max(axis=1) > 0.1).astype("float32")
        return {
            "loss": F.cross_entropy(logits, labels),
            "across stages": first.max() - logits.min(),
            "precision": (hits * sure).sum() / (sure.sum() + 1),
            "deviation": logits.std(),
            "histogram": paddle.bincount(logits.argmax(axis=1), minlength=m.CLASSES),
            "places": paddle.nonzero(sure),
            "stacked": paddle.concat([logits, -logits]),
            "sorted": hits.cumsum(),
            "rows": paddle.shape(logits),
            "mean": logits.mean(),
        }


def pairs(rng, rows, step):
    return {**m.vectors(rng, rows, step), "other": rng.normal(size=(rows, m.WIDTH)).astype("f")}


def sequences(rng, rows, step):
    steps = rng.normal(size=(3 + step, rows, m.WIDTH)).astype("float32")
    return {"steps": steps, "gains": rng.normal(size=3 + step).astype("float32")}


def evaluated(run):
    if run.replica is None:
        return {}
    program, feed = transpiler.for_test(run.main), run.case.feed(0)
    return {"evaluated": run.executor.run(program, feed, [run.values["loss"]])[0]}


def case(build, name=None, data=pairs, options=WHOLE, **settings):
    settings = {"replicas": 2, "rows": UNEVEN, "micro_batches": 3, **settings}
    return Case(name or build.__name__, build, data, options=options, **settings)


TOWERS, METRICS = case(two_towers), case(metrics, options={})
CASES = [
    TOWERS,
    case(mixture_of_experts),
    case(lambda: mixture_of_experts(0), "routing alone", options={}),
    case(normalised, strategy={"recompute": True}),
    case(stacked_views, schedule="ZBH1", optimizer=m.adamw_recipe, strategy={"sharding": True}),
    case(hard_mining_in_a_branch),
    case(of_the_feed, options={}),
    case(counting_state, options={}),
    METRICS,
]
ALONE = [case(time_major, data=sequences, options={}, ranks=1, replicas=1, rows=(5, 7))]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_two_stages_by_two_replicas_match_one_process(case, trained):
    assert_matches(case, trained(case))


@pytest.mark.filterwarnings("error::transpiler.TranspileWarning")
@pytest.mark.parametrize("case", ALONE, ids=str)
def test_a_world_of_one_matches_with_no_warning(case):
    assert_matches(case, [train(case, rank=0)])


def test_every_replica_reports_the_loss_of_all_rows_and_the_results_of_its_own(trained):
    expected, results = train(TOWERS), trained(TOWERS)
    for result in results:
        np.testing.assert_allclose(result["0/loss"], expected["0/loss"], rtol=1e-5)
    best = np.concatenate([results[1]["0/best"], results[3]["0/best"]])
    np.testing.assert_array_equal(best, expected["0/best"])


def test_a_fetch_is_what_one_process_gets_from_the_replicas_rows(trained):
    results = trained(METRICS)
    for replica, rank in enumerate((1, 3)):
        feed = METRICS.feed(0, replica)
        expected = train(replace(METRICS, data=lambda *_, feed=feed: feed, rows=(1,)))
        for key in (key for key in expected if key.startswith("0/")):
            np.testing.assert_allclose(results[rank][key], expected[key], 1e-5, 1e-6, err_msg=key)


def test_a_replica_with_no_rows_reports_the_means_of_the_others(trained):
    results = trained(METRICS)
    for key in ("2/loss", "2/mean", "2/precision"):
        assert results[3][key] == results[1][key] != 0
    assert results[2]["2/loss"] == results[0]["2/loss"]


def test_an_evaluation_is_exact_under_gradient_accumulation_too():
    plain = replace(TOWERS, replicas=1, rows=(8,), optimizer=lambda: paddle.optimizer.SGD(0.0))
    result = train(replace(plain, ranks=1, options={"whole_batch": False}, after=evaluated), rank=0)
    expected = train(plain)["0/loss"]
    np.testing.assert_allclose(result["evaluated"], expected, rtol=1e-5)
    assert not np.isclose(result["0/loss"], expected, rtol=1e-2)
