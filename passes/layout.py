"""How many stages, ranks and replicas a job has."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from passes.errors import TranspileError
from passes.settings import Settings


@dataclass(frozen=True)
class Layout:
    stages: int
    ranks: int  # in one pipeline
    replicas: int
    planned: bool  # the marks leave cuts for the planner to make
    degree: int = 1  # the ranks that the plan is for; a world of one stands in for them all

    @property
    def chunks(self) -> int:
        return self.stages // self.ranks


def resolve_layout(marks: Collection[int], settings: Settings) -> Layout:
    """Reconciles the stage marks with the settings and the world size."""
    if not settings.pipeline:
        return Layout(1, 1, settings.world_size, planned=False)
    marked = max(marks, default=0) + 1
    chunks = settings.chunks or (2 if settings.schedule == "ZBV" else 1)
    degree = settings.pipeline_degree or _degree_from_marks(marks, chunks)
    stages = degree * chunks
    if degree == 1:
        stages = marked
        _refuse_gaps(marks)
    elif marked > stages:
        raise TranspileError(
            f"The program is marked up to stage {marked - 1}, but pipeline_degree={degree} with "
            f"chunks={chunks} gives {stages} stages. Raise one of them, or mark fewer stages."
        )
    ranks = 1 if settings.world_size == 1 else degree
    if settings.world_size % ranks:
        raise TranspileError(
            f"The world size, {settings.world_size}, is not a multiple of the {ranks} ranks in one "
            f"pipeline. Start a multiple of {ranks} ranks, or change the number of stages."
        )
    planned = stages > max(len(marks), 1)
    return Layout(stages, ranks, settings.world_size // ranks, planned, degree)


def _degree_from_marks(marks: Collection[int], chunks: int) -> int:
    _refuse_gaps(marks)
    if len(marks) % chunks and len(marks) > 1:
        raise TranspileError(
            f"{len(marks)} marked stages cannot be dealt to ranks in chunks of {chunks}. "
            f"Mark a multiple of {chunks} stages, or change `chunks` or the schedule."
        )
    return max(len(marks) // chunks, 1)


def _refuse_gaps(marks: Collection[int]) -> None:
    missing = next((stage for stage in range(len(marks)) if stage not in marks), None)
    if missing is not None:
        raise TranspileError(
            f"There is a gap in the stage numbers: {sorted(marks)} are marked, but no op is on "
            f'stage {missing}. Number the stages from device_guard("gpu:0") without gaps, or give '
            "pipeline_degree and let the planner fill them."
        )
