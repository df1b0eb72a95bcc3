"""What the runtime asks of a ring, whichever backend carries it."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

Tensor = Any  # Paddle's DenseTensor, on this rank's device


class Parts(NamedTuple):
    """A tensor whose memory is one part for each rank of a ring, in order. A part may be empty."""

    tensor: Tensor
    counts: Sequence[int]  # of elements


class Group:
    """The ranks of one ring. `task` says what the caller is doing, for error messages.

    Every call may block until the peers make theirs, or may return before the data has moved:
    results are valid, and inputs may be overwritten, only after `wait`. The caller may drop its
    reference to a tensor as soon as it has handed it over.
    """

    def send(
        self, tensors: Sequence[Tensor], task: str, kind: Hashable = None, sizes: Sequence[int] = ()
    ) -> None:
        """Sends one message from a pair ring's first rank. Any dtypes and shapes may be mixed.

        Both ends may name a `kind`, if all messages of that kind have the same dtypes and shapes.
        They also have the same values at the positions `sizes`.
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

    def all_gather(self, tensors: Sequence[Parts], task: str) -> None:
        """Overwrites each other rank's part, in place, with what that rank has there."""
        raise TypeError("a pair ring has no collectives")

    def reduce_scatter(
        self, tensors: Sequence[Parts], task: str, wire_dtype: str | None = None
    ) -> None:
        """Makes this rank's part, in place, the sum over all ranks. The tensors have one dtype.

        Afterwards, the other parts hold nothing of use.
        """
        raise TypeError("a pair ring has no collectives")

    def all_to_all(self, sent: Parts, received: Parts, task: str) -> None:
        """Sends each part to its rank. Each part of `received` gets what its rank has sent here."""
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
