"""The workload's layers in Paddle, for static and dynamic graphs alike."""

from __future__ import annotations

import contextlib
from typing import Any

import paddle
import paddle.nn.functional as F
from paddle import nn

from tools.benchmarks.workload import Workload


class Block(nn.Layer):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.width, self.heads = width, heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Any) -> Any:
        size = self.width // self.heads
        parts = self.qkv(self.norm1(x)).split(3, axis=-1)
        q, k, v = (p.reshape([0, 0, self.heads, size]).transpose([0, 2, 1, 3]) for p in parts)
        attention = F.softmax(paddle.matmul(q, k, transpose_y=True) * size**-0.5)
        mixed = paddle.matmul(attention, v).transpose([0, 2, 1, 3]).reshape([0, 0, self.width])
        x = x + self.out(mixed)
        return x + self.down(F.gelu(self.up(self.norm2(x))))


def layers_of(workload: Workload) -> list[nn.Layer]:
    return [
        nn.Embedding(workload.vocabulary, workload.width),
        *(Block(workload.width, workload.heads) for _ in range(workload.layers)),
        nn.Linear(workload.width, workload.vocabulary, bias_attr=False),
    ]


def static_loss(workload: Workload, stages: int | None) -> tuple[Any, list[Any]]:
    """The loss and each block's output, with the blocks marked evenly unless `stages` is None."""
    h, outputs = paddle.static.data("x", [-1, workload.tokens], "int64"), []
    for index, layer in enumerate(layers_of(workload), -1):
        block = min(max(index, 0), workload.layers - 1)
        mark = stages and paddle.static.device_guard(f"gpu:{block * stages // workload.layers}")
        with mark or contextlib.nullcontext():
            h = layer(h)
        outputs += [h] if isinstance(layer, Block) else []
    return F.cross_entropy(h, paddle.static.data("y", [-1, workload.tokens], "int64")), outputs
