"""Which calls of attention become a device's flash kernel. The simulated device runs the result."""

import paddle
import paddle.nn.functional as F
import pytest
from paddle.static import data

from passes.settings import AmpConfigs
from tests.support.scripting import fresh_programs
from transpiler.frontend import fused_attention
from transpiler.frontend.amp_lists import AmpLists

attend = F.scaled_dot_product_attention


def learnt_mask():
    return paddle.create_parameter([4, 4], "float32")


# From two inputs of [rows, tokens, 2, 8], whose numbers of tokens are unknown, and a known one.
FUSED = {
    "to itself": lambda x, y, known: attend(x, x * 2, x, is_causal=True),
    "to another": lambda x, y, known: attend(x, y, y),
    "with dropout": lambda x, y, known: attend(known, known, known, dropout_p=0.25),
}
LEFT = {
    "causal, to another": lambda x, y, known: attend(x, y, y, is_causal=True),
    "causal, to fewer": lambda x, y, known: attend(known, *[known[:, :2]] * 2, is_causal=True),
    "an odd head": lambda x, y, known: attend(*[known[..., :6]] * 3),
    "a mask that learns": lambda x, y, known: attend(known, known, known, learnt_mask()),
}


@pytest.fixture
def fuse(monkeypatch):
    """Paddle builds no op that the CPU has no kernel for, so a copy stands in."""

    def fuse(build):
        def flash(call, dtype):
            calls.append((call.causal, call.dropout))
            return paddle.assign(call.q)

        monkeypatch.setattr(fused_attention, "_has_flash", lambda dtype: True)
        monkeypatch.setattr(fused_attention, "_flash", flash)
        calls, sizes = [], {"x": -1, "y": -1, "known": 4}
        loss = build(*(data(name, [-1, tokens, 2, 8]) for name, tokens in sizes.items())).mean()
        fused_attention.fuse_attention(loss.block.program, AmpLists.of(AmpConfigs()))
        return calls, {op.name().removeprefix("pd_op.") for op in loss.block.ops}

    with fresh_programs():
        yield fuse


@pytest.mark.parametrize("name", FUSED)
def test_the_kernel_takes_the_calls_place_and_settings(name, fuse):
    calls, types = fuse(FUSED[name])
    assert calls == [(name == "to itself", 0.25 * (name == "with dropout"))]
    assert not types & {"matmul", "softmax"}


@pytest.mark.parametrize("name", LEFT)
def test_a_call_that_the_kernel_would_change_is_left(name, fuse):
    calls, types = fuse(LEFT[name])
    assert not calls and "matmul" in types
