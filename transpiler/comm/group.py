"""What the runtime asks of a ring, whichever backend carries it."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

Tensor = Any  # Paddle's DenseTensor, on this rank's device


class Group:
    """The ranks of one ring. `task` says what the caller is doing, for error messages.

    Every call may block until the peers make theirs, or may return before the data has moved:
    results are valid, and inputs may be overwritten, only after `wait`. The caller may drop its
    reference to a tensor as soon as it has handed it over.
    """

    def send(self, tensors: Sequence[Tensor], task: str, kind: Hashable = None) -> None:
        """Sends one message from a pair ring's first rank. Any dtypes and shapes may be mixed.

        Both ends may name a `kind`, if all messages of that kind have the same dtypes and shapes.
        """
        raise TypeError("only a pair ring's first rank sends")

    def recv(self, task: str, kind: Hashable = None) -> list[Tensor]:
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
        """Later kernels may read or overwrite everything that was issued on this ring."""

    def deferred_wait(self) -> Callable[[], None] | None:
        """A `wait` for the messages so far, to be called later. None if they need none."""
        return None

    def before_host_copy(self, task: str) -> None:
        """Returns once the device has no transfer under way, on any ring.

        A copy to or from the host waits for those too, but deaf to faults and holding the GIL.
        """
