"""What a step says when its feed is too small, or one of its kernels fails."""

import warnings

import paddle
import pytest

from tests.support import models
from tests.support.scripting import batch, fresh_programs, pipelined, run, start, strategy_with
from transpiler import TranspileWarning
from transpiler.bindings.executor import flags_set


@pytest.fixture
def main():
    with fresh_programs() as (main, _):
        yield main


def test_a_forward_error_keeps_its_type_and_gains_its_place(main):
    pipelined().minimize(models.chain(3))
    start()
    feed = batch()
    feed["y"][-1] = 99
    with pytest.raises(
        IndexError, match=r"^In F of stage 2, micro-batch 1, at tests/support/models.py:\d+: .*99"
    ):
        run(main, feed)


def test_a_gradients_error_has_the_line_of_its_forward_op(main):
    root = paddle.sqrt(models.trunk(2) * 0)
    line = test_a_gradients_error_has_the_line_of_its_forward_op.__code__.co_firstlineno + 1
    pipelined().minimize(root.mean())
    start()
    place = f"^In BW of stage 1, micro-batch 0, at .*test_step_errors.py:{line}: .*NAN or INF"
    with flags_set({"FLAGS_check_nan_inf": True}), pytest.raises(RuntimeError, match=place):
        run(main, {"x": batch()["x"]})


@pytest.mark.parametrize(
    ("size", "rows", "warns"), [(2, [2, 2], True), (1, [1], True), (2, [16, 2], False)]
)
def test_a_first_feed_of_one_micro_batch_gets_one_warning(size, rows, warns, main):
    configs = {"micro_batch_size": size, "accumulate_steps": 8}
    pipelined(strategy=strategy_with(pipeline_configs=configs)).minimize(models.chain())
    start()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for count in rows:
            run(main, batch(rows=count))
    messages = [str(each.message) for each in caught if each.category is TranspileWarning]
    assert [f"= {8 * size} rows" in message for message in messages] == [True] * warns
