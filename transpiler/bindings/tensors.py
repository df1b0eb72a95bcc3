"""Dense tensors: the values that scopes hold."""

import ctypes
from typing import Any

import numpy as np
from paddle.base import core
from paddle.base.framework import paddle_type_to_proto_type

from transpiler.bindings.pir import DTYPES, data_type

Tensor = Any

# By the older numbers, which tensors still use.
DTYPE_NAMES = {paddle_type_to_proto_type[dtype]: name for dtype, name in DTYPES.items()}


def from_array(array: np.ndarray, place: Any) -> Tensor:
    """Copies an array to a place."""
    tensor = core.DenseTensor()
    tensor.set(array, place)
    return tensor


def to_array(tensor: Tensor) -> np.ndarray:
    """Copies a tensor to the host."""
    return np.array(tensor)


def memory_of(tensor: Tensor, dtype: np.dtype) -> np.ndarray:
    """The memory of a tensor on the host, as an array that is valid while the tensor keeps it."""
    size = tensor._numel() * dtype.itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(tensor._ptr()), dtype).reshape(
        tensor.shape()
    )


def is_tensor(thing: object) -> bool:
    return isinstance(thing, core.DenseTensor)


def view(flat: Tensor, start: int, shape: tuple[int, ...]) -> Tensor:
    """A part of a one-dimensional tensor, in the same memory."""
    part = flat._slice(start, start + int(np.prod(shape, dtype=np.int64)))
    part._set_dims(list(shape))
    return part


def alias_of(tensor: Tensor) -> Tensor:
    """Another tensor in the same memory."""
    alias = core.DenseTensor()
    alias._share_data_nocheck_with(tensor)
    return alias


def without_data(tensor: Tensor) -> Tensor:
    """A tensor of the same shape and dtype that holds no memory."""
    alias = alias_of(tensor)
    alias._clear()
    return alias


def hollow(dtype: str, shape: list[int]) -> Tensor:
    """As `without_data` gives."""
    tensor = core.DenseTensor()
    tensor._set_dims([1])
    tensor._mutable_data(core.CPUPlace(), paddle_type_to_proto_type[data_type(dtype)])
    tensor._clear()
    tensor._set_dims(shape)
    return tensor


def find(scope: Any, name: str) -> Tensor | None:
    """The scope's tensor of that name, if it has one that holds data."""
    variable = scope.find_var(name)
    tensor = None if variable is None else variable.get_tensor()
    return tensor if tensor is not None and tensor._is_initialized() else None


def store(scope: Any, name: str, tensor: Tensor) -> None:
    """Puts a tensor in a scope, without copying it."""
    scope.var(name).get_tensor()._share_data_nocheck_with(tensor)


def release(scope: Any, name: str) -> None:
    if (tensor := find(scope, name)) is not None:
        tensor._clear()
