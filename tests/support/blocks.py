"""Transformer blocks in the spellings that libraries use, for tensor parallelism to find."""

from functools import partial

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

WIDTH, SIZE = 16, 4


def separate(block, x):
    rows, length, _ = x.shape
    return [
        each(x).reshape([rows, length, each.weight.shape[1] // SIZE, SIZE]) for each in block.qkv
    ]


def sliced(block, x):
    z, q, k = block.qkv[0](x), block.heads * SIZE, block.keys * SIZE
    pieces = z[..., :q], z[..., q : q + k], z[..., q + k :]
    return [each.reshape([0, 0, each.shape[-1] // SIZE, SIZE]) for each in pieces]


def sections(block, x):
    v, q, k = block.qkv[0](x).split([n * SIZE for n in (block.keys, block.heads, block.keys)], -1)
    return [each.reshape([0, 0, each.shape[-1] // SIZE, SIZE]) for each in (q, k, v)]


def interleaved(block, x):
    """The queries of each key head lie before it."""
    group = block.heads // block.keys
    z = block.qkv[0](x).reshape([0, 0, block.keys, group + 2, SIZE])
    return z[:, :, :, :group].flatten(2, 3), z[:, :, :, group], z[:, :, :, group + 1]


def expanded(x, group):
    rows, length, keys, size = x.shape
    wide = x.unsqueeze(3).expand([rows, length, keys, group, size])
    return wide.reshape([rows, length, keys * group, size])


def tiled(x, group):
    return x.unsqueeze(3).tile([1, 1, 1, group, 1]).flatten(2, 3)


def repeated(x, group):
    return x.repeat_interleave(group, 2)


def left(x, group):
    return x  # a single key head is broadcast


def products(q, k, v):
    q, k, v = (each.transpose([0, 2, 1, 3]) for each in (q, k, v))
    mask = paddle.triu(paddle.full([q.shape[2], q.shape[2]], -1e9), 1)
    return (F.softmax(paddle.matmul(q, k, transpose_y=True) + mask) @ v).transpose([0, 2, 1, 3])


def merged_with_rows(q, k, v):
    rows, length, heads, size = q.shape
    q, k, v = (x.transpose([0, 2, 1, 3]).reshape([rows * heads, length, size]) for x in (q, k, v))
    seen = paddle.bmm(F.softmax(paddle.bmm(q, k.transpose([0, 2, 1]))), v)
    return seen.reshape([rows, heads, length, size]).transpose([0, 2, 1, 3])


def by_einsum(q, k, v):
    weights = F.softmax(paddle.einsum("bqhd,bkhd->bhqk", q, k))
    return paddle.einsum("bhqk,bkhd->bqhd", weights, v)


def fused(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def rotated(x):
    angles = paddle.arange(x.shape[1]).astype("float32")[None, :, None, None]
    turned = paddle.concat([-x[..., SIZE // 2 :], x[..., : SIZE // 2]], -1)
    return x * angles.cos() + turned * angles.sin()


class Block(nn.Layer):
    def __init__(
        self,
        project=separate,
        attend=products,
        repeat=expanded,
        heads=4,
        keys=4,
        inner=24,
        gated=False,
        norms_heads=False,
        post_norm=False,
        dropout=0.0,
    ):
        super().__init__()
        self.project, self.attend, self.repeat, self.heads, self.keys = (
            project,
            attend,
            repeat,
            heads,
            keys,
        )
        sizes = [n * SIZE for n in (heads, keys, keys)]
        self.qkv = nn.LayerList(
            nn.Linear(WIDTH, n) for n in (sizes if project is separate else [sum(sizes)])
        )
        self.out, self.gated, self.post_norm = nn.Linear(heads * SIZE, WIDTH), gated, post_norm
        self.up, self.down = nn.Linear(WIDTH, inner * (1 + gated)), nn.Linear(inner, WIDTH)
        self.norms, self.dropout = (
            nn.LayerList(nn.LayerNorm(WIDTH) for _ in range(2)),
            nn.Dropout(dropout),
        )
        self.head_norm = nn.LayerNorm(SIZE) if norms_heads else nn.Identity()

    def attention(self, x):
        q, k, v = self.project(self, x)
        q, k = rotated(self.head_norm(q)), rotated(k)
        if self.keys < self.heads:
            k, v = (self.repeat(each, self.heads // self.keys) for each in (k, v))
        return self.out(self.attend(q, k, v).flatten(2))

    def mlp(self, x):
        gate, *value = self.up(x).chunk(2, -1) if self.gated else [self.up(x)]
        return self.down(self.dropout(F.silu(gate) * value[0] if value else F.gelu(gate)))

    def forward(self, x):
        for norm, part in zip(self.norms, (self.attention, self.mlp)):
            x = norm(x + part(x)) if self.post_norm else x + self.dropout(part(norm(x)))
        return x


class Model(nn.Layer):
    def __init__(self, blocks=1, vocabulary=19, tied=True, smoothing=0.0, **block):
        super().__init__()
        self.table = nn.Embedding(vocabulary, WIDTH, padding_idx=None if tied else vocabulary - 2)
        self.blocks = nn.LayerList(Block(**block) for _ in range(blocks))
        self.norm, self.smoothing = nn.LayerNorm(WIDTH), smoothing
        self.head = None if tied else nn.Linear(WIDTH, vocabulary)

    def forward(self, tokens, labels=None):
        x = self.table(tokens)
        for block in self.blocks:
            x = block(x)
        x = self.norm(x)
        logits = self.head(x) if self.head else x @ self.table.weight.T
        if labels is None:
            return logits
        flat = logits.reshape([-1, logits.shape[-1]])
        if self.smoothing:
            return F.cross_entropy(flat, labels.flatten().clip(0), label_smoothing=self.smoothing)
        return F.cross_entropy(flat, labels.flatten())


def text(step):
    rng, (rows, length) = np.random.default_rng(step), [(8, 5), (8, 7), (6, 3)][step % 3]
    ids = rng.integers(19, size=(rows, length + 1))
    labels = np.where(np.arange(length) < rng.integers(1, length + 1, (rows, 1)), ids[:, 1:], -100)
    return {"tokens": ids[:, :-1].copy(), "labels": labels}


# An expert splits these with two allreduces each way in a block.
SPELLINGS = {
    "separate": Model,
    "untied-and-gated": partial(Model, tied=False, gated=True),
    "grouped-slices": partial(Model, project=sliced, keys=2),
    "grouped-sections": partial(Model, project=sections, keys=2, repeat=tiled, attend=fused),
    "interleaved": partial(Model, project=interleaved, keys=2, repeat=repeated),
    "one-key-expanded": partial(Model, keys=1),
    "one-key-tiled": partial(Model, keys=1, repeat=tiled),
    "one-key-repeated": partial(Model, keys=1, repeat=repeated),
    "one-key-broadcast": partial(Model, keys=1, repeat=left),
    "heads-merged-with-rows": partial(Model, attend=merged_with_rows),
    "einsum": partial(Model, attend=by_einsum),
    "norms": partial(Model, norms_heads=True, post_norm=True, inner=23),
}
# These need more.
AWKWARD = {
    "three-heads": partial(Model, heads=3, keys=3),
    "fused-with-one-key": partial(Model, project=sliced, keys=1),
    "smoothed-labels": partial(Model, smoothing=0.1, tied=False),
}
