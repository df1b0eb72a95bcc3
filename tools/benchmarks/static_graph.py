"""Trains the workload as a static graph: plainly, or as our pipeline."""

from __future__ import annotations

from typing import Any

import paddle

from tools.benchmarks.paddle_gpt import static_loss
from tools.benchmarks.workload import LEARNING_RATE, Workload, time_steps


def pipelined(optimizer: Any, workload: Workload, schedule: str = "1F1B", **options: Any) -> Any:
    from transpiler import PipelineOptimizer

    steps, rows = workload.micro_batches, workload.rows
    return PipelineOptimizer(
        optimizer, accumulate_steps=steps, micro_batch_size=rows, schedule_mode=schedule, **options
    )


def started(loss: Any, workload: Workload) -> Any:
    """Runs the startup program, and returns a function that takes one step."""
    executor = paddle.static.Executor(paddle.CPUPlace())
    executor.run(paddle.static.default_startup_program())
    feed = dict(zip("xy", workload.batch()))
    return lambda: executor.run(feed=feed, fetch_list=[loss])[0].item()


def plain(workload: Workload, steps: int) -> dict[str, Any]:
    paddle.enable_static()
    loss, _ = static_loss(workload, None)
    paddle.optimizer.AdamW(LEARNING_RATE).minimize(loss)
    return time_steps(started(loss, workload), steps)


def ours(workload: Workload, steps: int, schedule: str, chunks: int = 1) -> dict[str, Any]:
    from transpiler import fleet

    paddle.enable_static()
    fleet.init(is_collective=True)
    loss, _ = static_loss(workload, 2 * chunks)
    optimizer = paddle.optimizer.AdamW(LEARNING_RATE)
    pipelined(optimizer, workload, schedule, chunks=chunks).minimize(loss)
    return time_steps(started(loss, workload), steps)
