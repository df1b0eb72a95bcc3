"""Paddle's key-value store, through which a process group's members find each other.

Paddle's own server always listens on all interfaces. So its clients talk to this one.
"""

import asyncio
import contextlib
import enum
import os
import signal
import socket
import stat
import struct
import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from paddle.base import core

Store = Any

_TIMEOUT_SECONDS = 30
_STDERR_LOCK = threading.Lock()
# The protocol, as in Paddle's tcp_store.h.
_Command = enum.IntEnum("_Command", "ADD GET CHECK SET WAIT", start=0)
_Reply = enum.IntEnum("_Reply", "WAITING STOP_WAIT READY NOT_READY", start=0)
_ENUM, _SIZE, _NUMBER = map(struct.Struct, "iNq")


def serve_store(listener: socket.socket) -> None:
    """Serves a new, empty store for the rest of this process's life."""

    async def serve() -> None:
        await asyncio.start_server(_Server().serve, sock=listener, backlog=socket.SOMAXCONN)
        await asyncio.Event().wait()

    threading.Thread(target=asyncio.run, args=[serve()], name="store", daemon=True).start()


def open_store(host: str, port: int) -> Store:
    """Joins a store, without waiting for its other users."""
    with _STDERR_LOCK, _without_stderr(), uninterrupted():
        store = core.TCPStore(host, port, False, 0, _TIMEOUT_SECONDS)
    # The store writes a request in pieces, and each would wait 40 ms for an acknowledgement.
    for connection in _connections_to((host, port)):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return store


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Sends signals to other threads: Paddle's client does not retry a call that one cuts short."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class _Server:
    def __init__(self) -> None:
        self._values: dict[bytes, bytes] = {}
        self._is_set: dict[bytes, asyncio.Event] = defaultdict(asyncio.Event)
        self._clients: set[object] = set()  # the loop has only weak references to its tasks

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._clients.add(asyncio.current_task())
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # A client that has left, or that speaks another protocol, is dropped.
        with contextlib.closing(writer), contextlib.suppress(EOFError, OSError, ValueError):
            while True:
                writer.write(await self._answer(reader))

    async def _answer(self, reader: asyncio.StreamReader) -> bytes:
        async def number(kind: struct.Struct) -> int:
            return int(kind.unpack(await reader.readexactly(kind.size))[0])

        command = _Command(await number(_ENUM))
        key = await reader.readexactly(await number(_SIZE))
        if command is _Command.SET:
            self._set(key, await reader.readexactly(await number(_SIZE)))
            return b""
        if command is _Command.ADD:
            total = await number(_NUMBER) + int(self._values.get(key, 0))
            self._set(key, b"%d" % total)
            return _NUMBER.pack(total)
        if command is _Command.CHECK:
            return _ENUM.pack(_Reply.READY if key in self._values else _Reply.NOT_READY)
        await self._is_set[key].wait()
        if command is _Command.WAIT:
            return _ENUM.pack(_Reply.STOP_WAIT)
        return _SIZE.pack(len(self._values[key])) + self._values[key]

    def _set(self, key: bytes, value: bytes) -> None:
        self._values[key] = value
        self._is_set[key].set()


def _connections_to(remote: tuple[str, int]) -> Iterator[socket.socket]:
    """This process's own TCP connections to that address."""
    # With SOCK_NONBLOCK, Python leaves a descriptor's mode as it is.
    kind = socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0)
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                with socket.fromfd(descriptor, socket.AF_INET6, kind) as each:
                    if each.getpeername() == remote:
                        yield each


@contextlib.contextmanager
def _without_stderr() -> Iterator[None]:
    """The store logs every connection, and Paddle's log level is fixed at import."""
    saved, null = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(null, 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
        os.close(null)
