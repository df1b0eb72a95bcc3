"""Pair rings on Gloo: sends that do not wait for `recv`, into a receive that is always posted.

On one host, most messages take a `SharedQueue` instead.
"""

import functools
import os
import threading
from collections.abc import Hashable, Sequence
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from passes.errors import PeerError
from transpiler.bindings import gloo
from transpiler.bindings.tensors import from_array, to_array
from transpiler.comm.exchange import exchange
from transpiler.comm.gloo_wire import Wire
from transpiler.comm.group import Group, Tensor
from transpiler.comm.packing import PREFIX, pack, unpack
from transpiler.comm.peers import Fault, Peers
from transpiler.comm.shared_queue import SharedQueue

FRAME_BYTES = 4 << 20  # the posted receive; longer messages take several frames
WINDOW_BYTES = 64 << 20  # `send` waits while more than this has been sent and not taken
_DIRECT_BYTES = 512 << 10  # up to here, writing costs the caller less than waking a thread
_KEEP_ALIVE_SECONDS = gloo.TIMEOUT_SECONDS / 6
_KEEP_ALIVE, _LAST = (np.frombuffer(bytearray(PREFIX.pack(size, 0)), np.uint8) for size in (0, -1))


class PairEnd(Group):
    """What a pair ring's two ends share: a wire, and a thread that carries frames over it."""

    def __init__(self, peers: Peers, ranks: tuple[int, ...], task: str) -> None:
        self._peers = peers
        self._peer = ranks[1] if peers.rank == ranks[0] else ranks[0]
        self._blocking = os.environ.get("TRANSPILER_BLOCKING_SENDS", "0") not in ("", "0")
        meet = functools.partial(exchange, peers, ranks, f"sharing memory for {ranks}", task=task)
        self._shared = SharedQueue.between(meet)
        # The messages that the sender's thread is to carry, or those that the receiver is to take.
        self._queue: Any = (
            self._shared if self._shared and peers.rank == ranks[1] else SimpleQueue()
        )
        self._taken_topic, self._hang_up_topic = (f"{ranks} {what}" for what in ("taken", "end"))
        self._bytes = self._acknowledged = 0  # sent or taken; and known by both to be taken
        self._ended = False
        peers.handlers[self._hang_up_topic] = lambda *_: self._queue.put(None)
        self._wire = Wire(peers, ranks, task)
        self.thread = threading.Thread(target=self._run, name=self._wire.topic, daemon=True)

    def wait(self, task: str) -> None:
        """Nothing to wait for: both `send` and `recv` copy."""

    def hang_up(self) -> None:
        """Makes both ends' threads finish, after what has been sent so far."""
        raise NotImplementedError

    def _carry(self) -> None:
        raise NotImplementedError

    def _run(self) -> None:
        try:
            self._carry()
        except PeerError:
            pass  # the next call that needs the peer says what became of it
        except Exception as error:
            self._peers.report(Fault(self._peers.rank, f"failed in a transfer: {error!r}", False))
        finally:
            self._ended = True
            self._queue.put(None)


class Sender(PairEnd):
    def __init__(self, peers: Peers, ranks: tuple[int, ...], task: str) -> None:
        super().__init__(peers, ranks, task)
        self._wire_lock = threading.Lock()
        self._queued = self._carried = 0  # messages; each count has one writing thread
        self.thread.start()

    def send(
        self, tensors: Sequence[Tensor], task: str, kind: Hashable = None, sizes: Sequence[int] = ()
    ) -> None:
        self._peers.check(task)
        self._wait_until_taken(self._bytes - WINDOW_BYTES, task)
        if self._ended:
            raise self._peers.left_early([self._peer], task)
        arrays = [to_array(tensor) for tensor in tensors]
        size = self._shared.offer(arrays) if self._shared else None
        self._bytes += self._send_on_wire(pack(arrays), task) if size is None else size
        if self._blocking:
            self._wait_until_taken(self._bytes, task)

    def _send_on_wire(self, message: np.ndarray, task: str) -> int:
        is_next = self._queued == self._carried
        if message.size <= _DIRECT_BYTES and is_next and self._wire_lock.acquire(blocking=False):
            try:
                if not self._ended:
                    self._wire.send(message, task)
            finally:
                self._wire_lock.release()
        else:
            self._queued += 1
            self._queue.put(message)
        return message.size

    def hang_up(self) -> None:
        self._queue.put(None)

    def _wait_until_taken(self, count: int, task: str) -> None:
        while self._acknowledged < count:
            receipts = self._peers.mailbox(self._taken_topic, self._peer)
            self._acknowledged = self._peers.take_from(self._peer, receipts, task)

    def _carry(self) -> None:
        while not self._ended:
            try:
                message = self._queue.get(timeout=_KEEP_ALIVE_SECONDS)
            except Empty:
                message = _KEEP_ALIVE
            with self._wire_lock:
                if message is None:
                    self._ended, message = True, _LAST
                for start in range(0, message.size, FRAME_BYTES):
                    self._wire.send(message[start : start + FRAME_BYTES])
            self._carried += message is not _KEEP_ALIVE
            del message


class Receiver(PairEnd):
    def __init__(self, peers: Peers, ranks: tuple[int, ...], task: str, place: Any) -> None:
        super().__init__(peers, ranks, task)
        self._place = place
        self.thread.start()

    def recv(self, task: str, kind: Hashable = None) -> list[Tensor]:
        message = self._peers.take_from(self._peer, self._queue, task)
        if message is None:
            self._queue.put(None)
            raise self._peers.left_early([self._peer], task)
        self._bytes += message.size
        if self._blocking or self._bytes - self._acknowledged >= WINDOW_BYTES // 2:
            self._acknowledged = self._bytes
            self._peers.post(self._peer, self._taken_topic, self._bytes)
        tensors = [from_array(array, self._place) for array in unpack(message)]
        if self._shared:
            self._shared.release()
        return tensors

    def hang_up(self) -> None:
        self._peers.post(self._peer, self._hang_up_topic)

    def _carry(self) -> None:
        frame = np.empty(FRAME_BYTES, np.uint8)
        while True:
            self._wire.recv(frame)
            size, _ = PREFIX.unpack_from(frame.data)
            if size < 0:
                return
            if size > 0:
                self._queue.put(self._complete(frame, size))

    def _complete(self, first_frame: np.ndarray, size: int) -> np.ndarray:
        message = np.empty(size, np.uint8)
        # A memoryview copies without letting go of the GIL, which would be slow to get back.
        message.data[:FRAME_BYTES] = first_frame.data[:size]
        for start in range(FRAME_BYTES, size, FRAME_BYTES):
            self._wire.recv(message[start : start + FRAME_BYTES])
        return message
