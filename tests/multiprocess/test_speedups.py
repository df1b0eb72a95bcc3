"""The faster kernels learn what Paddle's own do, at sizes where they take over."""

import paddle
import pytest
from paddle import nn

from tests.support import models as m
from tests.support.harness import Case, assert_matches, started
from transpiler.runtime.pipeline import Pipeline

WIDE = 128


def wide_model():
    with m.on(0):
        h = nn.Embedding(m.VOCABULARY, WIDE)(paddle.static.data("x", [-1, -1], "int64"))
        h = m.block(h)
        h = h + h * nn.Layer().create_parameter([WIDE])
    with m.on(1):
        h = nn.LayerNorm(WIDE)(m.block(h).reshape([-1, WIDE]))
        labels = paddle.static.data("y", [-1, -1], "int64").reshape([-1])
        return nn.functional.cross_entropy(nn.Linear(WIDE, m.VOCABULARY)(h), labels)


def llama_like():
    """Its lengths are free, and it has each op that lowering builds from other kernels."""
    with m.on(0):
        h = nn.Embedding(m.VOCABULARY, 16)(paddle.static.data("x", [-1, -1], "int64"))
        h = h * paddle.rsqrt((h**2).mean(-1, keepdim=True) + 1e-6)
        keys = nn.Linear(16, 8)(h).reshape([0, 0, 2, 1, 4]).tile([1, 1, 1, 2, 1])
    with m.on(1):
        q, k = nn.Linear(16, 16)(h).reshape([0, 0, 4, 4]), keys.reshape([0, 0, 4, 4])
        turns = paddle.arange(paddle.shape(h)[1]).astype("float32").tile([4, 1]).t()[None, :, None]
        first, second = q.split(2, -1)
        q = q * turns.cos() + paddle.concat([-second, first], -1) * turns.sin()
        q, k = (each.transpose([0, 2, 1, 3]) for each in (q, k))
        seen = paddle.tril(paddle.matmul(q, k, transpose_y=True).tanh()) @ k
        logits = nn.Linear(16, m.VOCABULARY)(seen.transpose([0, 2, 1, 3]).flatten(2).tanh().pow(3))
        return nn.functional.cross_entropy(logits, paddle.static.data("y", [-1, -1], "int64"))


def adam():
    return paddle.optimizer.Adam(0.01, beta1=0.8, epsilon=1e-3)


CASES = [
    Case("sgd", wide_model, m.tokens),
    Case("adam", wide_model, m.tokens, optimizer=adam, schedule="ZBH1"),
    Case("llama", llama_like, m.tokens, schedule="ZBH1", strategy={"recompute": True}),
    Case("adamw", wide_model, m.tokens, optimizer=m.adamw_recipe, strategy={"recompute": True}),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_matches_one_process(case, trained):
    assert_matches(case, trained(case), tolerance=2e-4)


def test_the_cases_do_use_the_faster_kernels():
    with started(CASES[-1], rank=0) as run:
        types = {op.type for op in Pipeline.find(run.main).program.ops}
    assert {"linear", "bias_gradient", "fast_adam"} <= types
    assert {"fast_layer_norm_grad", "fast_gain_grad"} <= types
    assert "layer_norm_grad" not in types
