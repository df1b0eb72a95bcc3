"""A Llama whose MLPs are mixtures of experts, with the loop that `transformers` has."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

import transpiler
from examples.llama import MLP, Config, Llama, linear
from tools.benchmarks.pipeline_layer import prepare_for_gloo
from tools.benchmarks.workload import LEARNING_RATE, Workload, resident_bytes, time_steps


class Listed(nn.LayerList):
    def __init__(self, config: Config, count: int) -> None:
        super().__init__(MLP(config) for _ in range(count))

    def forward(self, number: Any, x: Any) -> Any:
        return self[int(number)](x)


class Stacked(nn.Layer):
    def __init__(self, config: Config, count: int) -> None:
        super().__init__()
        width, inner = config.hidden_size, config.intermediate_size
        self.gate_up_proj = self.create_parameter([count, width, 2 * inner])
        self.down_proj = self.create_parameter([count, inner, width])

    def forward(self, number: Any, x: Any) -> Any:
        gate, up = (x @ self.gate_up_proj[number]).chunk(2, -1)
        return (F.silu(gate) * up) @ self.down_proj[number]


class Mixture(nn.Layer):
    def __init__(self, config: Config, count: int, top: int, stacked: bool) -> None:
        super().__init__()
        self.gate, self.count, self.top = linear(config.hidden_size, count), count, top
        self.experts = (Stacked if stacked else Listed)(config, count)

    def forward(self, x: Any) -> Any:
        tokens = x.reshape([-1, x.shape[-1]])
        gates, chosen = F.softmax(self.gate(tokens)).topk(self.top)
        gates, out = gates / gates.sum(-1, keepdim=True), paddle.zeros_like(tokens)
        mask = F.one_hot(chosen, self.count).transpose([2, 0, 1])
        for number in paddle.nonzero(mask.sum([1, 2]) > 0).flatten():
            at = paddle.nonzero(mask[number])
            rows = at[:, 0]
            done = self.experts(number, tokens[rows]) * gates.gather_nd(at).unsqueeze(1)
            out = out.index_add(rows, 0, done)
        return out.reshape(x.shape)


def with_experts(config: Config, count: int, top: int, stacked: bool = False) -> Llama:
    model = Llama(config)
    for layer in model.model.layers:
        layer.mlp = Mixture(config, count, top, stacked)
    return model


def _built(workload: Workload) -> tuple[Llama, Any]:
    paddle.seed(0)
    sizes = workload.vocabulary, workload.width, workload.gated_width, workload.layers
    model = with_experts(Config(*sizes, workload.heads), 16, 2)
    return model, paddle.optimizer.AdamW(LEARNING_RATE, parameters=model.parameters())


def _own_rows(workload: Workload, rank: int, ranks: int) -> list[np.ndarray]:
    return [np.array_split(each, ranks)[rank] for each in workload.batch()]


def _timed(step: Callable[[], float], steps: int, idle: int) -> dict[str, Any]:
    return time_steps(step, steps) | {"peak": resident_bytes("VmHWM") - idle}


def ours(workload: Workload, steps: int, expert_degree: int = 1) -> dict[str, Any]:
    world, idle = transpiler.world(), resident_bytes("VmRSS")
    (model, optimizer), batch = _built(workload), _own_rows(workload, world.rank, world.size)
    trainer = transpiler.parallelize(model, optimizer, batch, expert_degree=expert_degree)
    found = _timed(lambda: trainer.step(batch), steps, idle)
    shapes = transpiler.layout(trainer).parameters
    weights = sum(math.prod(shape) for key, shape in shapes.items() if ".experts." in key)
    names = {each.name for key, each in model.named_parameters() if ".experts." in key}
    state = (x for each in optimizer._accumulators.values() for n, x in each.items() if n in names)
    return found | {"experts": weights + sum(int(x._numel()) for x in state if x._is_initialized())}


def eager(workload: Workload, steps: int) -> dict[str, Any]:
    """On several ranks it is Paddle's DataParallel, which must be told that experts may be idle."""
    rank, ranks = (int(os.environ[f"PADDLE_{name}"]) for name in ("TRAINER_ID", "TRAINERS_NUM"))
    idle, (model, optimizer) = resident_bytes("VmRSS"), _built(workload)
    if ranks > 1:
        prepare_for_gloo()
        paddle.distributed.init_parallel_env()
        model = paddle.DataParallel(model, find_unused_parameters=True)
    batch = [*map(paddle.to_tensor, _own_rows(workload, rank, ranks))]

    def step() -> float:
        loss = model(*batch)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return float(loss)

    return _timed(step, steps, idle)
