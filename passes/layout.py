"""Reconciles the stage marks, the settings and the world size."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from passes.errors import TranspileError
from passes.mesh import Mesh, ShardGroup
from passes.settings import Settings
from passes.words import plural


@dataclass(frozen=True)
class Layout:
    mesh: Mesh
    stages: int
    degree: int  # the pipeline ranks that the plan is for; a world of one stands in for them all
    planned: bool = False  # the marks leave cuts for the planner to make


def resolve_mesh(marks: Collection[int], settings: Settings, world_size: int) -> Mesh:
    degree = resolve_layout(marks, settings, Mesh()).degree
    inner = {"tensor": settings.tensor_degree, "context": settings.context_degree}
    mesh, size = Mesh.filling(world_size, pipeline=degree, **inner), Mesh(1, degree, **inner).size
    if mesh is None and (stated := {axis: n for axis, n in inner.items() if n > 1}):
        axis, own = [*stated.items()][-1]
        fitting = [n for n in range(1, world_size + 1) if world_size % (n * size // own) == 0]
        others = f", or give {axis}_degree as {' or '.join(map(str, fitting))}" if fitting else ""
        degrees = " times ".join(f"{axis}_degree={n}" for axis, n in stated.items())
        raise TranspileError(
            f"The world size, {world_size}, is not a multiple of the {size} ranks in one replica: "
            f"{degrees} on each of {degree} pipeline ranks. Start "
            f"{size}, {2 * size}, {3 * size}, ... ranks{others}."
        )
    if mesh is None:
        raise TranspileError(
            f"The world size, {world_size}, is not a multiple of the {degree} ranks in one "
            f"pipeline. Start a multiple of {degree} ranks, or change the number of stages."
        )
    if world_size > 1:
        _check_stated_degrees(settings, mesh)
        _check_expert_degree(settings.expert_degree, mesh)
    return mesh


def shard_groups(settings: Settings, mesh: Mesh) -> list[ShardGroup]:
    """In the order in which they cut the state."""
    if not settings.sharding:
        return []
    parts = min(settings.hybrid_configs.sharding_degree or mesh.data, mesh.data)
    groups = [ShardGroup("context", mesh.context), ShardGroup("data", parts, mesh.data // parts)]
    return [each._replace(stage=settings.sharding_stage) for each in groups if each.parts > 1]


def resolve_layout(marks: Collection[int], settings: Settings, mesh: Mesh) -> Layout:
    if not settings.pipeline:
        return Layout(mesh, 1, 1)
    marked = max(marks, default=0) + 1
    chunks = settings.chunks or (2 if settings.schedule_mode == "ZBV" else 1)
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
    return Layout(mesh, stages, degree, planned=stages > max(len(marks), 1))


def _check_stated_degrees(settings: Settings, mesh: Mesh) -> None:
    data, sharding = settings.hybrid_configs.dp_degree, settings.hybrid_configs.sharding_degree
    groups, rest = divmod(mesh.data, sharding or 1)
    if (sharding or 1) > 1 and not rest and data in (None, groups):
        return
    if (sharding or 1) > 1 and (data or 1) > 1:
        wanted = replace(mesh, data=(data or 1) * (sharding or 1))
        raise TranspileError(
            f"dp_degree={data} with sharding_degree={sharding} makes {wanted.data} replicas, but "
            f"the job has {mesh.data}. Start {wanted.size} ranks, or leave dp_degree out."
        )
    for name, degree in (("dp_degree", data), ("sharding_degree", sharding)):
        # A degree of 1 leaves the replicas to the other kind.
        takes_all = degree != 1 or (name == "dp_degree" and not settings.sharding)
        if degree is not None and takes_all and degree != mesh.data:
            divisors = [str(n) for n in range(2, mesh.data + 1) if not mesh.data % n]
            fitting = divisors if name == "sharding_degree" else []
            others = f"give it as {' or '.join(fitting)}, " if fitting else ""
            raise TranspileError(
                f"{name} is {degree}, but {mesh.size} ranks in pipelines of "
                f"{replace(mesh, data=1).size} make {mesh.data} replicas. Start "
                f"{replace(mesh, data=degree).size} ranks, {others}or leave {name} out."
            )


def _check_expert_degree(degree: int, mesh: Mesh) -> None:
    if mesh.data % degree:
        fitting = " or ".join(str(n) for n in range(1, mesh.data + 1) if not mesh.data % n)
        raise TranspileError(
            f"expert_degree is {degree}, which does not divide the job's {mesh.data} "
            f"{plural('replica', mesh.data)}. Start a multiple of "
            f"{replace(mesh, data=degree).size} ranks, or give it as {fitting}."
        )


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
