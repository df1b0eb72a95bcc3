"""Paddle takes a Python stack for each op that it builds, spells it all out, and never frees it."""

import contextlib
import functools
import linecache
import os
import sys
import traceback
from collections.abc import Iterator
from contextvars import ContextVar
from types import FrameType

import paddle

PADDLES = os.path.dirname(paddle.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_is_short = ContextVar("is_short", default=False)


@functools.cache
def is_users_file(path: str) -> bool:
    return not path.startswith((PADDLES, _OURS, contextlib.__file__, "<frozen", "<decorator"))


@contextlib.contextmanager
def shortened() -> Iterator[None]:
    """An op gets only the user's line that built it, and Paddle's frames within that."""
    share_equal_stacks()
    token = _is_short.set(True)
    try:
        yield
    finally:
        _is_short.reset(token)


@functools.cache
def share_equal_stacks() -> None:
    """Paddle gets the same object for the same stack, so a model traced again costs nothing."""
    plain = traceback.extract_stack
    known: dict[tuple[tuple[str, int, str], ...], traceback.StackSummary] = {}

    @functools.wraps(plain)
    def extract_stack(f: FrameType | None = None, limit: int | None = None) -> object:
        caller = sys._getframe(1)
        # Paddle calls from C++, so the calling frame does not name this function.
        if f is not None or limit is not None or plain.__name__ in caller.f_code.co_names:
            return plain(f or caller, limit)
        key = tuple(_frames_from(caller, _is_short.get()))
        if key not in known:
            known[key] = traceback.StackSummary(_summary(*each) for each in reversed(key))
        return known[key]

    traceback.extract_stack = extract_stack  # type: ignore[assignment]


@functools.cache
def _summary(file: str, line: int, function: str) -> traceback.FrameSummary:
    """Python would keep the whole text of each file that it quotes."""
    was_read = file in linecache.cache
    text = linecache.getline(file, line or 0)
    if not was_read:
        linecache.cache.pop(file, None)
    return traceback.FrameSummary(file, line, function, line=text)


def _frames_from(caller: FrameType, is_short: bool) -> Iterator[tuple[str, int, str]]:
    for frame, line in traceback.walk_stack(caller):
        path = frame.f_code.co_filename
        is_last = is_short and is_users_file(path)
        if is_last or not is_short or path.startswith(PADDLES):
            yield path, line, frame.f_code.co_name
        if is_last:
            return
