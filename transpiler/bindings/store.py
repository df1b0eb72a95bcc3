"""Paddle's key-value store, through which a process group's members find each other."""

import contextlib
import os
import socket
import stat
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from paddle.base import core

Store = Any

_TIMEOUT_SECONDS = 30
_STDERR_LOCK = threading.Lock()
_hosted_ports: set[int] = set()


def open_store(host: str, port: int, is_host: bool) -> Store:
    """Serves or joins a store, without waiting for its other users."""
    with _STDERR_LOCK, _without_stderr():
        store = core.TCPStore(host, port, is_host, 0, _TIMEOUT_SECONDS)
    if is_host:
        _hosted_ports.add(port)
    # The store writes a request in pieces, and each would wait 40 ms for an acknowledgement.
    for connection in _connections(lambda _, remote: remote == (host, port)):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return store


def disconnect_clients() -> None:
    """Hangs up on the clients of this process's stores, which cannot themselves be stopped.

    A store's thread logs each disconnection. One that comes while this process exits, after
    Paddle's logger has been destroyed, crashes it.
    """
    deadline = time.monotonic() + 2
    while _hosted_ports and time.monotonic() < deadline:
        any_left = False
        for connection in _connections(lambda local, _: local[1] in _hosted_ports):
            any_left = True
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RD)  # the store reads the end, and closes it
        if not any_left:
            break
        time.sleep(0.002)
    _hosted_ports.clear()


def _connections(wanted: Callable[[Any, Any], bool]) -> Iterator[socket.socket]:
    """This process's own TCP connections whose local and remote addresses are wanted."""
    # With SOCK_NONBLOCK, Python leaves a descriptor's mode as it is.
    kind = socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0)
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                with socket.fromfd(descriptor, socket.AF_INET6, kind) as each:
                    local = each.getsockname()
                    if isinstance(local, tuple) and wanted(local, each.getpeername()):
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
