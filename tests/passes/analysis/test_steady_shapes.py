"""Which cuts carry shapes that only the inputs' shapes decide."""

import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from paddle.static import data

from tests.support import models as m
from tests.support.harness import Case
from tests.support.programs import compile_case

# From a hidden value of [rows, tokens, 8] and the tokens, to what crosses the cut.
STEADY = {
    "a block": lambda h, x: m.block(h),
    "flattened": lambda h, x: h.reshape([-1, m.WIDTH]),
    "shifted": lambda h, x: h[:, 1:],
    "positions": lambda h, x: h * paddle.arange(paddle.shape(x)[1]).astype("float32")[:, None],
    "sized by a shape": lambda h, x: h[:, : paddle.shape(x)[1] // 2],
    "pooled": lambda h, x: F.max_pool2d(nn.Conv2D(1, 2, 3)(h[:, None]), 2),
    "masked": lambda h, x: paddle.where((x > 3)[..., None], h, h * 0),
    "joined": lambda h, x: paddle.concat([h, h], 1),
}
BY_DATA = {
    "selected": lambda h, x: h[x > 3],
    "selected, then changed": lambda h, x: m.dense(h[x > 3]),
    "cut to the longest": lambda h, x: h[:, : x.max()],
    "unique": lambda h, x: nn.Embedding(m.VOCABULARY, m.WIDTH)(paddle.unique(x)) * h.mean(),
    "a range": lambda h, x: h[:, :1, :1] * paddle.arange(x.max()).astype("float32"),
    "a mask": lambda h, x: h[:, :, :1] * F.sequence_mask(x, dtype="float32"),
    "repeated": lambda h, x: h.repeat_interleave(x[0], 1),
    "a random length": lambda h, x: h[:, : paddle.randint(1, 4)],
    "the size of a selection": lambda h, x: h[:, : paddle.shape(paddle.nonzero(x))[0]],
}


def steady_edges(function):
    def build():
        with m.on(0):
            x = data("x", [-1, -1], "int64")
            sent = function(nn.Embedding(m.VOCABULARY, m.WIDTH)(x), x)
        with m.on(1):
            return (sent * paddle.create_parameter([1], "float32")).sum()

    return compile_case(
        Case("cut", build, m.tokens, options={"loss_reduction": "sum"})
    ).steady_edges


@pytest.mark.parametrize("name", STEADY)
def test_steady(name):
    assert steady_edges(STEADY[name]) == {(0, 1), (1, 0)}


@pytest.mark.parametrize("name", BY_DATA)
def test_sized_by_the_data(name):
    assert not steady_edges(BY_DATA[name])
