"""The ops that the host performs: transfers, stream syncs, seeds, gates, offload and buckets."""

import functools
import hashlib
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from passes.analysis.steady_shapes import Edge
from passes.ir import Op, Type
from passes.mesh import Axes
from passes.ops.inserted import Implementations
from passes.sections import Section
from passes.sharding import Sharding
from transpiler.bindings import device_memory, tensors
from transpiler.bindings.tensors import Tensor
from transpiler.comm.group import Group
from transpiler.devices import Accelerator
from transpiler.devices.base import orders_transfers
from transpiler.runtime.eager_code import EagerCode
from transpiler.runtime.offload import Copier
from transpiler.runtime.row_parts import ALL_ROWS, RowParts, cut_rows


class SectionSkipped(Exception):
    """A gate ends its section here."""


@dataclass
class StepContext:
    """Where a step stands."""

    seed: int = 0
    step: int = 0
    shared_seed: int = 0  # the first rank's
    replica_rows: tuple[int, ...] = ()
    rows: tuple[int, int, int] = (0, 0, 0)  # the micro-batch's start and stop, and the batch's rows
    lengths: Mapping[str, int] = field(default_factory=dict)  # of the feed, for `Shard.length`
    micro_batch: int = 0
    eager: EagerCode | None = None
    task: str = ""  # for messages about who waited for whom
    # Micro-batches with equal `shapes` send the same shapes along the `steady` edges.
    shapes: Hashable = None
    steady: frozenset[Edge] = frozenset()
    sizes: frozenset[str] = frozenset()  # and the same values for these


@dataclass
class Host:
    groups: Mapping[int, Group]
    device: Accelerator
    types: Mapping[str, Type]
    shardings: Mapping[str, Sharding]
    at: Axes
    zeros: Callable[[Type, Tensor | None], Tensor]  # makes a tensor of zeros, or clears one
    context: StepContext = field(default_factory=StepContext)
    buckets: dict[tuple[str, ...], tuple[Tensor, list[Tensor]]] = field(default_factory=dict)
    op: Op = field(default=Op(""))  # the one that it is performing
    arrivals: dict[int, list[Callable[[], None]]] = field(default_factory=dict)  # by micro-batch

    @functools.cached_property
    def copier(self) -> Copier:
        return Copier(self.device)

    def perform(self, op: Op, inputs: list[Tensor]) -> list[Tensor] | None:
        """Returns the values that the op defines."""
        self.op = op
        defined: list[Tensor] | None = HOST_OPS.apply(op, self, inputs)
        return defined

    def drain(self) -> None:
        """Waits for the device, as a copy to or from it would. Any ring answers for all."""
        if self.groups:
            next(iter(self.groups.values())).before_host_copy(self.context.task)
        self.device.synchronize()
        if "copier" in vars(self):
            self.copier.finish()

    def await_kernels(self) -> None:
        """Makes the transfer that follows wait for the kernels that have been issued."""
        self.device.after_section()
        if not orders_transfers(self.device):
            self.drain()

    def await_arrivals(self) -> None:
        """Holds up the compute stream until the micro-batch's messages are there."""
        for wait in self.arrivals.pop(self.context.micro_batch, ()):
            wait()

    def kind_of(self, edge: Edge) -> Hashable:
        return (self.context.shapes, edge) if edge in self.context.steady else None


HOST_OPS = Implementations()


@HOST_OPS.add
def send_v2(host: Host, *values: Tensor, ring_id: int, peer: int) -> None:
    kind = host.kind_of((host.op.stage, host.op.peer_stage))
    sizes = [place for place, name in enumerate(host.op.inputs) if name in host.context.sizes]
    host.groups[ring_id].send(list(values), host.context.task, kind, sizes)


@HOST_OPS.add
def recv_v2(host: Host, *, ring_id: int, peer: int) -> list[Tensor]:
    kind = host.kind_of((host.op.peer_stage, host.op.stage))
    return host.groups[ring_id].recv(host.context.task, kind)


@HOST_OPS.add
def all_reduce(host: Host, *values: Tensor, ring_id: int, reduce: str, wire_dtype: str) -> None:
    bucket = host.buckets.get(host.op.inputs)
    reduced = bucket[:1] if bucket else values
    for tensor in reduced:
        host.groups[ring_id].all_reduce(tensor, host.context.task, reduce, wire_dtype)


@HOST_OPS.add
def broadcast(host: Host, *values: Tensor, ring_id: int, root: int) -> None:
    host.groups[ring_id].broadcast(list(values), root, host.context.task)


@HOST_OPS.add
def c_sync_calc_stream(host: Host) -> None:
    host.await_kernels()


