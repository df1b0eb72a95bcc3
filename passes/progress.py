"""Says on a terminal what long work is doing, with a line every few seconds."""

import contextlib
import os
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

_Item = TypeVar("_Item")
_STDERR = 2
_FIRST_SECONDS, _PERIOD_SECONDS = 4.0, 5.0
_doing: list[str] = []  # from the whole work down to its current detail


@contextlib.contextmanager
def doing(what: str) -> Iterator[None]:
    """Names the work of a block, or a part of the work that is under way."""
    depth, ended = len(_doing), threading.Event()
    # A thread prints, since a kernel or a peer may keep this one for long.
    if not depth and os.isatty(_STDERR):
        threading.Thread(target=_report, args=[ended], name="progress", daemon=True).start()
    _doing.extend((what, ""))
    try:
        yield
    finally:
        ended.set()
        del _doing[depth:]


def at(detail: str) -> None:
    """Says how far the innermost block has come."""
    if _doing:
        _doing[-1] = detail


def counted(items: Sequence[_Item], noun: str) -> Iterable[_Item]:
    for number, item in enumerate(items, 1):
        at(f"{noun} {number:,} of {len(items):,}")
        yield item


def _report(ended: threading.Event) -> None:
    start, pause = time.monotonic(), _FIRST_SECONDS
    while not ended.wait(pause):
        line = f"[{time.monotonic() - start:.0f} s] {': '.join(filter(None, [*_doing]))}\n"
        with contextlib.suppress(OSError):  # the terminal has gone
            os.write(_STDERR, line.encode(errors="replace"))
        pause = _PERIOD_SECONDS
