"""What the runtime asks of a ring, whichever backend carries it."""

from collections.abc import Sequence
from typing import Any

Tensor = Any  # Paddle's DenseTensor, on this rank's device


class Group:
    """The ranks of one ring. `task` says what the caller is doing, for error messages.

    Every call may block until the peers make theirs, or may return before the data has moved:
    results are valid, and inputs may be overwritten, only after `wait`. The caller has synced the
    compute stream before it hands over a tensor, and may drop its reference straight afterwards.
    """

    def send(self, tensors: Sequence[Tensor], task: str) -> None:
        """Sends one message from a pair ring's first rank. Any dtypes and shapes may be mixed."""
        raise TypeError("only a pair ring's first rank sends")

    def recv(self, task: str) -> list[Tensor]:
        """Takes the next message on a pair ring's second rank, as tensors that the caller owns."""
        raise TypeError("only a pair ring's second rank receives")

    def all_reduce(
        self, tensor: Tensor, task: str, op: str = "sum", wire_dtype: str | None = None
    ) -> None:
        """Reduces in place, by "sum" or "max", to the same bits on every rank.

        With a `wire_dtype`, such as "float16", the values travel in that type.
        """
        raise TypeError("a pair ring has no collectives")

    def broadcast(self, tensors: Sequence[Tensor], root: int, task: str) -> None:
        """Overwrites the tensors, in place, with those of the ring's `root`-th rank."""
        raise TypeError("a pair ring has no collectives")

    def wait(self, task: str) -> None:
        """Returns once everything issued on this ring may be read or overwritten."""

    def before_host_copy(self, task: str) -> None:
        """Returns once the device has no transfer under way, on any ring.

        A copy to or from the host waits for those too, but deaf to faults and holding the GIL.
        """
