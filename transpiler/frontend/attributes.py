"""Turns what Paddle knows of an op into plain data."""

import functools
import os
import re
import string
import sys
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from passes.ir import ATTENTION
from passes.ops.registry import rule_of
from transpiler.bindings import pir
from transpiler.bindings.call_stacks import PADDLES, is_users_file

_BOOKKEEPING = frozenset(
    "op_callstack stop_gradient chunk_id struct_name persistable place op_role origin_id "
    "trainable need_clip is_parameter is_distributed grad_comp_op_name backward_function_id".split()
)
_LONGEST_LIST = 32
_FRAME = re.compile(r'\s*File "(.*)", line (\d+)')


def plain_attributes(attrs: Mapping[str, Any]) -> dict[str, Any]:
    plain = {name: _plain(value) for name, value in attrs.items() if name not in _BOOKKEEPING}
    if isinstance(plain.get("equation"), str):
        plain["equation"] = _in_alphabetical_order(plain["equation"])
    return plain


def _in_alphabetical_order(equation: str) -> str:
    """Paddle spells an einsum's "..." with letters that differ from process to process."""
    letters = dict(zip(dict.fromkeys(filter(str.isalpha, equation)), string.ascii_letters))
    return "".join(letters.get(character, character) for character in equation)


def _plain(value: Any) -> Any:
    if isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        if len(value) > _LONGEST_LIST:
            return f"<{len(value)} values, checksum {zlib.crc32(repr(value).encode()):08x}>"
        return tuple(_plain(item) for item in value)
    return pir.dtype_name(value) if pir.is_data_type(value) else str(value)


def source_line(callstack: Sequence[str]) -> str | None:
    """The innermost frame that is the user's, as "train.py:41"."""
    return next(filter(None, map(_users_frame, reversed(callstack))), None)


def part_of(callstack: Sequence[str]) -> str | None:
    """Paddle builds attention from single ops in these functions, if it has no kernel for it."""
    if not any(line.endswith(("in _math_attention", "in _repeat_kv")) for line in callstack):
        return None
    # Other callers may return the weights.
    callers = (line for line in callstack if line.endswith("in scaled_dot_product_attention"))
    return ATTENTION if any(PADDLES in line for line in callers) else None


def users_files(callstack: Iterable[str]) -> set[str]:
    """The paths of the user's files among the frames."""
    return {frame[1] for line in callstack if _users_frame(line) and (frame := _FRAME.match(line))}


@functools.lru_cache(maxsize=4096)
def _users_frame(line: str) -> str | None:
    frame = _FRAME.match(line)
    if frame is None or not is_users_file(frame[1]):
        return None
    return f"{short_path(frame[1])}:{frame[2]}"


@functools.cache
def short_path(file: str) -> str:
    """From the folder that Python imports it from, since many libraries have a `modeling.py`."""
    path = PurePath(os.path.abspath(file))
    roots = set(map(PurePath, map(os.path.abspath, sys.path)))
    root = next((parent for parent in path.parents if parent in roots), path.parent)
    return path.relative_to(root).as_posix()


def is_random(type: str, attrs: Mapping[str, Any]) -> bool:
    if rule_of(type).random or (attrs.get("random_u") == 0 and not type.endswith("_grad")):
        return True
    if type.endswith("_grad") or attrs.get("is_test"):
        return False
    rates = [v for name, v in attrs.items() if "dropout" in name and isinstance(v, float)]
    if rates:
        return any(rates)
    return "seed" in attrs and attrs.get("p") != 0
