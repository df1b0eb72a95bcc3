"""Paddle's own idea of this process's rank."""

from paddle.distributed import parallel


def reread_rank() -> None:
    """Makes `paddle.distributed.get_rank` and its kin read the environment again: they cache it."""
    parallel._global_parallel_env = None
