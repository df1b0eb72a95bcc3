"""A stand-in for `paddle.distributed.fleet` in collective mode. Importing it patches Paddle."""

import functools
import os
from types import SimpleNamespace
from typing import Any

from paddle.distributed import fleet as _paddle_fleet

from passes.errors import TranspileError
from transpiler.cluster import session
from transpiler.cluster.world import world
from transpiler.devices import accelerator
from transpiler.fleet.meta_optimizer import FleetOptimizer, GivenStrategy
from transpiler.fleet.roles import check_collective
from transpiler.fleet.unavailable import unavailable
from transpiler.fleet.worker_util import UtilBase

DistributedStrategy = _paddle_fleet.DistributedStrategy
_PADDLES_OWN = (
    "PaddleCloudRoleMaker UserDefinedRoleMaker Role base utils set_log_level get_log_level_code "
    "get_log_level_name check_memory_usage"
).split()
_FIRST_PORT = 6170  # of the endpoint that Paddle makes up when there is no launcher

util = UtilBase()
metrics = SimpleNamespace(
    **{
        name: functools.partial(getattr(_paddle_fleet.metrics, name), util=util)
        for name in ("acc", "auc", "mae", "max", "min", "mse", "rmse", "sum")
    }
)
_strategy: GivenStrategy | None = None
_optimizer: FleetOptimizer | None = None


def __getattr__(name: str) -> Any:
    return getattr(_paddle_fleet, name) if name in _PADDLES_OWN else unavailable(name)


def init(
    role_maker: Any = None,
    is_collective: bool | None = None,
    strategy: Any = None,
    log_level: int | str | None = None,
) -> None:
    """Joins the job, selects this rank's device and sets Paddle's own rank variables."""
    global _strategy, _optimizer
    check_collective(role_maker, is_collective)
    _strategy = None if strategy is None else GivenStrategy(strategy, "fleet.init")
    _optimizer = None
    if log_level is not None:
        _paddle_fleet.set_log_level(log_level)
    session.start()


def distributed_optimizer(optimizer: Any, strategy: Any = None, **options: Any) -> FleetOptimizer:
    """Wraps an optimizer. Without a strategy here, it takes the one that `init` was given."""
    global _optimizer
    given, _optimizer = _strategy, None
    if strategy is not None or given is None:
        strategy = DistributedStrategy() if strategy is None else strategy
        given = GivenStrategy(strategy, "fleet.distributed_optimizer")
    _optimizer = FleetOptimizer(optimizer, given, options)
    return _optimizer


def minimize(
    loss: Any, startup_program: Any = None, parameter_list: Any = None, no_grad_set: Any = None
) -> tuple[list[Any], list[tuple[Any, Any]]]:
    """`minimize` of the optimizer that `distributed_optimizer` last returned."""
    if _optimizer is None:
        raise TranspileError(
            "fleet.minimize has no optimizer. Call fleet.distributed_optimizer(optimizer) first."
        )
    return _optimizer.minimize(loss, startup_program, parameter_list, no_grad_set)


def worker_index() -> int:
    return world().rank


def worker_num() -> int:
    return world().size


def is_first_worker() -> bool:
    return world().is_primary


def local_rank() -> int:
    return world().local_rank


rank, rank_in_node = worker_index, local_rank
nranks = world_size = worker_num


def worker_endpoints(to_string: bool = False) -> list[str] | str:
    """Every rank's "host:port", in rank order."""
    size = worker_num()
    endpoints = os.environ.get("PADDLE_TRAINER_ENDPOINTS", "").split(",")
    if len(endpoints) != size or not all(endpoints):  # nothing listens: one rank, or a pretence
        endpoints = [f"127.0.0.1:{_FIRST_PORT + index}" for index in range(size)]
    return ",".join(endpoints) if to_string else endpoints


def node_num() -> int:
    return len({endpoint.rpartition(":")[0] for endpoint in worker_endpoints()})


def local_device_ids() -> str:
    """This rank's device number. As in Paddle, it is text."""
    job = session.start()
    own = job.membership.local_rank if job.offline else accelerator().index
    return os.environ.get("PADDLE_LOCAL_DEVICE_IDS", str(own))


def world_device_ids() -> str | None:
    """As in Paddle, None unless the launcher has set PADDLE_WORLD_DEVICE_IDS."""
    return os.environ.get("PADDLE_WORLD_DEVICE_IDS")


def barrier_worker() -> None:
    util.barrier()


def all_reduce(input: Any, mode: str = "sum") -> Any:
    return util.all_reduce(input, mode)


# Scripts that serve both of Paddle's modes ask these, and call the last two in any case.


def is_worker() -> bool:
    return True


def is_server() -> bool:
    return False


is_coordinator = is_server


def server_num() -> int:
    return 0


def server_endpoints(to_string: bool = False) -> list[str] | str:
    return "" if to_string else []


def init_worker(scopes: Any = None) -> None:
    """Does nothing, as in Paddle's collective mode."""


def stop_worker() -> None:
    """Does nothing, as in Paddle's collective mode. A rank leaves the job when it exits."""
