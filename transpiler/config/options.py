"""The meta-optimizer's keyword arguments, checked."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from passes.errors import TranspileError
from passes.ir import Pass
from passes.schedules.modes import canonical_mode
from passes.settings import Settings
from transpiler.config.features import Features
from transpiler.frontend.program import Prepared


@dataclass(frozen=True)
class Options(Features):
    """docs/settings.md explains each."""

    accumulate_steps: int = 1
    micro_batch_size: int | None = None
    schedule_mode: str = "1F1B"
    pipeline: bool = True
    pipeline_degree: int | None = None
    chunks: int | None = None
    loss_reduction: str | None = None
    loss_weight: Any = None
    recompute: bool = False
    checkpoints: Sequence[Any] = ()
    memory_limit: float | None = None
    plan: str | os.PathLike[str] | None = None
    fuse_grad_size_in_MB: float = 32
    passes: Sequence[Pass] = ()
    timeout: float | None = None

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> Options:
        if "num_microbatches" in keywords and "accumulate_steps" not in keywords:
            keywords["accumulate_steps"] = keywords.pop("num_microbatches")  # Paddle's name for it
        known = [field.name for field in fields(cls)]
        if unknown := sorted(keywords.keys() - set(known)):
            raise TranspileError(f"Unknown option {unknown[0]!r}. There are: {', '.join(known)}.")
        return cls(**{name: value for name, value in keywords.items() if value is not None})

    def __post_init__(self) -> None:
        canonical_mode(self.schedule_mode)
        self.check_features()
        for name in ("accumulate_steps", "micro_batch_size", "pipeline_degree", "chunks"):
            check_count(name, getattr(self, name))
        for name in ("memory_limit", "timeout"):
            _check_amount(name, getattr(self, name))
        if self.fuse_grad_size_in_MB != 0:
            _check_amount("fuse_grad_size_in_MB", self.fuse_grad_size_in_MB)
        if self.loss_reduction not in (None, "mean", "sum"):
            raise TranspileError(
                f'loss_reduction is {self.loss_reduction!r}. Give "mean" or "sum", or leave it out.'
            )
        if not isinstance(self.passes, list | tuple) or not all(map(callable, self.passes)):
            raise TranspileError("passes must be a list of functions from a Program to a Program.")
        if not isinstance(self.checkpoints, list | tuple):
            raise TranspileError("checkpoints must be a list of values of the program.")
        if self.plan is not None and not (self.plan and isinstance(self.plan, str | os.PathLike)):
            raise TranspileError("plan must be the path of a file from `transpiler plan --save`.")
        if self.checkpoints and not self.recompute:
            raise TranspileError("checkpoints need recompute. Set strategy.recompute = True.")
        if not self.pipeline and max(self.pipeline_degree or 1, self.chunks or 1) > 1:
            raise TranspileError(
                "A pipeline degree or chunks are set, but the pipeline is off. "
                "Set strategy.pipeline = True."
            )

    def settings(self, prepared: Prepared, world_size: int) -> Settings:
        settings = Settings(
            world_size=world_size,
            pipeline=self.pipeline,
            pipeline_degree=self.pipeline_degree,
            chunks=self.chunks,
            micro_batches=int(self.accumulate_steps),
            micro_batch_size=self.micro_batch_size,
            schedule=canonical_mode(self.schedule_mode),
            memory_limit=self.memory_limit,
            plan=None if self.plan is None else os.fspath(self.plan),
            cpu_speedups=True,
            loss_reduction=self.loss_reduction,
            loss_weight=self._loss_weight(prepared),
            recompute=self.recompute,
            checkpoints=tuple(prepared.name_of(each, "checkpoints") for each in self.checkpoints),
            bucket_bytes=int(self.fuse_grad_size_in_MB * 2**20),
            passes=tuple(self.passes),
        )
        return self.with_features(settings)

    def _loss_weight(self, prepared: Prepared) -> str | None:
        if self.loss_weight is None:
            return None
        name = prepared.name_of(self.loss_weight, "loss_weight")
        if not prepared.graph.types[name].is_scalar:
            raise TranspileError(
                f"loss_weight must be one number, but is {prepared.graph.types[name]}. "
                "Give its sum."
            )
        return name


def check_count(name: str, value: Any) -> None:
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if value is not None and not (whole and value >= 1):
        raise TranspileError(f"{name} is {value!r}, but must be a whole number of at least 1.")


def _check_amount(name: str, value: Any) -> None:
    if value is not None and not (isinstance(value, numbers.Real) and 0 < float(value) < math.inf):
        raise TranspileError(f"{name} is {value!r}, but must be a finite number above 0.")
