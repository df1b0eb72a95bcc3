"""Measures a Llama under the options that save memory, beside what the planner expects."""

from __future__ import annotations

from typing import Any

import paddle

import transpiler
from passes.schedules.simulator import peak_memory
from tools.benchmarks.paddle_llama import Llama
from tools.benchmarks.workload import LEARNING_RATE, Workload, resident_bytes, time_steps
from transpiler import fleet
from transpiler.runtime.pipeline import Pipeline


def train(workload: Workload, steps: int = 0, **options: Any) -> dict[str, Any]:
    """Each replica takes the workload's batch. With `steps`, it is timed too."""
    fleet.init(is_collective=True)
    idle, batch = resident_bytes("VmRSS"), workload.batch()
    with paddle.LazyGuard():
        model = Llama(workload)
    trainer = transpiler.parallelize(
        model,
        paddle.optimizer.AdamW(LEARNING_RATE, parameters=model.parameters()),
        batch,
        accumulate_steps=workload.micro_batches,
        **{"pipeline_degree": 1, **options},
    )
    if steps:
        result = time_steps(lambda: trainer.step(batch), steps)
    else:
        result = {"losses": [trainer.step(batch) for _ in range(2)]}
    pipeline = Pipeline.find(trainer)
    assert pipeline
    planned = max(peak_memory(pipeline.compiled.plan.schedule, pipeline.compiled.plan.costs))
    result["tensors"] = transpiler.accelerator().memory().peak_allocated
    return result | {"peak": resident_bytes("VmHWM") - idle, "planned": planned}
