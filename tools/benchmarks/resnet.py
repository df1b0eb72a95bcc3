"""A ResNet-18, whose batch norms need every row of the global batch."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F

import transpiler
from tools.benchmarks.workload import Workload, resident_bytes, time_steps
from transpiler import fleet

SIDE, CLASSES = 224, 1000  # as in ImageNet

Batch = tuple[np.ndarray, np.ndarray]


def _job(rows: int) -> tuple[paddle.nn.Layer, paddle.optimizer.Optimizer, Batch]:
    rng = np.random.default_rng(0)
    batch = rng.normal(size=(rows, 3, SIDE, SIDE)).astype("f"), rng.integers(CLASSES, size=rows)
    model = paddle.vision.models.resnet18(num_classes=CLASSES)
    return model, paddle.optimizer.Momentum(0.01, parameters=model.parameters()), batch


def _loss(model: paddle.nn.Layer, batch: Any) -> paddle.Tensor:
    return F.cross_entropy(model(batch[0]), batch[1])


def eager(workload: Workload, steps: int, rows: int) -> dict[str, Any]:
    idle, (model, optimizer, batch) = resident_bytes("VmRSS"), _job(rows)

    def step() -> float:
        loss = _loss(model, [paddle.to_tensor(each) for each in batch])
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return float(loss)

    return time_steps(step, steps) | {"peak": resident_bytes("VmHWM") - idle}


def ours(workload: Workload, steps: int, rows: int) -> dict[str, Any]:
    fleet.init(is_collective=True)
    idle, (model, optimizer, batch) = resident_bytes("VmRSS"), _job(rows)
    own = tuple(np.split(each, fleet.worker_num())[fleet.worker_index()] for each in batch)
    trainer = transpiler.parallelize(model, optimizer, own, loss=_loss, pipeline_degree=1)
    return time_steps(lambda: trainer.step(own), steps) | {"peak": resident_bytes("VmHWM") - idle}
