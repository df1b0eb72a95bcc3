"""Trains the Llama with PyTorch's `parallelize_module`, by the plan that an expert would write."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, parallel

from tools.benchmarks.torch_llama import Block
from tools.benchmarks.torch_training import on_two_ranks
from tools.benchmarks.workload import Workload


def train(workload: Workload, steps: int) -> dict[str, Any]:
    return on_two_ranks(_model, workload, steps, parallel.loss_parallel)


def _model(workload: Workload, mesh: DeviceMesh) -> nn.Module:
    table = nn.Embedding(workload.vocabulary, workload.width)
    head = nn.Linear(workload.width, workload.vocabulary, False)
    blocks = [Block(workload) for _ in range(workload.layers)]
    parallel.parallelize_module(table, mesh, parallel.RowwiseParallel(input_layouts=Replicate()))
    parallel.parallelize_module(head, mesh, parallel.ColwiseParallel(use_local_output=False))
    for block in blocks:
        plan = {name: parallel.ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
        plan |= {name: parallel.RowwiseParallel() for name in ("out", "down")}
        parallel.parallelize_module(block, mesh, plan)
    return nn.Sequential(table, *blocks, nn.RMSNorm(workload.width, 1e-5), head)
