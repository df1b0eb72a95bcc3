"""`fleet.util`: small collectives and chores over all workers."""

import warnings
from typing import Any

import numpy as np

from passes.errors import TranspileError, TranspileWarning
from passes.mesh import WITHIN_REPLICA, Mesh
from passes.settings import COUNT
from transpiler.cluster.world import world
from transpiler.runtime.pipeline import Pipeline

_EXTREMES = {"max": np.max, "min": np.min}


class UtilBase:
    """As in Paddle, a worker is a rank, not a replica."""

    def all_reduce(self, input: Any, mode: str = "sum", comm_world: str = "worker") -> np.ndarray:
        """The element-wise "sum", "mean", "max" or "min" over workers."""
        _check_workers(comm_world)
        if mode in ("sum", "mean"):
            return np.asarray((world().reduce_sum if mode == "sum" else world().reduce_mean)(input))
        if mode not in _EXTREMES:
            raise TranspileError(f'mode is {mode!r}. Give "sum", "mean", "max" or "min".')
        values = world().all_gather(input)
        try:
            return np.asarray(_EXTREMES[mode](np.stack(values), axis=0))
        except (TypeError, ValueError) as error:
            raise TranspileError(
                f"all_reduce needs numbers of the same shape on every rank: {error}"
            ) from None

    def all_gather(self, input: Any, comm_world: str = "worker") -> list[Any]:
        _check_workers(comm_world)
        return world().all_gather(input)

    def barrier(self, comm_world: str = "worker") -> None:
        _check_workers(comm_world)
        world().barrier()

    def get_file_shard(
        self,
        files: list[str],
        pipeline_degree: int | None = None,
        *,
        tensor_degree: int = 1,
        context_degree: int = 1,
    ) -> list[str]:
        """This worker's run of `files`. With `pipeline_degree`, a replica's ranks get the same."""
        if not isinstance(files, list):
            raise TranspileError(f"files is a {type(files).__name__}, but must be a list.")
        ranks = 1 if pipeline_degree is None else COUNT("pipeline_degree", pipeline_degree)
        job = world()
        inner = COUNT("context_degree", context_degree), COUNT("tensor_degree", tensor_degree)
        replica = Mesh(1, ranks, *inner)
        if pipeline_degree is None and replica.size == 1:
            _warn_if_pipelined()
        if (mesh := Mesh.filling(job.size, pipeline=replica.size)) is None:
            raise TranspileError(
                f"The world size, {job.size}, is not a multiple of {_degrees(replica)}."
            )
        each, extra = divmod(len(files), mesh.data)
        own = mesh.coordinates(job.rank).data
        start = own * each + min(own, extra)
        return files[start : start + each + (own < extra)]

    def print_on_rank(self, message: str, rank_id: int) -> None:
        if world().rank == rank_id:
            print(message)


def _check_workers(comm_world: str) -> None:
    if comm_world not in ("worker", "all"):
        raise TranspileError(
            f'comm_world is {comm_world!r}, but collective mode has only workers. Give "worker".'
        )


def _degrees(mesh: Mesh) -> str:
    inner = (f", {axis}_degree={n}" for axis in WITHIN_REPLICA if (n := getattr(mesh, axis)) > 1)
    return f"pipeline_degree={mesh.pipeline}{''.join(inner)}"


def _warn_if_pipelined() -> None:
    mesh = max((p.mesh for p in Pipeline.alive), key=lambda x: x.size // x.data, default=Mesh())
    if mesh.size > mesh.data:
        warnings.warn(
            "get_file_shard gives each rank other files, but the ranks of one pipeline need the "
            f"same rows. For training data, call get_file_shard(files, {_degrees(mesh)}).",
            TranspileWarning,
            stacklevel=3,
        )
