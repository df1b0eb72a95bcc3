"""Paddle's NCCL, BKCL and XCCL process groups, on dense tensors."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import paddle
from paddle.base import core

from passes.errors import TranspileError
from transpiler.bindings.tensors import Tensor

Work = Any  # `is_completed()` asks the device; `wait()` holds up the compute stream, not the host

_CLASSES = {"nccl": "ProcessGroupNCCL", "bkcl": "ProcessGroupBKCL", "xccl": "ProcessGroupCustom"}
REDUCE_OPS = {"sum": core.ReduceOp.SUM, "max": core.ReduceOp.MAX}


class Collectives:
    """One end of a process group, for one thread.

    A call enqueues its work on the group's stream, after all that is on the compute stream. The
    first call also connects, and blocks until every member makes its own.
    """

    def __init__(
        self, backend: str, place: Any, store: Any, rank: int, size: int, group_id: int
    ) -> None:
        group_class = getattr(core, _CLASSES.get(backend, ""), None)
        if group_class is None:
            raise TranspileError(
                f"This build of Paddle has no {backend} backend. Install one that has, or set "
                "TRANSPILER_BACKEND=gloo to send tensors through the host."
            )
        self.has_own_stream = backend != "bkcl"  # which communicates on the compute stream
        self._place = place
        self._idle_stream: Any = None
        kind = [place.get_device_type()] if backend == "xccl" else []
        # As Paddle's `new_group` passes them: a timeout, an option for the first call, a config.
        more = [paddle.distributed.ParallelEnv().pg_timeout, 0, None] if backend == "nccl" else []
        self._group = group_class.create(store, *kind, rank, size, group_id, *more)
        # Groups take only eager tensors, and making one in static mode crashes.
        with paddle.base.dygraph.guard(place):
            self._eager = [core.eager.Tensor(), core.eager.Tensor()]

    @contextlib.contextmanager
    def only_after(self, event: Any) -> Iterator[None]:
        """Calls that are made meanwhile wait for this event, and not for the compute stream."""
        if not self.has_own_stream:
            yield
            return
        self._idle_stream = self._idle_stream or paddle.device.Stream(self._place)
        self._idle_stream.wait_event(event)
        compute_stream = paddle.device.set_stream(self._idle_stream)
        try:
            yield
        finally:
            paddle.device.set_stream(compute_stream)

    def send(self, tensor: Tensor, destination: int) -> Work:
        return self._enqueue(self._group.send, [tensor], destination)

    def recv(self, tensor: Tensor, source: int) -> Work:
        return self._enqueue(self._group.recv, [tensor], source)

    def all_reduce(self, tensor: Tensor, op: str) -> Work:
        return self._enqueue(self._group.all_reduce, [tensor], REDUCE_OPS[op])

    def broadcast(self, tensor: Tensor, root: int) -> Work:
        return self._enqueue(self._group.broadcast, [tensor], root)

    def all_gather(self, whole: Tensor, own: Tensor) -> Work:
        """The parts are equal in size. `own` may be in its place in `whole`, here and below."""
        return self._enqueue(self._group.all_gather_into_tensor, [whole, own])

    def reduce_scatter(self, whole: Tensor, own: Tensor) -> Work:
        return self._enqueue(self._group.reduce_scatter_tensor, [own, whole], REDUCE_OPS["sum"])

    def all_to_all(
        self, sent: Tensor, counts: Sequence[int], received: Tensor, expected: Sequence[int]
    ) -> Work:
        """The tensors are flat."""
        return self._enqueue(self._group.all_to_all_single, [received, sent], expected, counts)

    def _enqueue(self, call: Any, tensors: Sequence[Tensor], *arguments: Any) -> Work:
        lent = self._eager[: len(tensors)]
        for eager, tensor in zip(lent, tensors):
            eager.get_tensor()._share_data_with(tensor)
        try:
            return call(*lent, *arguments, False)
        finally:
            for eager in lent:
                eager.get_tensor()._clear()
