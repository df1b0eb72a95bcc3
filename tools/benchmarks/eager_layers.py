"""Measures `parallelize`: beside `minimize`, on tensor ranks, and its memory for weights."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import paddle
import paddle.nn.functional as F

import transpiler
from examples.llama import Config, Llama
from tools.benchmarks import paddle_llama
from tools.benchmarks.paddle_gpt import layers_of, static_loss
from tools.benchmarks.static_graph import pipelined, started
from tools.benchmarks.workload import LEARNING_RATE, Workload, resident_bytes, time_steps
from transpiler import fleet


def beside_static(workload: Workload, steps: int) -> dict[str, Any]:
    """The same model and cut through both doors, which take turns in the same processes."""
    model, batch = paddle.nn.Sequential(*layers_of(workload)), workload.batch()
    trainer = transpiler.parallelize(
        model,
        paddle.optimizer.AdamW(LEARNING_RATE, parameters=model.parameters()),
        batch,
        loss=lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]),
        cuts=[str(1 + workload.layers // 2)],
        accumulate_steps=workload.micro_batches,
        micro_batch_size=workload.rows,
    )
    paddle.enable_static()
    loss, _ = static_loss(workload, 2)
    pipelined(paddle.optimizer.AdamW(LEARNING_RATE), workload).minimize(loss)
    doors = {"static": started(loss, workload), "eager": lambda: trainer.step(batch)}
    times: dict[str, Any] = {door: {"wall": [], "cpu": []} for door in doors}
    for number in range(-2, steps):
        for door in sorted(doors, reverse=bool(number % 2)):
            paddle.enable_static() if door == "static" else paddle.disable_static()
            wall, cpu = time.perf_counter(), time.process_time()
            doors[door]()
            if number >= 0:
                times[door]["wall"].append(time.perf_counter() - wall)
                times[door]["cpu"].append(time.process_time() - cpu)
    return times


def _capped_on_the_host(model: Any, batch: Any) -> Any:
    loss = model(*batch)
    return loss if loss.numpy() < 100 else loss.log()


def planned_llama(
    workload: Workload,
    steps: int,
    schedule: str,
    chunks: int,
    eager: Sequence[str] = (),
    on_host: bool = False,
) -> dict[str, Any]:
    fleet.init(is_collective=True)
    idle = resident_bytes("VmRSS")
    model, batch = paddle_llama.Llama(workload), workload.batch()
    trainer = transpiler.parallelize(
        model,
        paddle.optimizer.AdamW(LEARNING_RATE, parameters=model.parameters()),
        batch,
        accumulate_steps=workload.micro_batches,
        micro_batch_size=workload.rows,
        pipeline_degree=fleet.worker_num(),
        schedule_mode=schedule,
        chunks=chunks,
        eager=eager,
        loss=_capped_on_the_host if on_host else None,
    )
    return time_steps(lambda: trainer.step(batch), steps) | {"peak": resident_bytes("VmHWM") - idle}


def split_llama(workload: Workload, steps: int) -> dict[str, Any]:
    fleet.init(is_collective=True)
    idle, batch = resident_bytes("VmRSS"), workload.batch()
    sizes = workload.vocabulary, workload.width, workload.gated_width, workload.layers
    with paddle.LazyGuard():
        model = Llama(Config(*sizes, workload.heads))
    trainer = transpiler.parallelize(
        model,
        paddle.optimizer.AdamW(LEARNING_RATE, parameters=model.parameters()),
        batch,
        tensor_degree=fleet.worker_num(),
        accumulate_steps=workload.micro_batches,
    )
    return time_steps(lambda: trainer.step(batch), steps) | {"peak": resident_bytes("VmHWM") - idle}


def weights(workload: Workload, tied: bool) -> dict[str, Any]:
    """A lazy Llama of 768 MiB starts, is saved as bfloat16 for PyTorch, and is loaded again."""
    fleet.init(is_collective=True)
    idle, peaks = resident_bytes("VmRSS"), {}
    with paddle.LazyGuard():
        model = Llama(Config(32768, 1024, 4096, 8 + 2 * tied, 8, tie_word_embeddings=tied))
    optimizer = paddle.optimizer.SGD(LEARNING_RATE, model.parameters())
    # The stages hold about the same. The planner would balance their time.
    cuts = [f"model.layers.{number}" for number in ((1, 5, 9) if tied else (1, 4, 7))]
    trainer = transpiler.parallelize(model, optimizer, workload.batch(), cuts=cuts)
    peaks["start-up"] = resident_bytes("VmHWM") - idle
    folder = Path(os.environ["BENCHMARK_FOLDER"], "weights")
    transpiler.save_weights(trainer, folder, format="torch", dtype="bfloat16")
    peaks["save_weights"] = resident_bytes("VmHWM") - idle
    transpiler.load_weights(trainer, folder, format="torch")
    peaks["load_weights"] = resident_bytes("VmHWM") - idle
    share = 4 * sum(map(math.prod, transpiler.layout(trainer).parameters.values()))
    total = 4 * sum(math.prod(each.shape) for each in model.parameters())
    return {"peaks": peaks, "share": share, "total": total}
