"""Paddle's CPU kernel of a reduced `nll_loss` writes past its result, at each ignored label."""

import numpy as np
import paddle

from tests.support.jobs import run_ok
from transpiler import PipelineOptimizer

CLASSES, ROWS = 3, 4000


def train(reduction, weighted, *places):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(ROWS, CLASSES, *places)).astype("float32")
    y = rng.choice([-100, 0, 1, 2], size=(ROWS, *places))
    weights = np.array([1, 2, 5] if weighted else [1, 1, 1], "float32")
    with paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()):
        ones = paddle.nn.initializer.Constant(1.0)
        gain = paddle.create_parameter([1], "float32", default_initializer=ones)
        loss = paddle.nn.functional.nll_loss(
            paddle.static.data("x", [-1, *x.shape[1:]]) * gain,
            paddle.static.data("y", [-1, *places], "int64"),
            paddle.assign(weights) if weighted else None,
            reduction=reduction,
        )
        PipelineOptimizer(paddle.optimizer.SGD(1e-3), accumulate_steps=2).minimize(loss)
        executor = paddle.static.Executor()
        executor.run(paddle.static.default_startup_program())
        found = [executor.run(feed={"x": x, "y": y}, fetch_list=[loss])[0] for _ in range(3)]
    each = weights[y.clip(0)] * (y >= 0)
    total = -(np.take_along_axis(x, y.clip(0)[:, None], 1)[:, 0] * each).sum()
    slope = total / each.sum() if reduction == "mean" else total
    np.testing.assert_allclose(found, [slope * (1 - 1e-3 * slope * n) for n in range(3)], 1e-3)


def test_nll_loss_trains_with_many_ignored_labels(tmp_path):
    run_ok([__file__], 1, tmp_path, timeout=60)


if __name__ == "__main__":
    paddle.enable_static()
    train("mean", False)
    train("mean", True)
    train("sum", True)
    train("mean", True, 2, 2)
