"""A stand-in for `paddle.distributed.fleet` in collective mode. Importing it hooks into Paddle."""

from __future__ import annotations

from typing import Any

from paddle.distributed.fleet import DistributedStrategy

from passes.errors import TranspileError
from transpiler.cluster import session
from transpiler.cluster.world import world
from transpiler.optimizer import PipelineOptimizer
from transpiler.strategy import options_of

_strategy: Any = None


def init(
    role_maker: Any = None,
    is_collective: bool = False,
    strategy: Any = None,
    log_level: Any = "INFO",
) -> None:
    """Joins the job, selects this rank's device and sets Paddle's own rank variables."""
    global _strategy
    _strategy = strategy
    session.start()


def distributed_optimizer(
    optimizer: Any, strategy: Any = None, **options: Any
) -> PipelineOptimizer:
    """Wraps an optimizer. Without a strategy here, it takes the one that `init` was given."""
    strategy = strategy or _strategy or DistributedStrategy()
    if not isinstance(strategy, DistributedStrategy):
        raise TranspileError(
            f"The strategy is a {type(strategy).__name__}. Give a fleet.DistributedStrategy."
        )
    return PipelineOptimizer(optimizer, **options_of(strategy, options))


def worker_index() -> int:
    return world().rank


def worker_num() -> int:
    return world().size


def is_first_worker() -> bool:
    return world().is_primary


def local_rank() -> int:
    return world().local_rank


def barrier_worker() -> None:
    world().barrier()
