"""Measures the memory of our pipeline's ranks."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle

from tools.benchmarks.paddle_gpt import static_loss
from tools.benchmarks.static_graph import pipelined, started
from tools.benchmarks.workload import LEARNING_RATE, Workload, resident_bytes
from transpiler import fleet


def train(
    workload: Workload, stages: int, checkpoints: bool = False, **options: Any
) -> dict[str, Any]:
    paddle.enable_static()
    fleet.init(is_collective=True)
    idle = resident_bytes("VmRSS")
    loss, blocks = static_loss(workload, stages)
    parameters = {p.name for p in loss.block.all_parameters()}
    optimizer = paddle.optimizer.AdamW(LEARNING_RATE)
    pipelined(optimizer, workload, checkpoints=blocks * checkpoints, **options).minimize(loss)
    step = started(loss, workload)
    for _ in range(3):
        step()
    scope = paddle.static.global_scope()
    others = (
        scope.find_var(n).get_tensor() for n in scope.local_var_names() if n not in parameters
    )
    state = sum(np.array(tensor).nbytes for tensor in others if tensor._is_initialized())
    return {"idle": idle, "peak": resident_bytes("VmHWM"), "optimizer_state": state}
