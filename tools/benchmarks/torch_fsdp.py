"""Trains the Llama with PyTorch's FSDP2, with one group of weights for each block."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from tools.benchmarks.torch_llama import Block
from tools.benchmarks.torch_training import on_two_ranks
from tools.benchmarks.workload import Workload


def train(workload: Workload, steps: int) -> dict[str, Any]:
    return on_two_ranks(_model, workload, steps)


def _model(workload: Workload, mesh: DeviceMesh) -> nn.Module:
    blocks = [fully_shard(Block(workload), mesh=mesh) for _ in range(workload.layers)]
    table = nn.Embedding(workload.vocabulary, workload.width)
    head = nn.Linear(workload.width, workload.vocabulary, False)
    model = nn.Sequential(table, *blocks, nn.RMSNorm(workload.width, 1e-5), head)
    fully_shard(model, mesh=mesh)
    return model
