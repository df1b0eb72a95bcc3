"""What to tell a user whose program does not fit the memory limit."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace

from passes.errors import TranspileError
from passes.planner.choose import Choice, Planner
from passes.settings import Settings

Way = Iterator[tuple[str, Settings]]  # ever stronger doses of one remedy


def format_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"


def does_not_fit(planner: Planner, closest: Choice) -> TranspileError:
    """Each remedy that it names was planned, and fits."""
    settings = replace(planner.settings, plan=None)
    assert settings.memory_limit is not None
    ways = (_recompute, _leaner_schedule, _smaller_micro_batches, _sharding, _more_ranks)
    found = [remedy for way in ways if (remedy := _first_fitting(planner, way(planner, settings)))]
    what = "the best cut found" if planner.layout.planned else "the program as it is marked"
    advice = (
        f"It would fit with {', or with '.join(found)}."
        if found
        else "No one change is enough: combine recompute, more ranks and smaller micro-batches, "
        "or raise the limit."
    )
    return TranspileError(
        f"Nothing fits memory_limit={settings.memory_limit:.0f} "
        f"({format_bytes(settings.memory_limit)}): under {settings.schedule}, {what} needs "
        f"{int(closest.peak_bytes) + 1} bytes ({format_bytes(closest.peak_bytes)}) on its fullest "
        f"rank.\n{advice}"
    )


def _first_fitting(planner: Planner, way: Way) -> str | None:
    """The weakest dose that is enough."""
    found = None

    def is_enough(dose: tuple[str, Settings]) -> bool:
        nonlocal found
        try:
            if not Planner(planner.graph, dose[1]).can_fit():
                return False
            found = dose[0]
        except TranspileError:  # more stages than can be cut, say: try a weaker one
            pass
        return True

    bisect_left(list(way), True, key=is_enough)
    return found


def _recompute(planner: Planner, settings: Settings) -> Way:
    if not settings.recompute:
        yield "strategy.recompute = True", replace(settings, recompute=True)


def _leaner_schedule(planner: Planner, settings: Settings) -> Way:
    if settings.schedule != "auto":
        chunks = planner.layout.stages // planner.layout.degree
        changed = replace(settings, schedule="auto", chunks=chunks if chunks > 1 else None)
        yield 'schedule_mode "auto", which keeps fewer micro-batches in flight', changed


def _smaller_micro_batches(planner: Planner, settings: Settings) -> Way:
    rows, total = planner.rows, planner.rows * settings.micro_batches
    while rows := rows // 2:
        count = -(-total // rows)
        changed = replace(settings, micro_batch_size=rows, micro_batches=count)
        yield f"smaller micro-batches (micro_batch_size={rows}, accumulate_steps={count})", changed


def _sharding(planner: Planner, settings: Settings) -> Way:
    if planner.layout.replicas > 1 and not settings.sharding:
        yield "strategy.sharding = True", replace(settings, sharding=True)


def _more_ranks(planner: Planner, settings: Settings) -> Way:
    for factor in (2, 4, 8):
        degree = planner.layout.degree * factor
        size = degree * planner.layout.replicas
        changed = replace(settings, pipeline=True, pipeline_degree=degree, world_size=size)
        yield f"more ranks (pipeline_degree={degree})", changed
