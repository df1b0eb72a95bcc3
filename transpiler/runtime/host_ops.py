"""The ops that the host performs: transfers, stream syncs, seeds, gates and gradient buckets."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from passes.ir import Op, Type
from transpiler.bindings import tensors
from transpiler.bindings.tensors import Tensor
from transpiler.comm.group import Group
from transpiler.devices import Accelerator


class SectionSkipped(Exception):
    """A gate ends its section here."""


@dataclass
class Moment:
    """Where a step stands."""

    seed: int = 0
    step: int = 0
    replica: int = 0
    micro_batch: int = 0
    task: str = ""  # for messages about who waited for whom


@dataclass
class Host:
    """Each method performs the op of its name, and returns the values that the op defines."""

    groups: Mapping[int, Group]
    device: Accelerator
    types: Mapping[str, Type]
    zeros: Callable[[Type, Tensor | None], Tensor]  # makes a tensor of zeros, or clears one
    now: Moment = field(default_factory=Moment)
    _buckets: dict[tuple[str, ...], tuple[Tensor, list[Tensor]]] = field(default_factory=dict)

    def send_v2(self, op: Op, inputs: list[Tensor]) -> None:
        self.groups[op.attrs["ring_id"]].send(inputs, self.now.task)

    def recv_v2(self, op: Op, inputs: list[Tensor]) -> list[Tensor]:
        return self.groups[op.attrs["ring_id"]].recv(self.now.task)

    def all_reduce(self, op: Op, inputs: list[Tensor]) -> None:
        group, bucket = self.groups[op.attrs["ring_id"]], self._buckets.get(op.inputs)
        for tensor in [bucket[0]] if bucket else inputs:
            how, wire_dtype = op.attrs.get("reduce", "sum"), op.attrs.get("wire_dtype")
            group.all_reduce(tensor, self.now.task, how, wire_dtype)

    def broadcast(self, op: Op, inputs: list[Tensor]) -> None:
        self.groups[op.attrs["ring_id"]].broadcast(inputs, op.attrs["root"], self.now.task)

    def c_sync_calc_stream(self, op: Op, inputs: list[Tensor]) -> None:
        self.device.synchronize()

    def c_sync_comm_stream(self, op: Op, inputs: list[Tensor]) -> None:
        self.groups[op.attrs["ring_id"]].wait(self.now.task)

    def seed(self, op: Op, inputs: list[Tensor]) -> None:
        now = self.now
        # Replicas may be seeded differently, but noise in the optimizer must be the same on all.
        own = () if op.attrs["shared"] else (now.seed, now.replica, now.micro_batch)
        text = repr((now.step, op.attrs["stream"], *own)).encode()
        self.device.manual_seed(int.from_bytes(hashlib.blake2s(text).digest()[:7], "little"))

    def skip_if(self, op: Op, inputs: list[Tensor]) -> None:
        self.device.synchronize()
        if tensors.to_array(inputs[0]).any():
            raise SectionSkipped

    def skip_unless_due(self, op: Op, inputs: list[Tensor]) -> None:
        """Lets the first `begin` steps pass, and then every `period`-th."""
        past_begin = self.now.step + 1 - op.attrs.get("begin", 0)
        if past_begin > 0 and past_begin % op.attrs["period"]:
            raise SectionSkipped

    def fill_constant(self, op: Op, inputs: list[Tensor]) -> list[Tensor]:
        """Clears a bucket: tensors side by side in one buffer, which is kept from step to step."""
        types = [self.types[name] for name in op.outputs]
        whole = Type(types[0].dtype, (sum(type.size for type in types),))
        flat, views = self._buckets.get(op.outputs, (None, []))
        flat = self.zeros(whole, flat)
        if not views:
            start = 0
            for type in types:
                views.append(tensors.view(flat, start, type.shape))
                start += type.size
            self._buckets[op.outputs] = flat, views
        return views
