"""The Llama workload in Paddle, written plainly and not for speed."""

from __future__ import annotations

from typing import Any

import paddle
import paddle.nn.functional as F
from paddle import nn

from tools.benchmarks.workload import Workload


def _linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias_attr=False)


class RMSNorm(nn.Layer):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain = self.create_parameter([width], default_initializer=nn.initializer.Constant(1))

    def forward(self, x: Any) -> Any:
        return x * paddle.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.gain


class Block(nn.Layer):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        width, inner = workload.width, workload.gated_width
        self.heads, self.key_heads = workload.heads, workload.key_heads
        self.width, self.size = width, width // workload.heads
        self.norm1, self.norm2 = RMSNorm(width), RMSNorm(width)
        self.q, self.out = _linear(width, width), _linear(width, width)
        self.k, self.v = (_linear(width, self.key_heads * self.size) for _ in range(2))
        self.gate, self.up = _linear(width, inner), _linear(width, inner)
        self.down = _linear(inner, width)

    def forward(self, x: Any) -> Any:
        size, half, z = self.size, self.size // 2, self.norm1(x)
        rates = 1e4 ** (-paddle.arange(0, size, 2).astype("float32") / size)
        turns = paddle.arange(x.shape[1]).astype("float32")[:, None] * rates[None]
        turns = paddle.concat([turns, turns], -1)[None, :, None]

        def rotated(a: Any) -> Any:
            return (
                a * turns.cos() + paddle.concat([-a[..., half:], a[..., :half]], -1) * turns.sin()
            )

        def repeated(a: Any) -> Any:
            group = [1, 1, 1, self.heads // self.key_heads, 1]
            return a.unsqueeze(3).tile(group).reshape([0, 0, self.heads, size])

        q = rotated(self.q(z).reshape([0, 0, self.heads, size]))
        k = rotated(self.k(z).reshape([0, 0, self.key_heads, size]))
        v = self.v(z).reshape([0, 0, self.key_heads, size])
        seen = F.scaled_dot_product_attention(q, repeated(k), repeated(v), is_causal=True)
        x = x + self.out(seen.reshape([0, 0, self.width]))
        z = self.norm2(x)
        return x + self.down(F.silu(self.gate(z)) * self.up(z))


class Llama(nn.Sequential):
    def __init__(self, workload: Workload) -> None:
        width, vocabulary = workload.width, workload.vocabulary
        blocks = (Block(workload) for _ in range(workload.layers))
        table, head = nn.Embedding(vocabulary, width), _linear(width, vocabulary)
        super().__init__(table, *blocks, RMSNorm(width), head)

    def forward(self, tokens: Any, labels: Any) -> Any:
        return F.cross_entropy(super().forward(tokens), labels)
