"""A natively bfloat16 parameter of a static graph."""

from pathlib import Path

import numpy as np
import paddle
import pytest

import transpiler
from tests.support import scripting

ONES = {"x": np.ones((4, 4), "float32")}
WITHOUT_MASTERS = Path(__file__).parents[1] / "checkpoint/version_1_bfloat16"


def built(dtype, optimizer, start=0.5):
    initializer = paddle.nn.initializer.Constant(start)
    weight = paddle.pir.core.create_parameter(dtype, [4, 4], "w", initializer=initializer)
    loss = paddle.matmul(paddle.static.data("x", [-1, 4]), weight.astype("float32")).square().mean()
    optimizer.minimize(loss)
    scripting.start()


def value_of(name):
    return np.array(paddle.static.global_scope().find_var(name).get_tensor())


@pytest.mark.parametrize("kind", ["SGD", "Momentum", "AdamW"])
def test_steps_too_small_for_16_bits_add_up(kind):
    found = []
    for dtype, name in [("float32", "w"), ("bfloat16", "w_fp32_master_0")]:
        with scripting.fresh_programs() as (main, _):
            optimizer = getattr(paddle.optimizer, kind)(1e-4)
            built(dtype, optimizer if name == "w" else scripting.pipelined(optimizer))
            for _ in range(3):
                scripting.run(main, ONES)
            found.append(value_of(name) - 0.5)
    assert np.all(found[0] < -2e-4)
    np.testing.assert_allclose(found[1], found[0], 0.01)


def test_a_checkpoint_without_masters_opens():
    """Its weights are 0.5, and so their gradients are 1."""
    with scripting.fresh_programs() as (main, _):
        built("bfloat16", scripting.pipelined(), start=2.0)
        assert transpiler.load_checkpoint(WITHOUT_MASTERS, main).step == 1
        np.testing.assert_allclose(value_of("w_fp32_master_0"), 0.5)
        scripting.run(main, ONES)
        np.testing.assert_allclose(value_of("w_fp32_master_0"), 0.4, 1e-6)
