"""The last resort: a process that kills a rank which hangs, holding the GIL, in a failed job.

A thread of the rank sends it a byte each second, which says how much a silence would mean. This
file is also that process's script, so it imports only the standard library.
"""

import contextlib
import enum
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence

_SILENT_SECONDS = 10


class Danger(enum.IntEnum):
    NONE = 0
    IF_A_LINK_ENDS = 1  # a transfer is under way, which a lost peer would hold up for ever
    CERTAIN = 2


class Watchdog:
    """Its process starts when it is first armed."""

    def __init__(
        self, rank: int, links: Callable[[], Sequence[socket.socket]], danger: Callable[[], Danger]
    ) -> None:
        self._rank, self._links, self._danger = rank, links, danger
        self._process: subprocess.Popen[bytes] | None = None
        self._sent, self._closed = Danger.NONE, False
        self._lock = threading.Lock()

    def arm(self) -> None:
        """Call it when the danger may have risen: the next heartbeat may never come."""
        if self._danger() > self._sent:
            self._beat()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._process is not None:
                self._process.kill()
                self._process.communicate()

    def abandon(self) -> None:
        """In a forked child, whose copy of the pipe would hide the rank's end."""
        self._closed, self._lock = True, threading.Lock()
        if self._process is not None and self._process.stdin is not None:
            self._process.stdin.close()
        self._process = None

    def _beat(self) -> None:
        links = [] if self._process else [each.fileno() for each in self._links()]
        with self._lock, contextlib.suppress(OSError, ValueError):  # the job can do without it
            if self._closed:
                return
            if self._process is None:
                arguments = map(str, [os.getpid(), self._rank, *links])
                command = [sys.executable, "-I", "-S", __file__, *arguments]
                self._process = subprocess.Popen(command, 0, stdin=subprocess.PIPE, pass_fds=links)
                threading.Thread(target=self._keep_beating, name="watchdog", daemon=True).start()
            assert self._process.stdin is not None
            self._sent = self._danger()
            self._process.stdin.write(bytes([self._sent]))

    def _keep_beating(self) -> None:
        while not self._closed:
            time.sleep(1)
            self._beat()


def _watch(pid: int, rank: int, *links: int) -> None:
    """It counts its own ticks, not the clock's, so a job that is suspended is not silent."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # they are meant for the rank
    ends, danger, silent = select.poll(), 0, 0
    for link in links:
        ends.register(link, getattr(select, "POLLRDHUP", select.POLLHUP))
    while silent < _SILENT_SECONDS:
        if select.select([0], [], [], 1)[0]:
            if not (beats := os.read(0, 4096)):
                return
            danger, silent = beats[-1], 0
        elif os.getppid() != pid:
            return
        elif danger == Danger.CERTAIN or (danger == Danger.IF_A_LINK_ENDS and ends.poll(0)):
            silent += 1
    with contextlib.suppress(OSError):
        message = f"Another rank has failed, and rank {rank} hangs with the GIL held. Killing it."
        os.write(2, f"PeerError: {message}\n".encode())
    os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    _watch(*map(int, sys.argv[1:]))
