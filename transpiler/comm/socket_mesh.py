"""An all-to-all on plain sockets, for the rings that Gloo carries.

Paddle's Gloo group has neither that nor a reduce-scatter. Nor can its sends make one: it numbers
all calls of a rank in one sequence, and a send meets only the receive with the same number.
"""

import selectors
import socket
import struct
import time
from collections.abc import Iterator, Sequence

import numpy as np

from transpiler.bindings.gloo import TIMEOUT_SECONDS
from transpiler.comm.exchange import exchange
from transpiler.comm.links import listener_at
from transpiler.comm.peers import Peers

_INDEX = struct.Struct("<q")
_TICK = 0.5  # seconds between a waiting rank's looks at faults and the clock


class SocketMesh:
    """A connection between every two members. Each calls the members before it."""

    def __init__(self, peers: Peers, ranks: Sequence[int], task: str) -> None:
        self._peers, self._ranks = peers, ranks
        self._sockets: dict[int, socket.socket] = {}
        own, token = ranks.index(peers.rank), peers.links.job.encode()
        hosts = [peers.links.addresses[rank][0] for rank in ranks]
        with listener_at(hosts[own]) as listener:
            listener.listen(len(ranks))
            listener.settimeout(TIMEOUT_SECONDS)
            ports = exchange(peers, ranks, "a mesh", listener.getsockname()[1], task)
            for index, address in enumerate(zip(hosts[:own], ports)):
                self._sockets[index] = socket.create_connection(address, TIMEOUT_SECONDS)
                self._sockets[index].sendall(token + _INDEX.pack(own))
            for _ in ranks[own + 1 :]:
                caller = listener.accept()[0]
                caller.settimeout(TIMEOUT_SECONDS)
                greeting = caller.recv(len(token) + _INDEX.size, socket.MSG_WAITALL)
                if greeting[: -_INDEX.size] != token:
                    raise ConnectionError("a process of another job has connected")
                self._sockets[_INDEX.unpack(greeting[-_INDEX.size :])[0]] = caller
        for each in self._sockets.values():
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            each.setblocking(False)

    def all_to_all(
        self, sent: Sequence[Sequence[np.ndarray]], sizes: Sequence[int], task: str
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Yields the `sizes[index]` bytes that each other member has for this one."""
        arrived = {index: np.empty(sizes[index], np.uint8) for index in sorted(self._sockets)}
        unread = {index: data.data for index, data in arrived.items()}
        unsent = {
            index: memoryview(b"".join(each.data for each in sent[index])) for index in arrived
        }
        since = time.monotonic()
        with selectors.DefaultSelector() as selector:

            def watch(index: int) -> None:
                events = selectors.EVENT_READ if unread[index] else 0
                events |= selectors.EVENT_WRITE if unsent[index] else 0
                if events:
                    selector.register(self._sockets[index], events, index)

            for index in arrived:
                watch(index)
            while selector.get_map():
                if not (ready := selector.select(_TICK)):
                    self._peers.note_lateness(self._ranks, task, time.monotonic() - since)
                    self._peers.check(task)
                for key, events in ready:
                    index, connection = key.data, self._sockets[key.data]
                    if events & selectors.EVENT_WRITE:
                        unsent[index] = unsent[index][connection.send(unsent[index]) :]
                    if events & selectors.EVENT_READ:
                        if not (count := connection.recv_into(unread[index])):
                            raise ConnectionError("the connection was closed")
                        unread[index] = unread[index][count:]
                    selector.unregister(connection)
                    watch(index)
        return iter(arrived.items())
