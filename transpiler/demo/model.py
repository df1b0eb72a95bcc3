"""A small GPT over bytes, marked as two stages."""

from dataclasses import dataclass
from typing import Any

import paddle
from paddle import nn

from transpiler.demo.text import CONTEXT

_BYTES, _WIDTH, _HEADS = 256, 128, 4


@dataclass(frozen=True)
class Model:
    main: Any
    startup: Any
    logits: Any
    loss: Any
    rate: Any  # the learning rate's scheduler


def build(steps: int, wrap: Any = lambda optimizer: optimizer) -> Model:
    """Seeded, and minimized by what `wrap` makes of the optimizer."""
    main, startup = paddle.static.Program(), paddle.static.Program()
    paddle.seed(0)
    with paddle.static.program_guard(main, startup), paddle.utils.unique_name.guard():
        with paddle.static.device_guard("gpu:0"):
            tokens = paddle.static.data("tokens", [-1, CONTEXT], "int64")
            hidden = _block(_embed(tokens, _BYTES) + _embed(paddle.arange(CONTEXT), CONTEXT))
        with paddle.static.device_guard("gpu:1"):
            logits = nn.Linear(_WIDTH, _BYTES)(nn.LayerNorm(_WIDTH)(_block(hidden)))
            following = paddle.static.data("following", [-1, CONTEXT, 1], "int64")
            loss = nn.functional.cross_entropy(logits, following)
        decay = paddle.optimizer.lr.CosineAnnealingDecay(4e-3, steps, eta_min=2e-4)
        rate = paddle.optimizer.lr.LinearWarmup(decay, 20, start_lr=4e-4, end_lr=4e-3)
        clip = nn.ClipGradByGlobalNorm(1.0)
        # With the default epsilon, Adam blows rounding errors in tiny gradients up to full steps.
        wrap(paddle.optimizer.AdamW(rate, epsilon=1e-5, grad_clip=clip)).minimize(loss)
    return Model(main, startup, logits, loss, rate)


def _embed(indices: Any, count: int) -> Any:
    start = paddle.ParamAttr(initializer=nn.initializer.Normal(std=0.5))
    return nn.Embedding(count, _WIDTH, weight_attr=start)(indices)


def _block(hidden: Any) -> Any:
    future = paddle.triu(paddle.full([CONTEXT, CONTEXT], -1e9), diagonal=1)
    # A smooth activation: at ReLU's kink, a rounding error flips a gradient on or off.
    layer = nn.TransformerEncoderLayer(
        _WIDTH,
        _HEADS,
        4 * _WIDTH,
        dropout=0.0,
        activation="silu",
        normalize_before=True,
        bias_attr=False,
    )
    return layer(hidden, future)
