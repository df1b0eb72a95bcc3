"""Rings on a device's own library (NCCL, BKCL or XCCL), issued from one host thread.

These libraries wait for ever for a peer that does not come, and then so does any wait for the
device. So the members first meet on the host, which notices faults and keeps the time. After that
the host polls for a transfer's end: no stream is ever made to wait for an unfinished one.
"""

import json
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle

from passes.errors import PeerError
from transpiler.bindings import device_memory as memory
from transpiler.bindings.device_collectives import Collectives, Work
from transpiler.bindings.tensors import from_array, to_array
from transpiler.comm.exchange import exchange
from transpiler.comm.group import Group, Tensor
from transpiler.comm.peers import Peers
from transpiler.devices import Accelerator

_PACK_UP_TO_BYTES = 64 << 10  # a larger tensor is worth a transfer of its own, with no copy
_ALIGNMENT = 256  # as Paddle's allocators give, and some kernels assume
_SPIN_SECONDS = 2e-4
_POLL_SECONDS = 5e-5
_SENDER, _RECEIVER = 0, 1


class _Layout:
    """How a message travels: its small tensors in one pack, and each of the others alone."""

    def __init__(self, signatures: Sequence[memory.Signature]) -> None:
        self.signatures = signatures
        sizes = [memory.byte_count(signature) for signature in signatures]
        small = [index for index, size in enumerate(sizes) if 0 < size <= _PACK_UP_TO_BYTES]
        self.offsets: dict[int, int] = {}  # in the pack, by the tensor's index
        self.pack_bytes = 0
        if len(small) > 1:
            for index in small:
                self.offsets[index] = self.pack_bytes
                self.pack_bytes += sizes[index] + -sizes[index] % _ALIGNMENT
        self.alone = [i for i, size in enumerate(sizes) if size and i not in self.offsets]

    def views(self, pack: Tensor, place: Any) -> dict[int, Tensor]:
        return {
            index: memory.view(pack, offset, self.signatures[index], place)
            for index, offset in self.offsets.items()
        }


class _Transfer(NamedTuple):
    task: Work
    tensor: Tensor  # held, so that its memory is not reused while the transfer runs


