"""Pipeline parallelism for PaddlePaddle: eager Layers and static graphs.

Names are imported on first use, so that `import transpiler` does not load Paddle.
"""

import importlib
from typing import Any

from passes.errors import TranspileError, TranspileWarning
from transpiler.cluster import early_device as _early_device

_early_device.select_with_paddle()

_HOMES = {
    "BatchSampler": "cluster.sampler",
    "PipelineOptimizer": "optimizer",
    "accelerator": "devices",
    "for_test": "runtime.evaluation",
    "last_step": "runtime.last_step",
    "layout": "runtime.reports",
    "load_checkpoint": "checkpoint.loading",
    "load_weights": "checkpoint.pretrained",
    "parallelize": "parallelizing",
    "save_checkpoint": "checkpoint.saving",
    "save_trace": "profiling.traces",
    "save_weights": "checkpoint.saving_weights",
    "set_state_dict": "checkpoint.weights",
    "state_dict": "checkpoint.weights",
    "sync_buffers": "checkpoint.weights",
    "world": "cluster.world",
}
__all__ = ["TranspileError", "TranspileWarning"]
__all__ += sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "fleet":
        return importlib.import_module("transpiler.fleet")
    if name not in _HOMES:
        raise AttributeError(f"module 'transpiler' has no attribute {name!r}")
    return getattr(importlib.import_module(f"transpiler.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
