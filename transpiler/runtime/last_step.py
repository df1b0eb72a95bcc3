"""`last_step`: the figures of a training step, which are worked out only when a script asks."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from passes.analysis.flops import model_flops, utilization
from passes.analysis.means import means_in
from passes.errors import TranspileError
from passes.mesh import WITHIN_REPLICA
from passes.sharding import REPLICATED, Owned, Shard
from transpiler.bindings import tensors
from transpiler.bindings.arrays import widened
from transpiler.cluster import session
from transpiler.runtime.pipeline import Pipeline
from transpiler.runtime.reports import Report
from transpiler.runtime.runner import Runner
from transpiler.runtime.state import RankState

_CALL = "last_step"


@dataclass(frozen=True)
class StepReport(Report):
    grad_norm: float  # of the whole model's gradient, unscaled and before clipping
    loss_scale: float  # for the next step; 1 without loss scaling
    skipped: bool  # for an overflow
    busy_seconds: float  # that this rank spent computing
    idle_seconds: float  # the rest of its step
    # Unpacking leaves these out. They are the same on every rank.
    loss: float = field(kw_only=True)  # of all replicas' rows, as are the metrics
    metrics: dict[str, float] = field(kw_only=True)
    seconds: float = field(kw_only=True)  # of the slowest rank
    _arithmetic: Callable[[], tuple[int, float]] = field(kw_only=True, repr=False, compare=False)

    @property
    def flops(self) -> int:
        return self._arithmetic()[0]

    @property
    def utilization(self) -> float:
        return self._arithmetic()[1]


def last_step(main: Any) -> StepReport:
    """Figures of the latest training step. Every rank calls it; steps pay nothing for it."""
    pipeline = Pipeline.of(main, _CALL)
    here, runner = pipeline.here, pipeline.here.last_runner
    if runner is None or runner.record is None:
        raise TranspileError("last_step has no step to report on. Run the main program first.")
    program, interpreter, record = runner.program, runner.interpreter, runner.record
    loss_scale = program.scaling.loss_scale or ""
    own = {
        "squares": _squared_gradients(runner, pipeline),
        "scale": here.read(loss_scale).item() if here.holds(loss_scale) else None,
        "skipped": runner.has_overflowed(),
        "seconds": here.last_seconds,
        "loss": runner.share_of_loss(),
        "shapes": record.shapes,
    }
    shares = session.current().channels.gather(here.world, _CALL, own, record.fetched, _CALL)
    ranks = [each for each, _ in shares]
    fetched = [{n: x for r in each for n, x in shares[r][1].items()} for each in here.replicas]
    shapes = [{n: x for r in each for n, x in ranks[r]["shapes"].items()} for each in here.replicas]
    rows, seconds = record.batch.replica_rows, max(each["seconds"] for each in ranks)
    if own["loss"] is None:
        loss = _of_replicas([widened(each[program.loss or ""]).item() for each in fetched], runner)
    else:
        loss = sum(ranks[rank]["loss"] for rank in pipeline.mesh.ranks(tensor=[0], context=[0]))
    same_update = _sharing_update(runner, here)

    @functools.cache
    def arithmetic() -> tuple[int, float]:
        flops = sum(map(functools.partial(_flops, runner), rows, shapes), Counter[str]())
        share = utilization(flops, seconds * len(ranks), pipeline.settings.rates)
        return sum(flops.values()), share

    return StepReport(
        math.sqrt(sum(ranks[rank]["squares"] for rank in same_update)),
        next((ranks[r]["scale"] for r in here.own_replica if ranks[r]["scale"] is not None), 1.0),
        any(ranks[rank]["skipped"] for rank in same_update),
        interpreter.busy_seconds,
        max(here.last_seconds - interpreter.busy_seconds, 0.0),
        loss=loss,
        metrics=here.metrics(loss, fetched, rows, runner.compiled) if here.metrics else {},
        seconds=seconds,
        _arithmetic=arithmetic,
    )


def _of_replicas(losses: Sequence[float], runner: Runner) -> float:
    """Each has computed the loss of all, or under local SGD has one of its own."""
    compiled, record = runner.compiled, runner.record
    assert record is not None
    if compiled.plan.gradient_replicas == len(losses):
        return losses[0]
    phases, reduction = compiled.phases, compiled.plan.settings.loss_reduction
    is_mean = reduction != "sum" if phases.is_given else compiled.program.loss in means_in(phases)
    return float(np.average(losses, weights=record.batch.replica_rows)) if is_mean else sum(losses)


def _flops(runner: Runner, rows: int, shapes: dict[str, list[int]]) -> Counter[str]:
    """Of one replica. Inputs with a declared number of rows are counted a micro-batch at a time."""
    plan, record = runner.compiled.plan, runner.record
    assert record is not None
    graph, fed = plan.placed, {name: tuple(shape) for name, shape in shapes.items()}
    declared = (graph.types[n].shape[graph.batch_axis(n) or 0] for n in record.batch.split)
    count = plan.settings.accumulate_steps if min(declared, default=-1) > 0 else 1
    key = rows, *sorted(fed.items())
    if key not in runner.flops:
        found = model_flops(graph, rows, plan.settings.amp_configs.dtype, fed)
        runner.flops[key] = Counter({dtype: count * n for dtype, n in found.items() if rows})
    return runner.flops[key]


def _sharing_update(runner: Runner, here: RankState) -> Sequence[int]:
    """The ranks that have the parts of one gradient between them."""
    program = runner.program
    shardings = (program.sharding_of(n) for each in program.gradients.items() for n in each)
    is_spread = any({each.data, each.expert} != {REPLICATED} for each in shardings)
    is_shared = runner.compiled.plan.gradient_replicas > 1
    return here.world if is_spread and is_shared else here.own_replica


def _squared_gradients(runner: Runner, pipeline: Pipeline) -> float:
    program, here = runner.program, pipeline.here
    first = pipeline.mesh.coordinates(_sharing_update(runner, here)[0])

    def counts_here(name: str, gradient: str) -> bool:
        """One copy of each part counts, and so does each replica's own parameter."""
        sharding = program.sharding_of(gradient)
        copies = [axis for axis in WITHIN_REPLICA if sharding.on(axis) is REPLICATED]
        # Each group of replicas has a copy of what they share out.
        shared = (x.parts for x in (sharding.data, sharding.expert) if isinstance(x, Shard | Owned))
        is_first = all(getattr(here.at, axis) == getattr(first, axis) for axis in copies)
        is_first &= program.is_distributed(name) or here.at.data - first.data < next(shared, 1)
        return is_first and here.holds(name) and program.holders[name][0] == here.at.pipeline

    return sum(
        _squared_norm(tensors.to_array(runner.interpreter.values[gradient]))
        for name, gradient in program.gradients.items()
        if counts_here(name, gradient)
    )


def _squared_norm(array: np.ndarray) -> float:
    flat = np.abs(widened(array)).ravel()
    return float(np.einsum("i,i", flat, flat, dtype=np.float64))