class DeviceGroup(Group):
    """A `Group` whose calls return once the members have met, before the data has moved.

    A message opens with a notice of 8 bytes: the length of a header with its dtypes and shapes,
    or 0 if those are the previous message's. Data travels as bytes, which every library carries.
    `siblings` lists all the device's groups.
    """

    def __init__(
        self,
        end: Collectives,
        device: Accelerator,
        peers: Peers,
        ranks: Sequence[int],
        siblings: Sequence["DeviceGroup"],
    ) -> None:
        self._end, self._device, self._siblings = end, device, siblings
        self._peers, self._ranks, self._place = peers, ranks, device.place
        self._patience = paddle.distributed.ParallelEnv().pg_timeout / 1000
        self._layout = _Layout([])
        self._in_flight: deque[_Transfer] = deque()
        self._write_backs: list[tuple[Tensor, Tensor]] = []  # the caller's tensor, its stand-in
        self.before_host_copy("opening a ring")
        self._no_header = self._notice(0)

    @property
    def is_busy(self) -> bool:
        """Whether a transfer has not been seen to end. It does not ask the device."""
        return bool(self._in_flight)

    def forget_finished(self) -> None:
        while self._in_flight and self._in_flight[0].task.is_completed():
            self._in_flight.popleft()

    def before_host_copy(self, task: str) -> None:
        for group in self._siblings:
            group._await_transfers(task)

    def send(self, tensors: Sequence[Tensor], task: str) -> None:
        signatures = [memory.signature(tensor) for tensor in tensors]
        parts, layout = [self._no_header], self._layout
        self._before_copying(tensors, task)
        if signatures != layout.signatures:
            self.before_host_copy(task)
            layout = _Layout(signatures)
            header = np.frombuffer(json.dumps(signatures).encode(), np.uint8)
            parts = [self._notice(header.size), from_array(header, self._place)]
        if layout.pack_bytes:
            parts.append(memory.empty_bytes(layout.pack_bytes, self._place))
            for index, slot in layout.views(parts[-1], self._place).items():
                memory.copy_into(slot, tensors[index])
        parts += [self._bytes_of(tensors[index]) for index in layout.alone]
        self._begin(task)
        self._layout = layout
        for part in parts:
            self._issue(self._end.send, part, _RECEIVER)

    def recv(self, task: str) -> list[Tensor]:
        self._begin(task)
        header_bytes = int.from_bytes(self._read(8, task), "little")
        if header_bytes:
            self._layout = _Layout(json.loads(self._read(header_bytes, task)))
        layout, packed = self._layout, {}
        if layout.pack_bytes:
            pack = memory.empty_bytes(layout.pack_bytes, self._place)
            self._issue(self._end.recv, pack, _SENDER)
            packed = layout.views(pack, self._place)
        tensors = [
            packed[index] if index in packed else memory.empty(signature, self._place)
            for index, signature in enumerate(layout.signatures)
        ]
        for index in layout.alone:
            self._issue(self._end.recv, self._bytes_of(tensors[index]), _SENDER)
        return tensors

    def all_reduce(
        self, tensor: Tensor, task: str, op: str = "sum", wire_dtype: str | None = None
    ) -> None:
        if not memory.byte_count(memory.signature(tensor)):
            return
        self._before_copying([tensor], task)
        wire = memory.on_place(tensor, self._place)
        is_cast = wire_dtype is not None and memory.float_type(tensor) not in (None, wire_dtype)
        if wire_dtype is not None and is_cast:
            wire = self._cast(wire, wire_dtype)
        self._begin(task)
        self._issue(self._end.all_reduce, wire, op)
        if is_cast or not memory.is_on(tensor, self._place):
            self._write_backs.append((memory.alias(tensor), wire))

    def broadcast(self, tensors: Sequence[Tensor], root: int, task: str) -> None:
        self._before_copying(tensors, task)
        filled = [tensor for tensor in tensors if memory.byte_count(memory.signature(tensor))]
        wires = [memory.on_place(tensor, self._place) for tensor in filled]
        self._begin(task)
        for tensor, wire in zip(filled, wires):
            self._issue(self._end.broadcast, self._bytes_of(wire), root)
            if not memory.is_on(tensor, self._place):
                self._write_backs.append((memory.alias(tensor), wire))

    def wait(self, task: str) -> None:
        self._finish_transfers(task)
        self._before_copying([tensor for tensor, _ in self._write_backs], task)
        for tensor, wire in self._write_backs:
            dtype = memory.float_type(tensor)
            is_cast = dtype != memory.float_type(wire)
            memory.copy_into(tensor, self._cast(wire, dtype) if dtype and is_cast else wire)
        self._write_backs.clear()

    def _begin(self, task: str) -> None:
        self.forget_finished()
        tag = f"a call on ring {self._ranks[0]}-{self._ranks[-1]}"
        exchange(self._peers, self._ranks, tag, None, task)

    def _before_copying(self, tensors: Sequence[Tensor], task: str) -> None:
        if not all(memory.is_on(tensor, self._place) for tensor in tensors):
            self.before_host_copy(task)

    def _issue(self, call: Callable[[Tensor, Any], Work], tensor: Tensor, argument: Any) -> None:
        self._in_flight.append(_Transfer(call(tensor, argument), tensor))
        self._peers.watchdog.arm()

    def _finish_transfers(self, task: str) -> None:
        if self._in_flight:
            self._await_transfers(task)
            self._in_flight[-1].task.wait()
            self._in_flight.clear()

    def _await_transfers(self, task: str) -> None:
        if not self._in_flight:
            return
        last, start = self._in_flight[-1].task, time.monotonic()  # one stream runs them in order
        while not last.is_completed():
            self._peers.check_transfer(self._ranks, task)
            waited = time.monotonic() - start
            if waited > self._patience:
                raise PeerError(
                    f"A {self._device.backend} transfer had not ended after {self._patience:g} s, "
                    f"at {task}, though all its ranks began it. Check the devices and the links "
                    "between them. PADDLE_PG_TIMEOUT sets this limit, in milliseconds."
                )
            # Even a sleep of 0 lets the threads that watch the peers run.
            time.sleep(0 if waited < _SPIN_SECONDS else _POLL_SECONDS)

    def _read(self, count: int, task: str) -> bytes:
        buffer = memory.empty_bytes(count, self._place)
        self._issue(self._end.recv, buffer, _SENDER)
        self._finish_transfers(task)
        self.before_host_copy(task)
        return to_array(buffer).tobytes()

    def _notice(self, header_bytes: int) -> Tensor:
        return from_array(np.array([header_bytes], "<i8").view(np.uint8), self._place)

    def _bytes_of(self, tensor: Tensor) -> Tensor:
        # What an op without a device kernel computes stays on the host.
        return memory.as_bytes(memory.on_place(tensor, self._place), self._place)

    def _cast(self, tensor: Tensor, dtype: str) -> Tensor:
        converted = memory.cast(tensor, dtype, self._place)
        self._device.after_section()
        self._device.synchronize()
        return converted
