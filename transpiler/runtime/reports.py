"""What a script may ask about its pipeline: `layout` and `last_step`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from passes.errors import TranspileError
from passes.rewrites.update.dynamic_loss_scale import FOUND_INF, LOSS_SCALE
from transpiler.bindings import tensors
from transpiler.checkpoint.holdings import read, widened
from transpiler.runtime.pipeline import Pipeline


class Report:
    """Its fields can be read as attributes, as items, by unpacking and through `dict()`."""

    def keys(self) -> list[str]:
        return list(vars(self))

    def __getitem__(self, key: str | int) -> Any:
        return vars(self)[key] if isinstance(key, str) else tuple(self)[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(vars(self).values())


@dataclass(frozen=True)
class RankLayout(Report):
    replica: int
    stages: list[int]
    replicas: int


@dataclass(frozen=True)
class StepReport(Report):
    grad_norm: float  # of the whole model's gradient, unscaled and before clipping
    loss_scale: float  # for the next step; 1 without loss scaling
    skipped: bool  # for an overflow
    busy_seconds: float  # that this rank spent computing
    idle_seconds: float  # the rest of its step


def layout(main: Any) -> RankLayout:
    """This rank's replica and stages, and the number of replicas. It needs no other rank."""
    pipeline = Pipeline.of(main, "layout")
    placement = pipeline.program.placement
    stages = [stage for stage, position in enumerate(placement) if position == pipeline.position]
    return RankLayout(pipeline.replica, stages, pipeline.layout.replicas)


def last_step(main: Any) -> StepReport:
    """Figures of the latest training step. Every rank calls it; steps pay nothing for it."""
    pipeline = Pipeline.of(main, "last_step")
    if pipeline.last_runner is None:
        raise TranspileError("last_step has no step to report on. Run the main program first.")
    program, machine = pipeline.last_runner.program, pipeline.last_runner.machine
    apart = {name for name in program.gradients if program.state[name].distributed}
    spans_replicas = bool(apart) and pipeline.compiled.plan.gradient_replicas > 1
    ranks = pipeline.world if spans_replicas else pipeline.own_replica
    squares = sum(
        _squared_norm(tensors.to_array(machine.values[gradient]))
        for name, gradient in program.gradients.items()
        if program.holders[name][0] == pipeline.position
        and (name in apart or pipeline.rank < ranks[0] + program.ranks)
    )
    scale = read(pipeline, LOSS_SCALE).item() if pipeline.holds(LOSS_SCALE) else None
    overflow = machine.values.get(FOUND_INF)
    skipped = overflow is not None and bool(tensors.to_array(overflow).any())
    offers = pipeline.channels.exchange(ranks, "last_step", [squares, scale, skipped], "last_step")
    all_squares, scales, skips = zip(*offers)
    return StepReport(
        math.sqrt(sum(all_squares)),
        next((each for each in scales if each is not None), 1.0),
        any(skips),
        machine.busy_seconds,
        max(pipeline.last_seconds - machine.busy_seconds, 0.0),
    )


def _squared_norm(array: np.ndarray) -> float:
    flat = np.abs(widened(array)).ravel()
    return float(np.einsum("i,i", flat, flat, dtype=np.float64))
