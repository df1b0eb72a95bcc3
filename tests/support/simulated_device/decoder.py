"""A small Llama, written as libraries write it for CUDA, and in ops that the CPU has."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.incubate.nn import functional as fused
from paddle.nn.functional.flash_attention import flashmask_attention

WIDTH, HEADS, SIZE, VOCABULARY = 32, 4, 8, 32


def single_ops(q, k, v, hidden_from):
    places = paddle.arange(q.shape[1]).reshape([-1, 1])
    is_seen = (places >= places.T) & (places < hidden_from.transpose([0, 1, 3, 2]).astype("int64"))
    q, k, v = (x.transpose([0, 2, 1, 3]) for x in (q, k, v))
    scores = paddle.matmul(q, k, transpose_y=True) * SIZE**-0.5
    scores = scores + (is_seen.astype(scores.dtype) - 1) * 1e4
    return paddle.matmul(F.softmax(scores), v).transpose([0, 2, 1, 3])


def dense_mask(q, k, v, hidden_from):
    places = paddle.arange(q.shape[1]).reshape([-1, 1])
    is_seen = (places >= places.T) & (places < hidden_from.transpose([0, 1, 3, 2]).astype("int64"))
    return F.scaled_dot_product_attention(q, k, v, (is_seen.astype(q.dtype) - 1) * 1e4)


def sparse_mask(q, k, v, hidden_from):
    return flashmask_attention(q, k, v, hidden_from, causal=True)


def causal(q, k, v, hidden_from):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


class Norm(nn.Layer):
    def __init__(self, is_fused):
        super().__init__()
        self.is_fused = is_fused
        self.weight = self.create_parameter([WIDTH], default_initializer=nn.initializer.Constant(1))

    def forward(self, x):
        if self.is_fused:
            return fused.fused_rms_norm_ext(x, self.weight, 1e-5)[0]
        return x * paddle.rsqrt(x.square().mean(-1, keepdim=True) + 1e-5) * self.weight


class Block(nn.Layer):
    def __init__(self, attend, is_fused):
        super().__init__()
        self.attend, self.first, self.second = attend, Norm(is_fused), Norm(is_fused)
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, None, False) for _ in "qkvo")
        self.gate_up, self.down = (
            nn.Linear(WIDTH, 96, None, False),
            nn.Linear(48, WIDTH, None, False),
        )

    def forward(self, x, hidden_from):
        rows, length, _ = x.shape
        normed = self.first(x)
        heads = [
            each(normed).reshape([rows, length, -1, SIZE]) for each in (self.q, self.k, self.v)
        ]
        x = x + self.o(self.attend(*heads, hidden_from).reshape([rows, length, -1]))
        return x + self.down(F.swiglu(self.gate_up(self.second(x))))


class Decoder(nn.Layer):
    def __init__(self, attend=sparse_mask, is_fused=True):
        super().__init__()
        self.table, self.norm = nn.Embedding(VOCABULARY, WIDTH), Norm(is_fused)
        self.blocks = nn.LayerList([Block(attend, is_fused) for _ in range(2)])
        self.head = nn.Linear(WIDTH, VOCABULARY, None, False)

    def forward(self, tokens, hidden_from, labels):
        x = self.table(tokens)
        for block in self.blocks:
            x = block(x, hidden_from)
        return F.cross_entropy(self.head(self.norm(x)).astype("float32"), labels)


def packed(step, rows=8, length=6):
    """Each row has two texts, and the second does not see the first."""
    rng = np.random.default_rng(step)
    text, starts = rng.integers(VOCABULARY, size=(rows, length + 1)), rng.integers(1, 4, (rows, 1))
    hidden_from = np.where(np.arange(length) < starts, starts, length).astype("int32")
    return text[:, :-1].copy(), hidden_from[:, None, :, None], text[:, 1:].copy()
