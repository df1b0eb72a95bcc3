"""The host's ops that send rows to their experts' replicas and back, with no padding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from transpiler.bindings import device_memory as memory
from transpiler.bindings import tensors
from transpiler.bindings.tensors import Tensor
from transpiler.comm.group import Parts
from transpiler.runtime.host_ops import HOST_OPS, Host


@dataclass(frozen=True)
class Route:
    sent: list[int]  # rows, by replica of the group
    received: list[int]
    # Rows arrive by replica, and an expert needs its own together. None if that is the same order.
    by_expert: Tensor | None = None
    by_replica: Tensor | None = None


@HOST_OPS.add
def route(
    host: Host, experts: Tensor | None = None, *, ring_id: int, replicas: int
) -> list[Route | Tensor]:
    (count,), place = host.types[host.op.outputs[0]].shape, host.device.place
    host.drain()
    own = tensors.to_array(experts) if experts and experts._numel() else np.zeros(0, "int64")
    sent, each = np.bincount(own, minlength=count).reshape(replicas, -1), [1] * replicas
    arrived = _exchanged(host, tensors.from_array(sent, place), 0, each, each)
    host.drain()
    received = tensors.to_array(arrived)
    numbers = np.repeat(np.tile(np.arange(count // replicas), replicas), received.ravel())
    order = np.argsort(numbers, kind="stable")
    orders = [] if np.array_equal(numbers[order], numbers) else [order, np.argsort(order)]
    there, *indices = memory.upload([numbers[order], *orders], place)
    return [Route(sent.sum(1).tolist(), received.sum(1).tolist(), *indices), there]


@HOST_OPS.add
def dispatch(host: Host, route: Route, x: Tensor | None = None, *, ring_id: int) -> list[Tensor]:
    type = host.types[host.op.outputs[0]]
    x = x or tensors.hollow(type.dtype, [max(size, 0) for size in type.shape])
    dim = type.shape.index(-1)
    arrived = _exchanged(host, x, dim, route.sent, route.received)
    return [_in_order(host, arrived, dim, route.by_expert)]


@HOST_OPS.add
def combine(host: Host, route: Route, x: Tensor, *, ring_id: int) -> list[Tensor]:
    dim = host.types[host.op.outputs[0]].shape.index(-1)
    leaving = _in_order(host, x, dim, route.by_replica)
    return [_exchanged(host, leaving, dim, route.received, route.sent)]


def _in_order(host: Host, x: Tensor, dim: int, order: Tensor | None) -> Tensor:
    return x if order is None else memory.take(x, order, dim, host.device.place)


def _exchanged(
    host: Host, x: Tensor, dim: int, sent: Sequence[int], received: Sequence[int]
) -> Tensor:
    """The counts are of rows along `dim`, before which all sizes are 1."""
    (dtype, shape), place = memory.signature(x), host.device.place
    width, group = math.prod(shape[dim + 1 :]), host.groups[host.op.attrs["ring_id"]]
    given = x if sum(sent) else memory.empty((dtype, shape), place)
    result = memory.empty((dtype, (*shape[:dim], sum(received), *shape[dim + 1 :])), place)
    host.await_kernels()
    leaving, arriving = ([rows * width for rows in each] for each in (sent, received))
    group.all_to_all(Parts(given, leaving), Parts(result, arriving), host.context.task)
    group.wait(host.context.task)
    return result
