"""The loop in which PyTorch's contenders train a model that two ranks share."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from tools.benchmarks.workload import LEARNING_RATE, Workload, resident_bytes, time_steps


def on_two_ranks(
    build: Callable[[Workload, DeviceMesh], torch.nn.Module],
    workload: Workload,
    steps: int,
    around_loss: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
) -> dict[str, Any]:
    rank, store = int(os.environ["PADDLE_TRAINER_ID"]), os.environ["BENCHMARK_FOLDER"]
    dist.init_process_group("gloo", f"file://{store}/store", rank=rank, world_size=2)
    mesh, idle = init_device_mesh("cpu", (2,)), resident_bytes("VmRSS")
    model = build(workload, mesh)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    x, y = (torch.from_numpy(each).chunk(workload.micro_batches) for each in workload.batch())

    def step() -> float:
        optimizer.zero_grad()
        total = 0.0
        for tokens, labels in zip(x, y):
            logits = model(tokens).flatten(0, 1)
            with around_loss():
                loss = F.cross_entropy(logits, labels.flatten()) / len(x)
                loss.backward()
            total += loss.item()
        optimizer.step()
        return total

    result = time_steps(step, steps) | {"peak": resident_bytes("VmHWM") - idle}
    dist.barrier()
    dist.destroy_process_group()
    return result
