"""Collectives for a script's own values: metrics, decisions, small arrays."""

import functools
import signal
from typing import Any

import numpy as np

from passes.errors import TranspileError
from transpiler.cluster import interrupts, session
from transpiler.cluster.all_gather import all_gather
from transpiler.cluster.codec import decode, encode
from transpiler.cluster.signals import stop_requests


class World:
    """All the ranks of the job. Every rank makes the same calls, in the same order."""

    def __init__(self, current: session.Session) -> None:
        self._channels = current.channels
        self.rank = current.membership.rank
        self.size = current.membership.size
        self.local_rank = current.membership.local_rank
        self.is_primary = self.rank == 0
        self.is_local_primary = self.local_rank == 0

    def __repr__(self) -> str:
        return f"World(rank={self.rank}, size={self.size}, local_rank={self.local_rank})"

    def barrier(self) -> None:
        """Returns once every rank has called it."""
        self._channels.exchange(range(self.size), "barrier", None, "world().barrier()")

    def stop_requested(self) -> bool:
        """Whether any rank has had SIGTERM, SIGUSR1 or Ctrl-C since the first call.

        That call takes those signals over. All ranks get the same answer. Call it between steps,
        and save and exit when it is true.
        """
        with all_gather("stop_requested()", task="world().stop_requested()") as requested:
            received = stop_requests()
            interrupts.take_over(self._channels)
            requested.own = bool(received), interrupts.is_pending()
        if any(is_interrupted for _, is_interrupted in requested.all):
            interrupts.take()
            received.append(signal.SIGINT)
        return any(map(any, requested.all))

    def reduce_sum(self, x: Any) -> Any:
        """The sum over ranks: a number for a number, and an array for an array or a tensor."""
        return self._reduce("reduce_sum", x, mean=False)

    def reduce_mean(self, x: Any) -> Any:
        """The mean over ranks: a number for a number, and an array for an array or a tensor."""
        return self._reduce("reduce_mean", x, mean=True)

    def all_gather(self, x: Any) -> list[Any]:
        """Every rank's value, in rank order. Values are JSON-like, and may hold arrays."""
        return self._gather("all_gather()", x)

    def broadcast(self, obj: Any, source: int = 0) -> Any:
        """The value of rank `source`. What the other ranks pass is ignored."""
        if not isinstance(source, (int, np.integer)) or not 0 <= source < self.size:
            raise TranspileError(
                f"world().broadcast() got source={source!r}. Give a rank from 0 to {self.size - 1}."
            )
        is_source = self.rank == source or session.current().offline
        return self._gather(f"broadcast(source={source})", obj if is_source else None)[source]

    def _reduce(self, name: str, x: Any, mean: bool) -> Any:
        values = self._gather(f"{name}()", x)
        arrays = [_numbers(value, name, rank) for rank, value in enumerate(values)]
        for rank, array in enumerate(arrays):
            if array.shape != arrays[0].shape:
                raise TranspileError(
                    f"world().{name}() got shape {arrays[0].shape} on rank 0 and {array.shape} on "
                    f"rank {rank}. Give the same shape on every rank, or use all_gather()."
                )
        dtype = np.result_type(*{array.dtype for array in arrays})
        is_whole = dtype.kind in "biu"
        wide = np.int64 if is_whole else np.result_type(dtype, np.float64)
        total = functools.reduce(np.add, (array.astype(wide) for array in arrays))
        result = np.asarray(total / self.size if mean else total, None if is_whole else dtype)
        return result.item() if np.isscalar(x) else result

    def _gather(self, call: str, value: Any) -> list[Any]:
        """A value that cannot travel is refused on all ranks, so that none is left waiting."""
        task = f"world().{call}"
        with all_gather(call, task=task) as values:
            values.arrays = {}
            try:
                values.own = encode(value, values.arrays)
            except (TypeError, RecursionError) as error:
                raise TranspileError(
                    f"{task} cannot send rank {self.rank}'s value: it holds {error}. Give numbers, "
                    "strings, None, arrays or tensors, or lists, tuples and dicts of them."
                ) from None
        return list(map(decode, values.all, values.all_arrays))


def world() -> World:
    """This rank's view of the job. It connects the ranks if `fleet.init` has not."""
    return World(session.start())


def _numbers(value: Any, call: str, rank: int) -> np.ndarray:
    try:
        array = np.asarray(value)
        if array.dtype.kind in "biufc":
            return array
    except ValueError:
        pass  # ragged
    raise TranspileError(
        f"world().{call}() got a {type(value).__name__} on rank {rank}. "
        "Give a number, or an array or tensor of numbers."
    )
