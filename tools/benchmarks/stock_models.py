"""Models that are no Llama, from Paddle's own layers: eagerly, and through `parallelize`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

import transpiler
from tools.benchmarks.workload import LEARNING_RATE, Workload, resident_bytes, time_steps

SIDE, CLASSES, PATCH = 224, 1000, 16  # as in ImageNet
WORDS, TOKENS = 30522, 128

Batch = tuple[np.ndarray, ...]
Job = tuple[nn.Layer, paddle.optimizer.Optimizer, Batch]


def _encoder(layers: int, width: int, **settings: Any) -> nn.Layer:
    layer = nn.TransformerEncoderLayer(width, width // 64, 4 * width, activation="gelu", **settings)
    return nn.TransformerEncoder(layer, layers)


class ViT(nn.Layer):
    """ViT-Ti/16."""

    def __init__(self, layers: int = 12, width: int = 192) -> None:
        super().__init__()
        self.patches = nn.Conv2D(3, width, PATCH, PATCH)
        self.first = self.create_parameter([1, 1, width])
        self.places = self.create_parameter([1, 1 + (SIDE // PATCH) ** 2, width])
        self.encoder = _encoder(layers, width, dropout=0.0, normalize_before=True)
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, CLASSES)

    def forward(self, images: Any) -> Any:
        x = self.patches(images).flatten(2).transpose([0, 2, 1])
        x = paddle.concat([self.first.expand([x.shape[0], -1, -1]), x], 1) + self.places
        return self.head(self.norm(self.encoder(x))[:, 0])


class Bert(nn.Layer):
    """BERT-Small with its dropout, as a classifier of padded texts."""

    def __init__(self, layers: int = 4, width: int = 512) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, width), nn.Embedding(512, width)
        self.norm, self.dropout = nn.LayerNorm(width), nn.Dropout(0.1)
        self.encoder = _encoder(layers, width, dropout=0.1, act_dropout=0.0)
        self.pooler, self.head = nn.Linear(width, width), nn.Linear(width, 2)

    def forward(self, tokens: Any) -> Any:
        x = self.words(tokens) + self.places(paddle.arange(tokens.shape[1]))
        mask = (tokens == 0).astype("float32").unsqueeze([1, 2]) * -1e4
        x = self.encoder(self.dropout(self.norm(x)), mask)
        return self.head(self.dropout(self.pooler(x[:, 0]).tanh()))


def _images(rows: int) -> Batch:
    rng = np.random.default_rng(0)
    return rng.normal(size=(rows, 3, SIDE, SIDE)).astype("f"), rng.integers(CLASSES, size=rows)


def _resnet(rows: int) -> Job:
    model = paddle.vision.models.resnet18(num_classes=CLASSES)
    return model, paddle.optimizer.Momentum(0.01, parameters=model.parameters()), _images(rows)


def _adamw(model: nn.Layer) -> paddle.optimizer.Optimizer:
    return paddle.optimizer.AdamW(LEARNING_RATE, parameters=model.parameters())


def _vit(rows: int) -> Job:
    return (model := ViT()), _adamw(model), _images(rows)


def _bert(rows: int) -> Job:
    model, rng = Bert(), np.random.default_rng(0)
    is_text = np.arange(TOKENS) < rng.integers(TOKENS // 2, TOKENS + 1, (rows, 1))
    batch = rng.integers(1, WORDS, (rows, TOKENS)) * is_text, rng.integers(2, size=rows)
    return model, _adamw(model), batch


JOBS: dict[str, Callable[[int], Job]] = {"ResNet-18": _resnet, "ViT": _vit, "BERT": _bert}


def _loss(model: nn.Layer, batch: Any) -> paddle.Tensor:
    return F.cross_entropy(model(batch[0]), batch[1])


def eager(workload: Workload, steps: int, name: str, rows: int) -> dict[str, Any]:
    idle, (model, optimizer, batch) = resident_bytes("VmRSS"), JOBS[name](rows)

    def step() -> float:
        loss = _loss(model, [paddle.to_tensor(each) for each in batch])
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return float(loss)

    return time_steps(step, steps) | {"peak": resident_bytes("VmHWM") - idle}


def ours(workload: Workload, steps: int, name: str, rows: int) -> dict[str, Any]:
    world = transpiler.world()
    idle, (model, optimizer, batch) = resident_bytes("VmRSS"), JOBS[name](rows)
    own = tuple(np.split(each, world.size)[world.rank] for each in batch)
    trainer = transpiler.parallelize(model, optimizer, own, loss=_loss)
    return time_steps(lambda: trainer.step(own), steps) | {"peak": resident_bytes("VmHWM") - idle}
