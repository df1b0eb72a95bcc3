"""Rings on a device's own library (NCCL, BKCL or XCCL), issued from one host thread.

A call only queues work, and events order the streams. These libraries wait for ever for a peer that
does not come, and then so does any wait for the device. So where the host must wait, it polls, and
meanwhile notices faults and keeps the time.
"""

import functools
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import paddle

from passes.errors import TranspileError
from transpiler.bindings import device_memory as memory
from transpiler.bindings.device_collectives import Collectives, Work
from transpiler.comm.even_parts import EvenParts, batches
from transpiler.comm.exchange import exchange
from transpiler.comm.group import Group, Parts, Tensor
from transpiler.comm.message_layout import MessageLayout, bytes_of
from transpiler.comm.peers import Fault, Peers
from transpiler.devices import Accelerator
from transpiler.devices.base import orders_transfers

_MOST_LAYOUTS = 4096  # each program and shape of a batch adds some
_RUN_AHEAD = 4  # unfinished messages on a ring, each of which holds its memory
_SPIN_SECONDS = 2e-4
_POLL_SECONDS = 5e-5
_SENDER, _RECEIVER = 0, 1


class _Transfer(NamedTuple):
    works: list[Work]
    buffers: list[Tensor]  # held, so that their memory is not reused while it runs
    task: str
    since: float
    is_met: bool  # all members are known to have begun it


class _Room(NamedTuple):
    """Memory for a message."""

    layout: MessageLayout
    buffers: list[Tensor]
    tensors: list[Tensor]


