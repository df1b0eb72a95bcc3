"""Several arrays as one run of bytes that describes itself.

A message is its length and its header's length, as two int64; a header of JSON with the arrays'
types and shapes; and the arrays. Each part is padded to keep the next aligned.
"""

import functools
import json
import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

PREFIX = struct.Struct("<qq")
_ALIGNMENT = 16

_Layout = tuple[tuple[np.dtype, tuple[int, ...], int], ...]  # each array's type, shape and offset


def packed_size(arrays: Sequence[np.ndarray]) -> int:
    return _plan(tuple([(array.dtype, array.shape) for array in arrays]))[2]


def pack(arrays: Sequence[np.ndarray], into: np.ndarray | None = None) -> np.ndarray:
    """Copies the arrays into one message of bytes."""
    head, layout, size = _plan(tuple([(array.dtype, array.shape) for array in arrays]))
    message = np.empty(size, np.uint8) if into is None else into
    message[: len(head)] = head
    for array, (dtype, shape, offset) in zip(arrays, layout):
        np.ndarray(shape, dtype, message, offset)[...] = array
    return message


def unpack(message: np.ndarray) -> list[np.ndarray]:
    """Views of the arrays in a message."""
    _, header_size = PREFIX.unpack_from(message.data)
    layout = _read_header(message[PREFIX.size : PREFIX.size + header_size].tobytes())
    return [np.ndarray(shape, dtype, message, offset) for dtype, shape, offset in layout]


@functools.lru_cache(maxsize=256)
def _plan(signature: tuple[tuple[Any, Any], ...]) -> tuple[np.ndarray, _Layout, int]:
    header = json.dumps([(dtype.str, shape) for dtype, shape in signature]).encode()
    layout = _read_header(header)
    size = PREFIX.size + len(header)
    if layout:
        dtype, shape, offset = layout[-1]
        size = offset + dtype.itemsize * math.prod(shape)
    return np.frombuffer(PREFIX.pack(size, len(header)) + header, np.uint8), layout, size


@functools.lru_cache(maxsize=256)
def _read_header(header: bytes) -> _Layout:
    layout, offset = [], PREFIX.size + len(header)
    for name, shape in json.loads(header):
        dtype = np.dtype(name)
        if dtype.hasobject:
            raise TypeError("Arrays of Python objects cannot travel between ranks.")
        offset += -offset % _ALIGNMENT
        layout.append((dtype, tuple(shape), offset))
        offset += dtype.itemsize * math.prod(shape)
    return tuple(layout)
