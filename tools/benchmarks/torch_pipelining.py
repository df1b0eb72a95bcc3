"""Trains the workload with `torch.distributed.pipelining`."""

from __future__ import annotations

import os
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining

from tools.benchmarks import torch_llama
from tools.benchmarks.workload import LEARNING_RATE, Workload, time_steps


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.qkv(self.norm1(x)).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        attention = F.softmax(q @ k.transpose(-1, -2) * q.shape[-1] ** -0.5, dim=-1)
        x = x + self.out((attention @ v).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


def _stage(workload: Workload, index: int, blocks: list[int]) -> nn.Module:
    width, vocabulary, is_llama = workload.width, workload.vocabulary, bool(workload.key_heads)
    layers: list[nn.Module] = [nn.Embedding(vocabulary, width)] if index == 0 else []
    for _ in range(blocks[index]):
        layers.append(torch_llama.Block(workload) if is_llama else Block(width, workload.heads))
    if index == len(blocks) - 1:
        layers += [nn.RMSNorm(width, 1e-6)] if is_llama else []
        layers.append(nn.Linear(width, vocabulary, bias=False))
    return nn.Sequential(*layers)


def _loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def train(
    workload: Workload, steps: int, schedule: str, blocks: list[int] | None = None
) -> dict[str, Any]:
    """`blocks` has the number in each stage. By default they are divided evenly."""
    rank, store = int(os.environ["PADDLE_TRAINER_ID"]), os.environ["BENCHMARK_FOLDER"]
    dist.init_process_group("gloo", f"file://{store}/store", rank=rank, world_size=2)
    own = {"1F1B": [rank], "ZBVZeroBubble": [rank, 3 - rank]}.get(schedule, [rank, rank + 2])
    count = 2 * len(own)
    blocks = blocks or [workload.layers // count] * count
    modules = [_stage(workload, index, blocks) for index in own]
    stages = [
        pipelining.PipelineStage(module, index, count, torch.device("cpu"))
        for module, index in zip(modules, own)
    ]
    runner = getattr(pipelining, f"Schedule{schedule}")(
        stages if len(stages) > 1 else stages[0], workload.micro_batches, loss_fn=_loss
    )
    optimizer = torch.optim.AdamW(nn.ModuleList(modules).parameters(), LEARNING_RATE)
    x, y = map(torch.from_numpy, workload.batch())

    def step() -> float | None:
        losses: list[torch.Tensor] = []
        optimizer.zero_grad()
        last = {"target": y, "losses": losses} if count - 1 in own else {}
        runner.step(*([x] if 0 in own else []), return_outputs=False, **last)
        optimizer.step()
        return torch.stack(losses).mean().item() if losses else None

    result = time_steps(step, steps)
    dist.barrier()
    dist.destroy_process_group()
    return result
