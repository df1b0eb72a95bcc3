"""Checks the degrees of data parallelism that the user stated against the layout."""

from __future__ import annotations

from passes.errors import TranspileError
from passes.layout import Layout
from passes.settings import Settings


def check_degrees(settings: Settings, layout: Layout) -> None:
    """A world of one runs any script, as it does whatever the pipeline degree."""
    data, sharding, replicas = settings.data_degree, settings.sharding_degree, layout.replicas
    if settings.world_size == 1:
        return
    if sharding is not None and sharding > 1 and (data or 1) > 1:
        raise TranspileError(
            f"dp_degree={data} with sharding_degree={sharding} would shard within groups of "
            "replicas, but state is split over all of them. Leave dp_degree out."
        )
    for name, degree in (("dp_degree", data), ("sharding_degree", sharding)):
        # A degree of 1 leaves the replicas to the other kind.
        takes_all = degree != 1 or (name == "dp_degree" and not settings.sharding)
        if degree is not None and takes_all and degree != replicas:
            raise TranspileError(
                f"{name} is {degree}, but {settings.world_size} ranks in pipelines of "
                f"{layout.ranks} make {replicas} replicas. Start {degree * layout.ranks} ranks, "
                f"or leave {name} out."
            )
