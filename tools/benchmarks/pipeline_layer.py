"""Trains the workload with Paddle's dynamic-graph `PipelineLayer`."""

from __future__ import annotations

import os
from typing import Any

import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import PipelineLayer

from tools.benchmarks.paddle_gpt import layers_of
from tools.benchmarks.workload import LEARNING_RATE, Workload, time_steps


def prepare_for_gloo() -> None:
    """What Paddle's own launcher would do for two ranks."""
    paddle.distributed.ParallelEnv._device_id = 0  # the CPU build leaves it unset
    os.environ["PADDLE_DISTRI_BACKEND"] = "gloo"
    master = os.environ["PADDLE_MASTER"]
    host, port = master.split(":")
    endpoints = [master, f"{host}:{int(port) + 1}"]  # Paddle wants them, but listens on the first
    os.environ["PADDLE_TRAINER_ENDPOINTS"] = ",".join(endpoints)
    os.environ["PADDLE_CURRENT_ENDPOINT"] = endpoints[int(os.environ["PADDLE_TRAINER_ID"])]


def train(workload: Workload, steps: int) -> dict[str, Any]:
    prepare_for_gloo()
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"pp_degree": 2, "pp_configs": {"use_batch_p2p_comm": False}}
    strategy.pipeline_configs = {
        "accumulate_steps": workload.micro_batches,
        "micro_batch_size": workload.rows,
    }
    fleet.init(is_collective=True, strategy=strategy)
    layers = PipelineLayer(layers_of(workload), 2, loss_fn=paddle.nn.CrossEntropyLoss())
    optimizer = paddle.optimizer.AdamW(LEARNING_RATE, parameters=layers.parameters())
    model, optimizer = fleet.distributed_model(layers), fleet.distributed_optimizer(optimizer)
    batch = [paddle.to_tensor(array) for array in workload.batch()]
    return time_steps(lambda: model.train_batch(batch, optimizer).item(), steps)
