"""What a script may ask about its pipeline: `layout` and `last_step`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from passes.errors import TranspileError
from passes.mesh import AXIS_RINGS
from passes.sharding import REPLICATED
from transpiler.bindings import tensors
from transpiler.bindings.arrays import widened
from transpiler.cluster import session
from transpiler.runtime import unpipelined
from transpiler.runtime.pipeline import Pipeline


class Report:
    """Its fields can be read as attributes, as items, by unpacking and through `dict()`."""

    def keys(self) -> list[str]:
        return [each.name for each in fields(self) if not each.kw_only]  # type: ignore[arg-type]

    def __getitem__(self, key: str | int) -> Any:
        return vars(self)[key] if isinstance(key, str) else tuple(self)[key]

    def __iter__(self) -> Iterator[Any]:
        return (vars(self)[key] for key in self.keys())


@dataclass(frozen=True)
class RankLayout(Report):
    replica: int
    stages: list[int]
    replicas: int
    # By name, the shape of each that this rank holds. Unpacking leaves it out.
    parameters: dict[str, tuple[int, ...]] = field(default_factory=dict, kw_only=True, repr=False)
    # The keys of the whole model's parameters that ops use once a step, on all rows.
    whole_batch: list[str] = field(default_factory=list, kw_only=True, repr=False)
    # And of those that eager regions use.
    eager: list[str] = field(default_factory=list, kw_only=True, repr=False)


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
    here, program = pipeline.here, pipeline.program
    names = (name for name, state in program.state.items() if state.kind == "parameter")
    held = {name: here.types[name].shape for name in names if here.holds(name)}
    stages = program.stages_on(here.at.pipeline)
    keys = unpipelined.keys_of(pipeline)
    return RankLayout(here.at.data, stages, pipeline.mesh.data, parameters=held, **keys)


def last_step(main: Any) -> StepReport:
    """Figures of the latest training step. Every rank calls it; steps pay nothing for it."""
    pipeline = Pipeline.of(main, "last_step")
    here = pipeline.here
    if here.last_runner is None:
        raise TranspileError("last_step has no step to report on. Run the main program first.")
    program, interpreter = here.last_runner.program, here.last_runner.interpreter
    placements = (program.sharding_of(n).data for each in program.gradients.items() for n in each)
    is_spread = any(each is not REPLICATED for each in placements)
    shares_gradients = pipeline.compiled.plan.gradient_replicas > 1
    ranks = here.world if is_spread and shares_gradients else here.own_replica
    first = pipeline.mesh.coordinates(ranks[0])

    def counts_here(name: str, gradient: str) -> bool:
        """One copy of each part counts, and so does each replica's own parameter."""
        copies = [a for a in AXIS_RINGS if program.sharding_of(gradient).on(a) is REPLICATED]
        if program.is_distributed(name):
            copies.remove("data")
        is_first = all(getattr(here.at, axis) == getattr(first, axis) for axis in copies)
        return is_first and program.holders[name][0] == here.at.pipeline

    squares = sum(
        _squared_norm(tensors.to_array(interpreter.values[gradient]))
        for name, gradient in program.gradients.items()
        if counts_here(name, gradient)
    )
    loss_scale, found_inf = program.scaling.loss_scale or "", program.scaling.found_inf or ""
    scale = here.read(loss_scale).item() if here.holds(loss_scale) else None
    overflow = interpreter.values.get(found_inf)
    skipped = overflow is not None and bool(tensors.to_array(overflow).any())
    own, channels = [squares, scale, skipped], session.current().channels
    all_squares, scales, skips = zip(*channels.exchange(ranks, "last_step", own, "last_step"))
    return StepReport(
        math.sqrt(sum(all_squares)),
        next((each for each in scales if each is not None), 1.0),
        any(skips),
        interpreter.busy_seconds,
        max(here.last_seconds - interpreter.busy_seconds, 0.0),
    )


def _squared_norm(array: np.ndarray) -> float:
    flat = np.abs(widened(array)).ravel()
    return float(np.einsum("i,i", flat, flat, dtype=np.float64))
