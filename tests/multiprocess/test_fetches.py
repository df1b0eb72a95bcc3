"""Fetched values and `for_test` give what one process gives."""

from dataclasses import replace

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from paddle.static import data

import transpiler
from tests.support import models as m
from tests.support.harness import Case, assert_matches, started, train, under
from tests.support.models import dense, features, on

ON_FIRST = {"hidden", "time_major", "penalty", "weight", "positives", "rows", "column_means"}
ON_SECOND = {"logits", "accuracy", "masked", "largest"}


def watched(dropout=0.0, norm=False):
    with on(0):
        x, layer = features(), nn.Linear(m.WIDTH, m.WIDTH)
        h = F.dropout(paddle.tanh(layer(x)), dropout)
        h = nn.BatchNorm1D(m.WIDTH)(h) if norm else h
        values = {"hidden": h, "time_major": h.T, "penalty": h.square().mean()}
        values |= {"weight": layer.weight, "positives": (h > 0).sum(), "rows": paddle.shape(h)[0]}
        values |= {"column_means": h.mean(axis=0)}
    with on(1):
        logits, y = m.logits_of(dense(h)), m.labels()
        kept = (y > 0).astype("float32")
        values |= {"logits": logits, "largest": logits.argmax(axis=1)}
        values["accuracy"] = paddle.static.accuracy(logits, y)
        values["masked"] = (logits[:, :1] * kept).sum() / kept.sum()
        return {"loss": F.cross_entropy(logits, y, ignore_index=0) + values["penalty"], **values}


def evaluate(run):
    """Evaluates twice, with and without labels. Ranks ask for different lists."""
    feed = m.vectors(np.random.default_rng(run.replica or 0), 5, 0)
    if run.replica is None:
        mapping = paddle.pir.IrMapping()
        program = run.values["loss"].block.program.clone(mapping)
        program.set_is_test_attr()
        fetch = [mapping.look_up(run.values[key]) for key in ("loss", "hidden", "logits")]
        return dict(
            zip(("test/loss", "test/hidden", "test/logits"), run.executor.run(program, feed, fetch))
        )
    program, before = transpiler.for_test(run.main), run.weights()
    keys = ["loss", "hidden"][: 1 + transpiler.world().rank % 2]
    result = dict(zip(keys, run.executor.run(program, feed, [run.values[key] for key in keys])))
    (result["logits"],) = run.executor.run(program, {"x": feed["x"]}, [run.values["logits"]])
    result["untouched"] = all(np.array_equal(w, before[n]) for n, w in run.weights().items())
    return {f"test/{key}": value for key, value in result.items()}


def noisy():
    with on("all"):
        noise = paddle.rand(paddle.shape(x := features()))
    with on(0):
        first = F.dropout(paddle.ones_like(x).tile([1, 8]), 0.5)
        h = F.dropout(dense(x + noise), 0.3)
    with on(1):
        loss = m.classify(F.dropout(dense(h + noise), 0.3))
        return {"loss": loss, "mask": first, "noise": noise, "noise_later": noise * 1}


def fixed_rows():
    with on(0):
        h = dense(data("x", [2, m.WIDTH]))
    with on(1):
        weights = data("weights", [2])
        each = F.cross_entropy(dense(h, 2), data("y", [2, 1], "int64"), weights)
        return each / weights.sum()


def two_classes(rng, rows, step):
    feed = m.vectors(rng, rows, step)
    return {**feed, "y": feed["y"] % 2, "weights": np.array([1, 3], "float32")}


WATCHED = Case("watched", watched, m.vectors, rows=(8, 7))
FROZEN = {"optimizer": lambda: paddle.optimizer.SGD(0.0), "rows": (8,)}
TESTED = Case("tested", lambda: watched(0.5), m.vectors, replicas=2, after=evaluate, **FROZEN)
NORMED = Case("normed", lambda: watched(norm=True), m.vectors, 2, 1, 1, after=evaluate, **FROZEN)
NOISY = Case("noisy", noisy, m.vectors, replicas=2, rows=(8, 8))
REPLAYED = replace(NOISY, name="replayed", schedule="ZBH1", strategy={"recompute": True})
FIXED = Case("fixed", fixed_rows, two_classes, rows=(8, 8), whole=("weights",))
CASES = [WATCHED, TESTED, NORMED, NOISY, REPLAYED, FIXED]


