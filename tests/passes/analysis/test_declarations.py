"""What a user can tell the batch analysis, and what it says where it cannot know."""

import math
import re

import numpy as np
import paddle
import pytest
from paddle.static import data

from passes.ops import Dims, rule
from passes.ops.registry import RULES
from tests.support import models as m
from tests.support.scripting import assert_trained_on, batch, fresh_programs, run, sgd, start
from transpiler import PipelineOptimizer, TranspileError, layout

pytestmark = pytest.mark.filterwarnings("error::transpiler.TranspileWarning")


@pytest.fixture(autouse=True)
def main():
    with fresh_programs() as (main, _):
        yield main


def minimize(loss, **options):
    PipelineOptimizer(sgd(), accumulate_steps=3, **options).minimize(loss)


def assert_exact(main, build, feed, **options):
    minimize(build(), **options)
    start()
    run(main, feed)
    assert_trained_on(main, [feed], build)


@pytest.fixture
def no_rule(monkeypatch):
    """`erf` stands in for a custom op. Its rule comes back after the test."""
    monkeypatch.delitem(RULES, "erf")


def with_erf():
    return m.classify(paddle.erf(m.trunk()))


def test_an_op_without_a_rule_is_exact_and_logged_with_the_ways_out(no_rule, main, caplog):
    assert_exact(main, with_erf, batch(rows=7))
    (message,) = caplog.messages
    pattern = (
        r"`erf` at \S*test_declarations.py:\d+ has no rule.*passes.ops.rule.*whole_batch=False"
    )
    assert re.match(pattern, message)


def test_a_declared_rule_keeps_it_pipelined(no_rule, main):
    rule("erf")(lambda op, types: Dims.parse("b d -> b d"))
    assert_exact(main, with_erf, batch(rows=7))
    assert layout(main).whole_batch == []


def test_a_declared_rule_can_say_that_rows_mix(no_rule, caplog):
    rule("erf")(lambda op, types: Dims.elementwise(op, types).whole(0))
    minimize(with_erf())
    assert re.search(r"`erf` at \S+ works along the dimension that has the rows", caplog.text)


def test_a_rule_that_does_not_fit_is_not_trusted(no_rule, caplog):
    rule("erf")(lambda op, types: Dims.parse("b t d -> b t d"))
    minimize(with_erf())
    assert re.search(r"`erf` at \S+ has no rule", caplog.text)


def test_no_rule_is_needed_off_the_rows_or_for_a_fetch(no_rule, main):
    h = m.trunk()
    fetched = paddle.erf(h)
    minimize(m.classify(h * paddle.erf(paddle.create_parameter([m.WIDTH], "float32"))))
    start()
    found, given = run(main, batch(rows=7), [fetched, h])
    np.testing.assert_allclose(found, np.vectorize(math.erf)(given), 1e-5)


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"z": 0}, r"batch_axes has 'z', but the inputs are \['x', 'y'\]"),
        ({"x": 2}, r"batch_axes gives `x` axis 2, but it is float32"),
        ({"x": -3}, r"batch_axes gives `x` axis -3"),
        ({"x": "rows"}, "batch_axes"),
        ({"x": True}, "batch_axes"),
        ([1], "batch_axes"),
    ],
    ids=str,
)
def test_batch_axes_that_do_not_fit_are_refused(axes, message):
    with pytest.raises(TranspileError, match=message):
        minimize(m.chain(), batch_axes=axes)


def by_columns():
    return m.classify(m.dense(data("x", [m.WIDTH, -1]).T))


def test_batch_axes_count_from_the_end_too(main):
    feed = batch(rows=7)
    assert_exact(main, by_columns, {**feed, "x": feed["x"].T}, batch_axes={"x": -1})


def test_inputs_whose_rows_disagree_are_refused_with_the_way_out(main):
    minimize(m.classify(m.trunk() * data("gains", [-1])))
    start()
    with pytest.raises(TranspileError, match=r"(?s)gains.*give batch_axes"):
        run(main, {**batch(rows=7), "gains": np.ones(m.WIDTH, "float32")})


def two_rows():
    return m.dense(data("x", [2, m.WIDTH]))


def all_pairs(h):
    return paddle.matmul(h, h, transpose_y=True).reshape([4]).exp().mean()


def test_a_sum_over_the_declared_rows_is_refused():
    with pytest.raises(TranspileError, match=r"test_declarations.py:\d+: .* divided by 2.*mean"):
        minimize(two_rows().sum() / 2)


@pytest.mark.parametrize(
    ("options", "divisor"),
    [({"loss_reduction": "sum"}, 2), ({"loss_reduction": "mean"}, 6), ({"whole_batch": False}, 6)],
    ids=str,
)
def test_the_user_may_say_what_it_stands_for(options, divisor, main):
    h = two_rows()
    minimize(loss := h.sum() / 2, **options)
    start()
    found, rows = run(main, {"x": batch(rows=6)["x"]}, [loss, h])
    assert found == pytest.approx(rows.sum() / divisor, rel=1e-5)


def test_an_op_with_the_declared_rows_built_in_is_refused():
    with pytest.raises(TranspileError, match=r"test_declarations.py:\d+: .*`reshape`.*as -1"):
        minimize(all_pairs(two_rows()))


def test_such_a_fetch_is_refused_when_it_is_fetched_and_training_goes_on(main):
    h = two_rows()
    metric, feed = all_pairs(h), {"x": batch(rows=6)["x"]}
    minimize(h.mean())
    start()
    with pytest.raises(TranspileError, match=r"py:\d+: The fetch of .*`reshape`.*as -1"):
        run(main, feed, [metric])
    run(main, feed)
    assert_trained_on(main, [feed], lambda: two_rows().mean())


def test_under_gradient_accumulation_it_is_the_mean_of_the_micro_batches(main):
    h = two_rows()
    metric = all_pairs(h)
    minimize(h.mean(), whole_batch=False)
    start()
    found, rows = run(main, {"x": batch(rows=6)["x"]}, [metric, h])
    assert found == pytest.approx(np.mean([np.exp(a @ a.T) for a in np.split(rows, 3)]), rel=1e-5)
