"""Trains the Llama with PyTorch's FSDP2, with one group of weights for each block."""

from __future__ import annotations

import os
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tools.benchmarks.torch_llama import Block
from tools.benchmarks.workload import LEARNING_RATE, Workload, resident_bytes, time_steps


def train(workload: Workload, steps: int) -> dict[str, Any]:
    rank, store = int(os.environ["PADDLE_TRAINER_ID"]), os.environ["BENCHMARK_FOLDER"]
    dist.init_process_group("gloo", f"file://{store}/store", rank=rank, world_size=2)
    mesh, idle = init_device_mesh("cpu", (2,)), resident_bytes("VmRSS")
    blocks = [fully_shard(Block(workload), mesh=mesh) for _ in range(workload.layers)]
    table = nn.Embedding(workload.vocabulary, workload.width)
    head = nn.Linear(workload.width, workload.vocabulary, False)
    model = nn.Sequential(table, *blocks, nn.RMSNorm(workload.width, 1e-5), head)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    x, y = (torch.from_numpy(each).chunk(workload.micro_batches) for each in workload.batch())

    def step() -> float:
        optimizer.zero_grad()
        total = 0.0
        for tokens, labels in zip(x, y):
            loss = F.cross_entropy(model(tokens).flatten(0, 1), labels.flatten()) / len(x)
            loss.backward()
            total += loss.item()
        optimizer.step()
        return total

    result = time_steps(step, steps) | {"peak": resident_bytes("VmHWM") - idle}
    dist.barrier()
    dist.destroy_process_group()
    return result
