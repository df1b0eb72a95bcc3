"""Stops a leak of Paddle's: it takes a Python stack for each op that it builds, and frees none."""

import functools
import linecache
import sys
import traceback
from types import FrameType


@functools.cache
def share_equal_stacks() -> None:
    """Paddle gets the same object for the same stack, so a model traced again costs nothing."""
    plain = traceback.extract_stack
    known: dict[tuple[tuple[str, str, int], ...], traceback.StackSummary] = {}

    @functools.wraps(plain)
    def extract_stack(f: FrameType | None = None, limit: int | None = None) -> object:
        caller = sys._getframe(1)
        # Paddle calls from C++, so the calling frame does not name this function.
        if f is not None or limit is not None or plain.__name__ in caller.f_code.co_names:
            return plain(f or caller, limit)
        frames = traceback.walk_stack(caller)
        key = tuple((each.f_code.co_filename, each.f_code.co_name, line) for each, line in frames)
        if key not in known:
            known[key] = traceback.StackSummary(_summary(*each) for each in reversed(key))
        return known[key]

    traceback.extract_stack = extract_stack  # type: ignore[assignment]


@functools.cache
def _summary(file: str, function: str, line: int) -> traceback.FrameSummary:
    """Python would keep the whole text of each file that it quotes."""
    was_read = file in linecache.cache
    text = linecache.getline(file, line or 0)
    if not was_read:
        linecache.cache.pop(file, None)
    return traceback.FrameSummary(file, line, function, line=text)
