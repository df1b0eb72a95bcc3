"""Trains a small transformer on each axis, and in plain Paddle on this rank's device alone."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

from transpiler.checkpoint.weights import state_dict
from transpiler.devices import accelerator
from transpiler.parallelizing import parallelize
from transpiler.runtime.reports import layout
from transpiler.selftest.collectives import Check

_WIDTH, _HEAD, _VOCABULARY, _STEPS = 64, 16, 64, 3
# Of the distance that the weights move. A GPU's float32 products keep only 10 bits by default.
_IN_32_BITS, _IN_16_BITS = 5e-3, 5e-2
_O2 = {"amp": True, "amp_configs": {"use_pure_fp16": True, "use_pure_bf16": True}}


class _Block(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.LayerNorm(_WIDTH), nn.LayerNorm(_WIDTH)
        self.qkv, self.out = nn.Linear(_WIDTH, 3 * _WIDTH), nn.Linear(_WIDTH, _WIDTH)
        self.up, self.down = nn.Linear(_WIDTH, 2 * _WIDTH), nn.Linear(2 * _WIDTH, _WIDTH)

    def forward(self, x: Any) -> Any:
        q, k, v = self.qkv(self.first(x)).reshape([0, 0, -1, 3 * _HEAD]).split(3, -1)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).flatten(2))
        return x + self.down(F.gelu(self.up(self.second(x))))


class _Transformer(nn.Layer):
    def __init__(self, blocks: int) -> None:
        super().__init__()
        self.table = nn.Embedding(_VOCABULARY, _WIDTH)
        self.blocks = nn.Sequential(*(_Block() for _ in range(blocks)))

    def forward(self, tokens: Any, labels: Any) -> Any:
        x = self.blocks(self.table(tokens))
        return F.cross_entropy(paddle.matmul(x, self.table.weight, transpose_y=True), labels)


def _built(blocks: int) -> tuple[Any, Any]:
    paddle.seed(0)
    model, clip = _Transformer(blocks), nn.ClipGradByGlobalNorm(1.0)
    return model, paddle.optimizer.Momentum(0.05, parameters=model.parameters(), grad_clip=clip)


def _batch(step: int, rows: int) -> tuple[np.ndarray, np.ndarray]:
    text = np.random.default_rng(step).integers(_VOCABULARY, size=(rows, 17 + step))
    return text[:, :-1], text[:, 1:]


def _flat(weights: dict[str, Any]) -> np.ndarray:
    return np.concatenate([np.asarray(weights[key]).ravel() for key in sorted(weights)])


def _difference(size: int, stages: int, **options: Any) -> float:
    blocks, rows = max(stages, 2), 4 * size + 1
    plain, optimizer = _built(blocks)
    before = _flat(plain.state_dict())
    for step in range(_STEPS):
        plain(*map(paddle.to_tensor, _batch(step, rows))).backward()
        optimizer.step()
        optimizer.clear_grad()
    trainer = parallelize(
        *_built(blocks), _batch(0, rows), pipeline_degree=stages, accumulate_steps=4, **options
    )
    replica, _, replicas = layout(trainer)
    for step in range(_STEPS):
        trainer.step([each[replica::replicas] for each in _batch(step, rows)])
    found, wanted = _flat(state_dict(trainer)), _flat(plain.state_dict())
    return float(np.linalg.norm(found - wanted) / np.linalg.norm(wanted - before))


def checks(size: int) -> Iterator[tuple[str, Check, float]]:
    """With the difference that each may have. The ranks that are left over are replicas."""
    train = partial(_difference, size)
    yield "stages", partial(train, size), _IN_32_BITS
    if size > 1:
        yield "stages, zero bubble", partial(train, size, schedule_mode="ZBH1"), _IN_32_BITS
        yield "replicas", partial(train, 1), _IN_32_BITS
        yield "replicas, sharded", partial(train, 1, sharding=True), _IN_32_BITS
        lean = {"sharding": True, "sharding_configs": {"stage": 3, "offload": True}}
        yield "replicas, stage 3 and offload", partial(train, 1, **lean), _IN_32_BITS
    if not size % 2:
        yield "context ranks", partial(train, 1, context_degree=2), _IN_32_BITS
        yield "tensor ranks", partial(train, 1, tensor_degree=2), _IN_32_BITS
    stages, parts = (2, 2) if not size % 4 else (size, 1)
    together = partial(train, stages, tensor_degree=parts, sharding=True, recompute=True)
    yield "all together, recomputing", together, _IN_32_BITS
    if "bfloat16" in accelerator().dtypes:
        yield "all together, in bfloat16", partial(together, **_O2), _IN_16_BITS
