"""Ctrl-C reaches all ranks at one point between steps, so that the script can save.

Each rank gets the signal at another moment. So it is only noted, and the next call at which the
ranks meet raises KeyboardInterrupt on all of them. A rank that comes to no such call soon raises by
itself, and the others do when they next wait for it. A second Ctrl-C raises at once.
"""

import contextlib
import functools
import signal
import threading
import time
import traceback
from collections.abc import Iterator
from types import FrameType

from transpiler.comm.channels import Channels

PATIENCE = 3.0  # seconds
_ECHO = 1.0  # seconds for which a rank that has raised with the others expects its own signal
_BUSY = tuple(f"transpiler.{name}" for name in "checkpoint cluster runtime training".split())


class _Interrupt:
    def __init__(self) -> None:
        self.is_pending = self.is_overdue = False
        self.echo_until = 0.0
        self.channels: Channels | None = None

    def on_signal(self, number: int, frame: FrameType | None) -> None:
        is_reminder, self.is_overdue = self.is_overdue, False
        if is_reminder and not self.is_pending:
            return
        if time.monotonic() < self.echo_until:
            self.echo_until = 0.0
        elif not self.is_pending or (is_reminder and _is_busy(frame)):
            self.is_pending = True
            self._remind_later()
        else:
            self.is_pending = False
            if self.channels:
                self.channels.is_interrupted_alone = True
            raise KeyboardInterrupt

    def take(self) -> None:
        self.echo_until = 0.0 if self.is_pending else time.monotonic() + _ECHO
        self.is_pending = False

    def _remind_later(self) -> None:
        def remind() -> None:
            if self.is_pending:
                self.is_overdue = True
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

        timer = threading.Timer(PATIENCE, remind)
        timer.daemon = True
        timer.start()


_interrupt = _Interrupt()
take = _interrupt.take


def is_pending() -> bool:
    return _interrupt.is_pending


@functools.cache
def take_over(channels: Channels) -> None:
    """For the rest of the process, unless the script has a handler of its own."""
    _interrupt.channels, channels.on_interrupt = channels, take
    if _is_free():
        signal.signal(signal.SIGINT, _interrupt.on_signal)
        signal.siginterrupt(signal.SIGINT, False)  # Paddle's own sockets do not retry


@contextlib.contextmanager
def held_back(channels: Channels) -> Iterator[None]:
    """Around a step. A process with no peers raises at its end, and is left alone otherwise."""
    if channels.has_peers:
        take_over(channels)
    if not _is_free():
        yield
        return
    signal.signal(signal.SIGINT, _interrupt.on_signal)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if _interrupt.is_pending:
            take()
            raise KeyboardInterrupt


def _is_free() -> bool:
    is_main = threading.current_thread() is threading.main_thread()
    return is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler


def _is_busy(frame: FrameType | None) -> bool:
    modules = (each.f_globals.get("__name__") or "" for each, _ in traceback.walk_stack(frame))
    return any(name.startswith(_BUSY) for name in modules)
