"""Paddle's Gloo process group, on NumPy arrays."""

import ctypes
from typing import Any

import numpy as np
import paddle
from paddle.base import core

from transpiler.bindings.arrays import array_dtype
from transpiler.bindings.device_collectives import REDUCE_OPS
from transpiler.bindings.device_memory import place_of
from transpiler.bindings.store import Store, uninterrupted
from transpiler.bindings.tensors import DTYPE_NAMES, Tensor

TIMEOUT_SECONDS = 30  # after which Gloo gives up on any wait and closes the group; not settable
HOST = paddle.CPUPlace()

_Memory: Any = ctypes.c_char * (1 << 46)
_NUMPY_TYPES = {dtype: array_dtype(name) for dtype, name in DTYPE_NAMES.items()}

# What Paddle's bindings turn Gloo's and the store's failures into.
ERRORS = (RuntimeError, ValueError, OSError)


def flat_view(tensor: Tensor) -> np.ndarray | None:
    """A contiguous tensor's own memory, or None if it is on a device. Keep the tensor alive."""
    count = tensor._numel()
    if count == 0:
        return np.empty(0, _NUMPY_TYPES[tensor._dtype()])
    if not tensor._place().is_cpu_place():
        return None
    return np.frombuffer(_Memory.from_address(tensor._ptr()), _NUMPY_TYPES[tensor._dtype()], count)


def overwrite(tensor: Tensor, values: np.ndarray) -> None:
    """Copies values of the same size and type into a tensor's memory, on any place."""
    tensor.set(values.reshape(tensor.shape()), place_of(tensor))


class Gloo:
    """One end of a process group, for one thread at a time.

    Arrays are flat, contiguous and not empty. Every call blocks, with the GIL released.
    """

    def __init__(self) -> None:
        # Groups take only eager tensors, and making one in static mode crashes.
        with paddle.base.dygraph.guard(HOST):
            self._eager = [core.eager.Tensor(), core.eager.Tensor()]
        self._dense = [tensor.get_tensor() for tensor in self._eager]
        self._group: Any = None

    def connect(self, store: Store, rank: int, size: int, group_id: int) -> None:
        """Joins a group, in place of any earlier one. The id must be new to this process."""
        with uninterrupted():
            self._group = core.ProcessGroupGloo.create(store, rank, size, group_id)

    def send(self, data: np.ndarray, destination: int) -> None:
        self._group.send(self._lend(data), destination, True)

    def recv(self, buffer: np.ndarray, source: int) -> None:
        """A shorter message fills the start of the buffer. A longer one aborts the process."""
        self._group.recv(self._lend(buffer), source, True)

    def all_reduce(self, values: np.ndarray, op: str) -> None:
        """For float32, float64, int32 and int64."""
        self._group.all_reduce(self._lend(values), REDUCE_OPS[op], True)
        self._release()

    def broadcast(self, data: np.ndarray, root: int) -> None:
        self._group.broadcast(self._lend(data), root, True)
        self._release()

    def all_gather(self, gathered: np.ndarray, data: np.ndarray) -> None:
        self._group.all_gather_into_tensor(self._lend(gathered, 1), self._lend(data), True)
        self._release()

    def _lend(self, array: np.ndarray, slot: int = 0) -> Any:
        self._dense[slot].set(array, HOST, True)  # shares the memory
        return self._eager[slot]

    def _release(self) -> None:
        for tensor in self._dense:
            tensor._clear()
