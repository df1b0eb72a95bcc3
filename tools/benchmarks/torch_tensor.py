"""Trains the Llama with PyTorch's `parallelize_module`, by the plan that an expert would write."""

from __future__ import annotations

import os
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, parallel

from tools.benchmarks.workload import LEARNING_RATE, Workload, resident_bytes, time_steps


class Block(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        width, inner = workload.width, workload.gated_width
        self.size = width // workload.heads
        self.norm1, self.norm2 = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, inner, False) for _ in range(2))
        self.down = nn.Linear(inner, width, False)
        rates = 1e4 ** (torch.arange(0, self.size, 2) / -self.size)
        turns = torch.outer(torch.arange(workload.tokens), rates).tile(1, 2)
        self.cos, self.sin = turns.cos(), turns.sin()

    def rotated(self, x: torch.Tensor) -> torch.Tensor:
        first, second = x.chunk(2, -1)
        return x * self.cos + torch.cat([-second, first], -1) * self.sin

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        z = self.norm1(x)
        parts = (each(z) for each in (self.q, self.k, self.v))
        q, k, v = (part.unflatten(-1, (-1, self.size)).transpose(1, 2) for part in parts)
        seen = F.scaled_dot_product_attention(self.rotated(q), self.rotated(k), v, is_causal=True)
        x = x + self.out(seen.transpose(1, 2).flatten(2))
        z = self.norm2(x)
        return x + self.down(F.silu(self.gate(z)) * self.up(z))


def train(workload: Workload, steps: int) -> dict[str, Any]:
    rank, store = int(os.environ["PADDLE_TRAINER_ID"]), os.environ["BENCHMARK_FOLDER"]
    dist.init_process_group("gloo", f"file://{store}/store", rank=rank, world_size=2)
    mesh, idle = init_device_mesh("cpu", (2,)), resident_bytes("VmRSS")
    table = nn.Embedding(workload.vocabulary, workload.width)
    head = nn.Linear(workload.width, workload.vocabulary, False)
    blocks = [Block(workload) for _ in range(workload.layers)]
    parallel.parallelize_module(table, mesh, parallel.RowwiseParallel(input_layouts=Replicate()))
    parallel.parallelize_module(head, mesh, parallel.ColwiseParallel(use_local_output=False))
    for block in blocks:
        plan = {name: parallel.ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
        plan |= {name: parallel.RowwiseParallel() for name in ("out", "down")}
        parallel.parallelize_module(block, mesh, plan)
    model = nn.Sequential(table, *blocks, nn.RMSNorm(workload.width, 1e-5), head)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    x, y = (torch.from_numpy(each).chunk(workload.micro_batches) for each in workload.batch())

    def step() -> float:
        optimizer.zero_grad()
        total = 0.0
        for tokens, labels in zip(x, y):
            logits = model(tokens).flatten(0, 1)
            with parallel.loss_parallel():
                loss = F.cross_entropy(logits, labels.flatten()) / len(x)
                loss.backward()
            total += loss.item()
        optimizer.step()
        return total

    result = time_steps(step, steps) | {"peak": resident_bytes("VmHWM") - idle}
    dist.barrier()
    dist.destroy_process_group()
    return result
