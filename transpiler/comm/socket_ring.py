"""Gloo's calls on plain sockets, for ranks whose address is not the first of its interface.

Gloo can be given an interface but no address, and listens on the first. Where an interface is in
two subnets, the other ranks may have no route to that one.
"""

import contextlib
import socket
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from transpiler.bindings.gloo import TIMEOUT_SECONDS
from transpiler.comm.exchange import exchange
from transpiler.comm.links import listener_at
from transpiler.comm.peers import Peers

_PIECE_BYTES = 256 << 10  # a rank passes one piece on while the rank before it sends the next
_LENGTH = struct.Struct("<q")
_TICK = 0.5  # seconds between a waiting rank's looks at faults and the clock


class SocketRing:
    """Each member writes to the next, and reads from the one before. Arrays are flat."""

    def __init__(
        self, peers: Peers, ranks: Sequence[int], task: str | None, topic: str | None
    ) -> None:
        self._peers, self._ranks = peers, ranks
        self._own, self._size = ranks.index(peers.rank), len(ranks)
        after, token = (self._own + 1) % self._size, peers.links.job.encode()
        hosts = [peers.links.addresses[rank][0] for rank in ranks]
        with listener_at(hosts[self._own]) as listener:
            port = exchange(peers, ranks, "sockets", listener.getsockname()[1], task, topic)[after]
            self._out = socket.create_connection((hosts[after], port), TIMEOUT_SECONDS)
            self._out.sendall(token)
            listener.settimeout(TIMEOUT_SECONDS)
            self._in = listener.accept()[0]
        self._out.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for each in (self._out, self._in):
            each.settimeout(_TICK)
        self._move(self._in.recv_into, greeting := bytearray(len(token)), task)
        if greeting != token:
            raise ConnectionError("a process of another job has connected")

    def send(self, data: np.ndarray, destination: int) -> None:
        """To the next member."""
        self._move(self._out.send, _LENGTH.pack(data.nbytes))
        self._move(self._out.send, data)

    def recv(self, buffer: np.ndarray, source: int) -> None:
        """From the member before. A shorter message fills the start of the buffer."""
        self._move(self._in.recv_into, length := bytearray(_LENGTH.size))
        self._move(self._in.recv_into, buffer.view(np.uint8)[: _LENGTH.unpack(length)[0]])

    def all_reduce(self, values: np.ndarray, op: str) -> None:
        last, combine = self._size - 1, np.add if op == "sum" else np.maximum
        for piece in _pieces(values):
            if self._own > 0:
                self._move(self._in.recv_into, so_far := np.empty_like(piece), "an allreduce")
                combine(so_far, piece, out=piece)
            if self._own < last:
                self._move(self._out.send, piece, "an allreduce")
        self.broadcast(values, last)

    def broadcast(self, data: np.ndarray, root: int) -> None:
        for piece in _pieces(data):
            if self._own != root:
                self._move(self._in.recv_into, piece, "a broadcast")
            if (self._own + 1) % self._size != root:
                self._move(self._out.send, piece, "a broadcast")

    def all_gather(self, gathered: np.ndarray, data: np.ndarray) -> None:
        parts = gathered.reshape(self._size, -1)
        parts[self._own] = data
        for root, part in enumerate(parts):
            self.broadcast(part, root)

    def _move(self, call: Callable[[memoryview], int], data: Any, task: str | None = None) -> None:
        """Reads or writes all of it. Without a task, only a fault ends the wait."""
        rest, since = memoryview(data).cast("B"), time.monotonic()
        while rest:
            with contextlib.suppress(TimeoutError):
                if not (count := call(rest)):
                    raise ConnectionError("the connection was closed")
                rest = rest[count:]
                continue
            if task is not None:
                self._peers.note_lateness(self._ranks, task, time.monotonic() - since)
            self._peers.check(task)


def _pieces(values: np.ndarray) -> Iterator[np.ndarray]:
    step = _PIECE_BYTES // values.itemsize
    return (values[start : start + step] for start in range(0, values.size, step))
