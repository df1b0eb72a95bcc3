"""Control links: lines of JSON between ranks, over TCP, served by one thread.

Gloo cannot wait without a deadline, wait for any of several ranks, or tell a rank that finished
from one that died. These links carry the few bytes that do those jobs, and no training data.
"""

import contextlib
import json
import selectors
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

Address = tuple[str, int]

EVERYWHERE = "0.0.0.0"
_ADVICE = "Check the launcher's variables, and give each job its own port."
_HELLO_LIMIT = 4096  # bytes that a stranger may send before it is dropped
# The kernel answers these probes, so they find a lost host (in 30 s) and never a slow rank.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 4, "TCP_KEEPCNT": 5}
# There are no probes while data is unacknowledged, so that has a deadline of its own. A slow rank's
# full buffer would trip it too, so it holds only while the peer surely has room.
_UNACKNOWLEDGED_MILLISECONDS = 30_000
_SURELY_BUFFERED = 16 << 10  # bytes


@dataclass(eq=False)
class _Link:
    socket: socket.socket
    peer: int | None  # None until an incoming link has said hello
    received: bytearray = field(default_factory=bytearray)
    unsent: bytearray = field(default_factory=bytearray)
    unanswered: int = 0  # bytes written since the peer was last heard

    def set_unanswered(self, count: int) -> None:
        if (count < _SURELY_BUFFERED) != (self.unanswered < _SURELY_BUFFERED):
            self.set_deadline(count < _SURELY_BUFFERED)
        self.unanswered = count

    def set_deadline(self, is_on: bool) -> None:
        self.set_options(TCP_USER_TIMEOUT=_UNACKNOWLEDGED_MILLISECONDS if is_on else 0)

    def set_options(self, **options: int) -> None:
        for name, value in options.items():
            if hasattr(socket, name):
                self.socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def is_own(host: str) -> bool:
    """Whether this host has that address. Nothing is sent."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe, contextlib.suppress(OSError):
        probe.bind((host, 0))
        probe.connect(probe.getsockname())  # some hosts let a socket bind any address
        return True
    return False


def listener_at(host: str, port: int = 0) -> socket.socket:
    """On that address alone, unless it is a router's or a proxy's, which forwards to any."""
    address = host if is_own(host) else EVERYWHERE
    return socket.create_server((address, port), backlog=socket.SOMAXCONN)


def encode(topic: str, body: Any) -> bytes:
    return json.dumps([topic, body]).encode() + b"\n"


class Links:
    """This rank's links, made on first use. Sending never waits for the peer's process.

    The callbacks run on the links' thread: `on_message(peer, topic, body)`, and
    `on_end(peer, clean)` once a peer's links have closed, with or without a goodbye. A link
    that cannot be made shows as a message on the topic "trouble".
    """

    def __init__(
        self,
        rank: int,
        size: int,
        on_message: Callable[[int, str, Any], None],
        on_end: Callable[[int, bool], None],
    ) -> None:
        self.addresses: list[Address] = []
        self.job = ""  # a greeting with another is turned away
        self.turned_away = ""  # why the latest rank was
        self._rank, self._size = rank, size
        self._on_message, self._on_end = on_message, on_end
        # Two ranks may dial each other at once. Each then writes to the first link that it knew.
        self._by_peer: dict[int, list[_Link]] = {}
        self._said_goodbye: set[int] = set()
        self._lock = threading.RLock()
        self._selector = selectors.DefaultSelector()
        self._listener: socket.socket | None = None
        self._closed = False
        self._thread = threading.Thread(target=self._serve, name="transpiler-links", daemon=True)
        self._thread.start()

    def listen(self, listener: socket.socket | None) -> None:
        """Accepts links on this socket, in place of any earlier one."""
        with self._lock:
            if self._listener is not None:
                self._selector.unregister(self._listener)
                self._listener.close()
            self._listener = listener
            if listener is not None:
                listener.setblocking(False)
                self._selector.register(listener, selectors.EVENT_READ)

    def adopt(self, peer: int, connection: socket.socket) -> None:
        """Takes over a connection that this rank dialled."""
        with self._lock:
            link = self._register(connection, peer)
            self._by_peer.setdefault(peer, []).append(link)
            self._write(link, encode("hello", [self._rank, self._size, self.job]))

    def send(self, peer: int, line: bytes) -> None:
        """Drops the line if the peer has gone, which `on_end` reports."""
        if peer not in self._by_peer and self.addresses and not self._closed:
            try:
                self.adopt(peer, socket.create_connection(self.addresses[peer], timeout=20))
            except ConnectionError:
                self._on_end(peer, True)
            except OSError as error:
                where = "{}:{}".format(*self.addresses[peer])
                text = f"rank {self._rank} cannot reach rank {peer} at {where}: {error}."
                self._on_message(peer, "trouble", f"{text} Ranks need all ports between them open.")
        with self._lock:
            for link in self._by_peer.get(peer, [])[:1]:
                self._write(link, line)

    def send_to_linked(self, line: bytes) -> None:
        with self._lock:
            for peer in self._by_peer:
                self.send(peer, line)

    def sockets(self) -> list[socket.socket]:
        """Those that are open to ranks of this job."""
        with self._lock:
            return [link.socket for links in self._by_peer.values() for link in links]

    def close(self, patience: float) -> None:
        """Says goodbye, and gives the peers a moment to hang up so that no line is cut off."""
        with self._lock:
            self.listen(None)
            for key in self._selector.get_map().values():
                self._write(key.data, encode("goodbye", None))
        deadline = time.monotonic() + patience
        while any(self._by_peer.values()) and time.monotonic() < deadline:
            time.sleep(0.002)
        with self._lock:
            self.abandon()

    def abandon(self) -> None:
        """Closes this process's descriptors only, as a forked child must."""
        self._closed = True
        self._by_peer = {}
        for key in list((self._selector.get_map() or {}).values()):
            (key.data.socket if key.data else key.fileobj).close()  # type: ignore[union-attr]
        self._selector.close()

    def _register(self, connection: socket.socket, peer: int | None) -> _Link:
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        link = _Link(connection, peer)
        link.set_options(TCP_NODELAY=1, **_KEEP_ALIVE)
        link.set_deadline(True)
        self._selector.register(connection, selectors.EVENT_READ, link)
        return link

    def _write(self, link: _Link, data: bytes) -> None:
        was_waiting = bool(link.unsent)
        link.unsent += data
        link.set_unanswered(link.unanswered + len(data))
        try:
            del link.unsent[: link.socket.send(link.unsent)]
        except BlockingIOError:
            pass
        except OSError:
            link.unsent.clear()  # reading finds out why
        if bool(link.unsent) != was_waiting:
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if link.unsent else 0)
            self._selector.modify(link.socket, events, link)

    def _serve(self) -> None:
        while not self._closed:
            try:
                ready = self._selector.select(timeout=1)
            except (OSError, ValueError):
                return  # closed under us
            with self._lock:
                if self._closed:
                    return
                for key, events in ready:
                    if key.data is None:
                        self._accept()
                        continue
                    if events & selectors.EVENT_WRITE:
                        self._write(key.data, b"")
                    if events & selectors.EVENT_READ:
                        self._read(key.data)

    def _accept(self) -> None:
        if self._listener is not None:
            with contextlib.suppress(OSError):
                self._register(self._listener.accept()[0], None)

    def _read(self, link: _Link) -> None:
        try:
            data = link.socket.recv(1 << 16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        link.received += data
        link.set_unanswered(len(link.unsent))
        intact = bool(data)
        if b"\n" in data:
            *lines, link.received = link.received.split(b"\n")
            intact = all(self._deliver(link, line) for line in lines)
        if not intact or (link.peer is None and len(link.received) > _HELLO_LIMIT):
            self._drop(link)

    def _deliver(self, link: _Link, line: bytearray) -> bool:
        """Returns whether the link stays open."""
        if link.peer is None:
            return self._greet(link, line)
        try:
            topic, body = json.loads(line)
        except (ValueError, TypeError):
            return False  # this rank dialled some other service
        if topic == "goodbye":
            self._said_goodbye.add(link.peer)
            return False
        self._on_message(link.peer, topic, body)
        return True

    def _greet(self, link: _Link, line: bytearray) -> bool:
        try:
            topic, (peer, size, job) = json.loads(line)
        except (ValueError, TypeError, RecursionError):
            return False
        if topic != "hello" or type(peer) is not int:
            return False
        if refusal := self._refusal(peer, size, job):
            self._write(link, encode("trouble", refusal))
            self.turned_away = "" if self.addresses else refusal
            return False
        if peer == self._rank or (self._rank == 0 and peer in self._by_peer):
            refusal = f"two processes both have rank {peer}. {_ADVICE}"
            self._write(link, encode("trouble", refusal))
            self._on_message(peer, "trouble", refusal)  # either of them may be the stranger
            return False
        link.peer = peer
        self._by_peer.setdefault(peer, []).append(link)
        return True

    def _refusal(self, peer: int, size: Any, job: Any) -> str | None:
        if job != self.job and self.addresses:
            return f"this port belongs to another job, which is running. {_ADVICE}"
        if job != self.job:
            return (
                f"rank {peer} ({job or 'no job id'}) and rank {self._rank} "
                f"({self.job or 'no job id'}) are of different jobs. Give each job its own port "
                "or, if they are one job, the same TRANSPILER_JOB to all its ranks."
            )
        if size != self._size or not 0 <= peer < size:
            ours = f"rank {self._rank} has {self._size}"
            return f"rank {peer} has a world size of {size}, but {ours}. {_ADVICE}"
        return None

    def _drop(self, link: _Link) -> None:
        self._selector.unregister(link.socket)
        with contextlib.suppress(OSError):
            link.socket.shutdown(socket.SHUT_RDWR)  # the watchdog may have it open too
        link.socket.close()
        if link.peer is not None:
            remaining = self._by_peer[link.peer]
            remaining.remove(link)
            if not remaining:
                self._on_end(link.peer, link.peer in self._said_goodbye)
