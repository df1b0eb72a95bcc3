"""What to tell a user whose program does not fit the memory limit."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace

from passes.errors import TranspileError
from passes.mesh import Mesh
from passes.planner.choose import Choice, Planner
from passes.settings import Settings

Remedy = tuple[str, Settings, Mesh]
Remedies = Iterator[Remedy]  # ever stronger ones of one kind


def format_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"


def format_seconds(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def does_not_fit(planner: Planner, closest: Choice) -> TranspileError:
    """Each remedy that it names was planned, and fits."""
    settings = replace(planner.settings, plan=None)
    assert settings.memory_limit is not None
    kinds = (
        _recompute,
        _planned_recompute,
        _leaner_schedule,
        _smaller_micro_batches,
        _sharding,
        _more_ranks,
    )
    found = [text for kind in kinds if (text := _first_fitting(planner, kind(planner, settings)))]
    what = "the best cut found" if planner.layout.planned else "the program as it is marked"
    advice = (
        f"It would fit with {', or with '.join(found)}."
        if found
        else "No one change is enough: combine recompute, more ranks and smaller micro-batches, "
        "or raise the limit."
    )
    return TranspileError(
        f"Nothing fits memory_limit={settings.memory_limit:.0f} "
        f"({format_bytes(settings.memory_limit)}): under {settings.schedule_mode}, {what} needs "
        f"{int(closest.peak_bytes) + 1} bytes ({format_bytes(closest.peak_bytes)}) on its fullest "
        f"rank.\n{advice}"
    )


def _first_fitting(planner: Planner, remedies: Remedies) -> str | None:
    """The weakest remedy that is enough."""
    found = None

    def is_enough(remedy: Remedy) -> bool:
        nonlocal found
        try:
            if not Planner(planner.graph, *remedy[1:]).can_fit():
                return False
            found = remedy[0]
        except TranspileError:  # more stages than can be cut, say: try a weaker one
            pass
        return True

    bisect_left(list(remedies), True, key=is_enough)
    return found


def _recompute(planner: Planner, settings: Settings) -> Remedies:
    if not settings.recompute:
        yield "strategy.recompute = True", replace(settings, recompute=True), planner.layout.mesh


def _planned_recompute(planner: Planner, settings: Settings) -> Remedies:
    if settings.recompute != "auto":
        yield 'recompute="auto"', replace(settings, recompute="auto"), planner.layout.mesh


def _leaner_schedule(planner: Planner, settings: Settings) -> Remedies:
    if settings.schedule_mode != "auto":
        chunks = planner.chunks if planner.chunks > 1 else None
        text = 'schedule_mode "auto", which keeps fewer micro-batches in flight'
        yield text, replace(settings, schedule_mode="auto", chunks=chunks), planner.layout.mesh


def _smaller_micro_batches(planner: Planner, settings: Settings) -> Remedies:
    rows, total = planner.rows, planner.rows * settings.accumulate_steps
    while rows := rows // 2:
        count = -(-total // rows)
        changed = replace(settings, micro_batch_size=rows, accumulate_steps=count)
        text = f"smaller micro-batches (micro_batch_size={rows}, accumulate_steps={count})"
        yield text, changed, planner.layout.mesh


def _sharding(planner: Planner, settings: Settings) -> Remedies:
    mesh = planner.layout.mesh
    for stage in range(settings.sharding_stage + 1, 4 if mesh.data * mesh.context > 1 else 0):
        configs = replace(settings.sharding_configs, stage=stage)
        text = "strategy.sharding = True" + (f" at stage {stage}" if stage > 1 else "")
        yield text, replace(settings, sharding=True, sharding_configs=configs), mesh


def _more_ranks(planner: Planner, settings: Settings) -> Remedies:
    for factor in (2, 4, 8):
        degree = planner.layout.degree * factor
        changed = replace(settings, pipeline=True, pipeline_degree=degree)
        mesh = replace(planner.layout.mesh, pipeline=degree)
        yield f"more ranks (pipeline_degree={degree})", changed, mesh
