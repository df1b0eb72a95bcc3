"""In a program that is not transpiled, a write gets its eager gradient and keeps its values."""

import numpy as np
import paddle
import pytest
from paddle import static

from tests.support.scripting import fresh_programs, run
from tests.support.writes import REPEATABLE, WRITES, assigned_then_written

X = np.random.default_rng(0).normal(size=(5, 4)).astype("float32")


def forward(write, x):
    written = write(x * 2)
    return (written * written.sin()).sum(), written


def eagerly(function):
    paddle.disable_static()
    x = paddle.to_tensor(X, stop_gradient=False)
    loss, written = function(x)
    return [each.numpy() for each in (loss, written, *paddle.grad(loss, x))]


def assert_same(found, expected):
    for got, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(got, wanted, 1e-4, 1e-5)


@pytest.mark.parametrize(
    ("write", "gradients"), [*((each, 1) for each in WRITES), *((each, 2) for each in REPEATABLE)]
)
def test_paddles_threads_read_a_tensor_after_its_last_write(write, gradients):
    loss, written, gradient = eagerly(lambda x: forward(write, x))
    with fresh_programs() as (main, _):
        x = static.data("x", [-1, 4])
        x.stop_gradient = False
        values = forward(write, x)
        found = [static.gradients(values[0], x)[0] for _ in range(gradients)]
        fetches, executor = [*values, values[1] + 1, *found], static.Executor(paddle.CPUPlace())
        for _ in range(50):  # the ops race
            fetched = executor.run(main, {"x": X}, fetches)
            assert_same(fetched, [loss, written, written + 1, *[gradient] * gradients])


def test_a_gradient_that_paddle_refuses_leaves_the_values_alone():
    expected = eagerly(lambda x: forward(assigned_then_written, x))
    with fresh_programs() as (main, _):
        x = static.data("x", [-1, 4])
        x.stop_gradient = False
        loss, written = forward(assigned_then_written, x)
        (gradient,) = static.gradients(loss, x)
        with pytest.raises(ValueError, match="set_value_with_tensor_grad' has no grad op"):
            static.gradients(loss, x)
        assert_same(run(main, {"x": X}, [loss, written, gradient]), expected)


@pytest.mark.parametrize("write", WRITES)
def test_to_static_has_the_eager_gradient(write):
    def function(x):
        return forward(write, x)

    assert_same(eagerly(paddle.jit.to_static(function, full_graph=True)), eagerly(function))