def test_a_value_comes_back_whole_on_the_rank_that_computes_it(trained):
    results = trained(WATCHED)
    reference = assert_matches(WATCHED, results)
    for result, keys in zip(results, (ON_FIRST, ON_SECOND)):
        assert under("1", result).keys() == keys | {"loss"}
        for key in keys:
            assert result[f"1/{key}"].dtype == reference[f"1/{key}"].dtype, key
            np.testing.assert_allclose(
                result[f"1/{key}"], reference[f"1/{key}"], 1e-4, 1e-6, err_msg=key
            )


@pytest.mark.parametrize("case", [TESTED, NORMED], ids=str)
def test_for_test_is_plain_paddles_test_mode_on_every_rank(case, trained):
    results = trained(case)
    reference = under("test", train(replace(case, replicas=1)))
    for result in results[:2]:
        found = under("test", result)
        assert found.pop("untouched")
        for key, value in found.items():
            np.testing.assert_allclose(value, reference[key], 1e-4, 1e-6, err_msg=key)
    assert "test/hidden" in results[1]
    assert case.replicas == 1 or results[2]["test/loss"] != results[0]["test/loss"]


def test_masks_differ_between_steps_micro_batches_and_replicas(trained):
    results = trained(NOISY)
    masks = [part for r in results[::2] for s in "01" for part in np.split(r[f"{s}/mask"], 4)]
    assert len({mask.tobytes() for mask in masks}) == 16
    assert 0.4 < np.mean(np.array(masks) == 0) < 0.6


def test_a_random_value_under_gpu_all_is_drawn_once(trained):
    first, second = trained(NOISY)[:2]
    np.testing.assert_array_equal(first["0/noise"], second["0/noise_later"])


def test_recompute_replays_dropout_under_any_schedule(trained):
    for plain, replayed in zip(trained(NOISY), trained(REPLAYED)):
        for name, weight in under("after", plain).items():
            np.testing.assert_allclose(replayed[f"after/{name}"], weight, 1e-5, 1e-7)


def test_a_seed_repeats_the_masks():
    alone = replace(NOISY, ranks=1, replicas=1)
    np.testing.assert_array_equal(train(alone, 0)["1/mask"], train(alone, 0)["1/mask"])


def test_fixed_rows_are_per_micro_batch_and_a_whole_input_is_not_counted_again(trained):
    def eight_rows():
        h = dense(data("x", [8, m.WIDTH]))
        weights = data("weights", [2])
        return F.cross_entropy(dense(h, 2), data("y", [8, 1], "int64"), weights) / weights.sum()

    assert_matches(replace(FIXED, build=eight_rows), trained(FIXED))


def test_inputs_at_their_declared_shapes_make_one_micro_batch():
    alone = replace(FIXED, ranks=1, rows=(2, 2))
    with pytest.warns(transpiler.TranspileWarning, match="one micro-batch"):
        assert_matches(alone, [train(alone, 0)])


def test_a_gradient_can_be_fetched():
    found = []
    for distribute in (lambda o: o, lambda o: transpiler.PipelineOptimizer(o, accumulate_steps=3)):
        paddle.enable_static()
        paddle.seed(1)
        main, startup = paddle.static.Program(), paddle.static.Program()
        with paddle.static.program_guard(main, startup):
            _, params_grads = distribute(paddle.optimizer.SGD(0.1)).minimize(m.chain())
        executor = paddle.static.Executor()
        with paddle.static.scope_guard(paddle.static.Scope()):
            executor.run(startup)
            feed = m.vectors(np.random.default_rng(0), 7, 0)
            found.append(executor.run(main, feed, [gradient for _, gradient in params_grads]))
    for expected, gradient in zip(*found):
        np.testing.assert_allclose(gradient, expected, 1e-4, 1e-7)


def test_for_test_refuses_a_missing_input_that_it_needs():
    with started(replace(WATCHED, ranks=1), 0) as run:
        feed = {"x": WATCHED.feed(0)["x"]}
        with pytest.raises(transpiler.TranspileError, match="no `y`"):
            run.executor.run(transpiler.for_test(run.main), feed, [run.values["loss"]])
