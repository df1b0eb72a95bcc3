"""Models and runs for the tests of checkpoints and weights."""

import contextlib

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.optimizer import lr

from tests.support import models
from tests.support.harness import Case, started


def tied():
    return models.language_model(2, tied=True)


def noisy():
    """Dropout and batch norm, on two stages."""
    with models.on(0):
        h = F.dropout(nn.BatchNorm1D(models.WIDTH)(models.dense(models.features())), 0.3)
    with models.on(1):
        return models.classify(F.dropout(models.dense(h), 0.3))


def adamw():
    rate = lr.LinearWarmup(lr.StepDecay(0.02, step_size=1, gamma=0.7), 1, 0.01, 0.02)
    return paddle.optimizer.AdamW(rate, epsilon=1e-3, weight_decay=0.1)


def case(build=models.chain, data=models.vectors, optimizer=adamw, **settings):
    """By default, both stages in one process."""
    settings = {"ranks": 1, "micro_batches": 2, "rows": (8,) * 6, **settings}
    return Case("case", build, data, optimizer=optimizer, **settings)


@contextlib.contextmanager
def after(steps, of, rank=0):
    """A run that has taken some steps. With rank=None it is plain Paddle."""
    with started(of, rank) as run:
        for step in range(steps):
            run.step(step)
        yield run


def scope_of():
    """Copies of all tensors in the current scope."""
    scope = paddle.static.global_scope()
    found = {name: scope.find_var(name).get_tensor() for name in scope.local_var_names()}
    return {name: np.array(tensor) for name, tensor in found.items() if tensor._is_initialized()}


def assert_equal(actual, expected):
    assert actual.keys() == expected.keys() and expected
    for name in expected:
        assert actual[name].dtype == expected[name].dtype, name
        np.testing.assert_array_equal(actual[name], expected[name], err_msg=name)


def assert_close(actual, expected, tolerance=2e-5):
    assert actual.keys() == expected.keys() and expected
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], 0, tolerance, err_msg=name)