class DeviceGroup(Group):
    """The members meet on the host only for their first call, and for a new kind of message.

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
        self._is_connected = False
        self._layouts: dict[Hashable, MessageLayout] = {}  # by the kind of message
        self._spare: _Room | None = None
        # After it, no kernel uses the latest room. It is kept, since freeing an event waits for it.
        self._room_is_free = device.event()
        self._in_flight: deque[_Transfer] = deque()  # one stream runs them in order
        self._unpackings: list[Callable[[], None]] = []  # for `wait` to do
        self._write_backs: list[tuple[Tensor, Tensor]] = []  # the caller's tensor, its stand-in

    @property
    def is_busy(self) -> bool:
        """Whether a transfer has not been seen to end. It does not ask the device."""
        return bool(self._in_flight)

    def forget_finished(self) -> None:
        while self._in_flight and self._in_flight[0].works[-1].is_completed():
            self._in_flight.popleft()

    def is_stuck(self) -> bool:
        """Whether a transfer will not end. The job then has a fault. Any thread may ask."""
        transfer = next((t for t in self._in_flight.copy() if not t.works[-1].is_completed()), None)
        if transfer is None:
            return False
        peers, waited = self._peers, time.monotonic() - transfer.since
        if not transfer.is_met:
            peers.note_lateness(self._ranks, transfer.task, waited)
        elif waited > self._patience:
            text = (
                f"A {self._device.backend} transfer had not ended after {self._patience:g} s, at "
                f"{transfer.task}, though all its ranks began it. Check the devices and the links "
                "between them. PADDLE_PG_TIMEOUT sets this limit, in milliseconds."
            )
            peers.report(Fault(None, text, False))
        else:
            peers.note_leavers(self._ranks, transfer.task)
        return peers.fault is not None

    def before_host_copy(self, task: str) -> None:
        for group in self._siblings:
            group._await_all_but(0, task)

    def send(
        self, tensors: Sequence[Tensor], task: str, kind: Hashable = None, sizes: Sequence[int] = ()
    ) -> None:
        own = MessageLayout.of(tensors, sizes, self._place)
        self._before_copying(own.carried(tensors), task)
        layout, is_met = self._layout_of(kind, own, task)
        if own.description != layout.description:
            raise TranspileError(
                f"A message had the shapes {layout}, and now has {own} for inputs of the "
                f"same shapes, at {task}. Some op's rule hides that the data decides a size. Cut "
                "the model elsewhere, or set TRANSPILER_BACKEND=gloo."
            )
        self._issue(self._end.send, layout.filled(tensors), _RECEIVER, task, is_met)

    def recv(self, task: str, kind: Hashable = None) -> list[Tensor]:
        """Memory that was set aside one message earlier lets it overtake the queued kernels."""
        layout, is_met = self._layout_of(kind, None, task)
        room, self._spare = self._spare, None
        if room is None or room.layout.description != layout.description:
            room = self._room_for(layout)
        with self._end.only_after(self._room_is_free):
            self._issue(self._end.recv, room.buffers, _SENDER, task, is_met)
        self._spare = None if kind is None else self._room_for(layout)
        return room.tensors

    def all_reduce(
        self, tensor: Tensor, task: str, op: str = "sum", wire_dtype: str | None = None
    ) -> None:
        if not memory.byte_count(memory.signature(tensor)):
            return
        self._before_copying([tensor], task)
        wire = memory.on_place(tensor, self._place)
        is_cast = wire_dtype is not None and memory.float_type(tensor) not in (None, wire_dtype)
        if wire_dtype is not None and is_cast:
            wire = self._cast(wire, wire_dtype, task)
        self._issue(self._end.all_reduce, [wire], op, task, self._meet_if_new(task))
        if is_cast or not memory.is_on(tensor, self._place):
            self._write_backs.append((memory.alias(tensor), wire))

    def broadcast(self, tensors: Sequence[Tensor], root: int, task: str) -> None:
        self._before_copying(tensors, task)
        filled = [tensor for tensor in tensors if memory.byte_count(memory.signature(tensor))]
        wires = [memory.on_place(tensor, self._place) for tensor in filled]
        buffers = [bytes_of(wire, self._place) for wire in wires]
        self._issue(self._end.broadcast, buffers, root, task, self._meet_if_new(task))
        for tensor, wire in zip(filled, wires):
            if not memory.is_on(tensor, self._place):
                self._write_backs.append((memory.alias(tensor), wire))

    def all_gather(self, tensors: Sequence[Parts], task: str) -> None:
        for even in self._evened(tensors, task):
            whole, own = (
                bytes_of(each, self._place) for each in (even.whole, even.row_of(even.whole))
            )
            self._issue(self._end.all_gather, [whole], own, task, self._meet_if_new(task))
            self._unpackings.append(even.unpack_all)

    def reduce_scatter(
        self, tensors: Sequence[Parts], task: str, wire_dtype: str | None = None
    ) -> None:
        for even in self._evened(tensors, task):
            dtype, wire = memory.float_type(even.whole), even.whole
            if wire_dtype is not None and dtype not in (None, wire_dtype):
                wire = self._cast(wire, wire_dtype, task)
            own = even.row_of(wire)
            self._issue(self._end.reduce_scatter, [wire], own, task, self._meet_if_new(task))
            self._unpackings.append(functools.partial(self._unpack_sum, even, own, task))

    def all_to_all(self, sent: Parts, received: Parts, task: str) -> None:
        (sent,), (received,) = (
            self._on_device([sent], task),
            self._on_device([received], task, True),
        )
        source, counts = self._as_bytes(sent)
        target, expected = self._as_bytes(received)

        def call(buffer: Tensor, into: Tensor) -> Work:
            return self._end.all_to_all(buffer, counts, into, expected)

        self._issue(call, [source], target, task, self._meet_if_new(task))

    def wait(self, task: str) -> None:
        if wait := self.deferred_wait():
            wait()
        while self._unpackings:
            self._unpackings.pop(0)()
        for transfer in self._in_flight:  # memory is reused in the compute stream's order
            transfer.buffers.clear()
        self._before_copying([tensor for tensor, _ in self._write_backs], task)
        for tensor, wire in self._write_backs:
            dtype = memory.float_type(tensor)
            is_cast = dtype != memory.float_type(wire)
            memory.copy_into(tensor, self._cast(wire, dtype, task) if dtype and is_cast else wire)
        self._write_backs.clear()

    def deferred_wait(self) -> Callable[[], None] | None:
        return self._in_flight[-1].works[-1].wait if self._in_flight else None

    def _on_device(self, tensors: Sequence[Parts], task: str, written: bool = False) -> list[Parts]:
        """What an op without a device kernel computes is on the host, and needs a stand-in."""
        filled = [each.tensor for each in tensors if sum(each.counts)]
        self._before_copying(filled, task)
        moved = []
        for each in tensors:
            if sum(each.counts) and not memory.is_on(each.tensor, self._place):
                wire = memory.on_place(each.tensor, self._place)
                if written:
                    self._write_backs.append((memory.alias(each.tensor), wire))
                each = Parts(wire, each.counts)
            moved.append(each)
        return moved

    def _evened(self, tensors: Sequence[Parts], task: str) -> list[EvenParts]:
        own = self._ranks.index(self._peers.rank)
        moved = self._on_device(tensors, task, written=True)
        evened = [EvenParts(batch, own, self._place) for batch in batches(moved)]
        self._after_kernels(task)
        return evened

    def _unpack_sum(self, even: EvenParts, own: Tensor, task: str) -> None:
        dtype = memory.float_type(even.whole)
        is_cast = dtype != memory.float_type(own)
        even.unpack_own(self._cast(own, dtype, task) if dtype and is_cast else own)

    def _as_bytes(self, parts: Parts) -> tuple[Tensor, list[int]]:
        """Paddle refuses a tensor that holds no memory, even if it is to carry nothing."""
        if not sum(parts.counts):
            return memory.reshaped(memory.empty_bytes(1, self._place), [0]), [*parts.counts]
        buffer = bytes_of(parts.tensor, self._place)
        return buffer, [count * buffer._numel() // sum(parts.counts) for count in parts.counts]

    def _layout_of(
        self, kind: Hashable, own: MessageLayout | None, task: str
    ) -> tuple[MessageLayout, bool]:
        """The next message's, and whether the two ends have met to learn it."""
        self._await_all_but(_RUN_AHEAD - 1, task)
        if kind in self._layouts and self._is_connected and self._end.has_own_stream:
            return self._layouts[kind], False
        signatures, known = self._meet(task, own and own.description)[_SENDER]
        layout = MessageLayout(signatures, known, self._place)
        if kind is not None:
            self._layouts[kind] = layout
            if len(self._layouts) > _MOST_LAYOUTS:  # both ends forget the same one
                del self._layouts[next(iter(self._layouts))]
        return layout, True

    def _meet_if_new(self, task: str) -> bool:
        """A first call blocks until all make it. One on the compute stream cannot be polled."""
        is_needed = not (self._is_connected and self._end.has_own_stream)
        if is_needed:
            self._meet(task)
        return is_needed

    def _meet(self, task: str, payload: Any = None) -> list[Any]:
        tag = f"a call on ring {self._ranks[0]}-{self._ranks[-1]}"
        return exchange(self._peers, self._ranks, tag, payload, task)

    def _room_for(self, layout: MessageLayout) -> _Room:
        room = _Room(layout, *layout.empty())
        self._room_is_free.record(self._device.current_stream())
        return room

    def _before_copying(self, tensors: Sequence[Tensor], task: str) -> None:
        if not all(memory.is_on(tensor, self._place) for tensor in tensors):
            self.before_host_copy(task)

    def _issue(
        self,
        call: Callable[[Tensor, Any], Work],
        buffers: list[Tensor],
        argument: Any,
        task: str,
        is_met: bool,
    ) -> None:
        self._peers.check(task)
        self.forget_finished()
        if works := [call(buffer, argument) for buffer in buffers]:
            self._is_connected = True
            self._in_flight.append(
                _Transfer(works, [*buffers, argument], task, time.monotonic(), is_met)
            )
            self._peers.watchdog.arm()

    def _await_all_but(self, count: int, task: str) -> None:
        start = time.monotonic()
        self.forget_finished()
        while len(self._in_flight) > count:
            if self.is_stuck():
                self._peers.check(task)
            # Even a sleep of 0 lets the threads that watch the peers run.
            time.sleep(0 if time.monotonic() - start < _SPIN_SECONDS else _POLL_SECONDS)
            self.forget_finished()

    def _cast(self, tensor: Tensor, dtype: str, task: str) -> Tensor:
        converted = memory.cast(tensor, dtype, self._place)
        self._after_kernels(task)
        return converted

    def _after_kernels(self, task: str) -> None:
        """Makes sure that a call which follows waits for the kernels that were just issued."""
        self._device.after_section()
        if not orders_transfers(self._device):
            self.before_host_copy(task)
            self._device.synchronize()