@HOST_OPS.add
def c_sync_comm_stream(host: Host, *, ring_id: int) -> None:
    if host.op.section != Section.RECV:
        host.groups[ring_id].wait(host.context.task)
    elif wait := host.groups[ring_id].deferred_wait():  # other micro-batches need not wait
        host.arrivals.setdefault(host.context.micro_batch, []).append(wait)


@HOST_OPS.add
def seed(host: Host, *, stream: int, shared: bool, split: tuple[str, ...]) -> None:
    context = host.context
    # Replicas may be seeded differently, but what has no rows must be the same on all.
    own = (context.shared_seed,) if shared else (context.seed, host.at.data, context.micro_batch)
    part = [getattr(host.at, axis) for axis in split]
    text = repr((context.step, stream, *own, *part)).encode()
    host.device.manual_seed(int.from_bytes(hashlib.blake2s(text).digest()[:7], "little"))


@HOST_OPS.add
def skip_if(host: Host, condition: Tensor) -> None:
    host.drain()
    if tensors.to_array(condition).any():
        raise SectionSkipped


@HOST_OPS.add
def skip_unless_due(host: Host, *, period: int, begin: int) -> None:
    past_begin = host.context.step + 1 - begin
    if past_begin > 0 and past_begin % period:
        raise SectionSkipped


@HOST_OPS.add
def no_rows(host: Host, *, axis: int, blocks: int) -> list[Tensor]:
    (name,) = host.op.outputs
    return [RowParts(name, host.types[name], axis, blocks)]


@HOST_OPS.add
def collect_rows(host: Host, parts: RowParts, x: Tensor) -> None:
    parts.own[host.context.micro_batch] = x


@HOST_OPS.add
def all_gather_rows(host: Host, parts: RowParts, *, ring_id: int) -> None:
    at = host.context
    host.drain()
    parts.all_gather(host.groups[ring_id], len(at.replica_rows), host.at.data, host.device, at.task)


@HOST_OPS.add
def keep_own_rows(host: Host, parts: RowParts) -> None:
    """There is nothing to do: the list has this replica's micro-batches."""


@HOST_OPS.add
def join_batch(host: Host, parts: RowParts) -> list[Tensor]:
    host.drain()
    return [parts.join(host.device)]


@HOST_OPS.add
def own_rows(
    host: Host, x: Tensor, parts: RowParts | None = None, *, axis: int, blocks: int
) -> list[Tensor]:
    bounds = parts.bounds[host.context.micro_batch] if parts else host.context.rows
    if bounds == ALL_ROWS:
        return [x]
    host.drain()
    own = cut_rows(tensors.to_array(x), axis, blocks, bounds)
    return [tensors.from_array(own, host.device.place)]


@HOST_OPS.add
def offload(host: Host, *values: Tensor) -> list[Tensor]:
    copies = [_room_for(each, host.device.host_place) for each in values]
    host.await_kernels()
    host.copier.to_host(copies, values)
    return copies


@HOST_OPS.add
def offload_into(host: Host, *operands: Tensor) -> None:
    targets, place = operands[: len(operands) // 2], host.device.host_place
    sources = [*map(device_memory.alias, operands[len(targets) :])]
    for target in targets:
        if not device_memory.is_on(target, place):  # it is new, or the script has made it
            target._share_data_nocheck_with(_room_for(target, place))
    host.await_kernels()
    host.copier.to_host(targets, sources)


@HOST_OPS.add
def prefetch(host: Host, *values: Tensor) -> list[Tensor]:
    copies = [_room_for(each, host.device.place) for each in values]
    host.await_kernels()
    host.copier.to_device(copies, values)
    return copies


@HOST_OPS.add
def reload(host: Host, *values: Tensor) -> list[Tensor]:
    host.copier.await_arrival(values)
    return list(values)


def _room_for(tensor: Tensor, place: Any) -> Tensor:
    """One that holds nothing stands for its own copy."""
    is_full = device_memory.has_data(tensor)
    return device_memory.empty(device_memory.signature(tensor), place) if is_full else tensor


@HOST_OPS.add
def zero_bucket(host: Host) -> list[Tensor]:
    types = [host.types[name] for name in host.op.outputs]
    flat, views = host.buckets.get(host.op.outputs, (None, []))
    flat = host.zeros(Type(types[0].dtype, (sum(type.size for type in types),)), flat)
    if not views:
        starts = accumulate((type.size for type in types), initial=0)
        views = [tensors.view(flat, start, type.shape) for start, type in zip(starts, types)]
        host.buckets[host.op.outputs] = flat, views
    return views
