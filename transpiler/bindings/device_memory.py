"""Dense tensors on any place: allocation, views of their bytes, and copies."""

import ctypes
import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import paddle
from paddle.base import core

from transpiler.bindings.arrays import array_dtype
from transpiler.bindings.devices import kind_and_index
from transpiler.bindings.tensors import (
    DTYPE_NAMES,
    Tensor,
    alias_of,
    from_array,
    memory_of,
    to_array,
)

Signature = tuple[int, Sequence[int]]  # Paddle's number for the dtype, and the shape

_VarType = core.VarDesc.VarType
_ALIGNMENT = 256  # as Paddle's allocators give, and some kernels assume
_NUMBERS = {array_dtype(name): int(dtype) for dtype, name in DTYPE_NAMES.items()}
_FLOATS = {dtype: name for dtype, name in DTYPE_NAMES.items() if "float" in name}


def signature(tensor: Tensor) -> Signature:
    return int(tensor._dtype()), tuple(tensor.shape())


def dtype_of(of: Signature) -> np.dtype:
    return array_dtype(DTYPE_NAMES[_VarType(of[0])])


def byte_count(of: Signature) -> int:
    dtype, shape = of
    return core.size_of_dtype(_VarType(dtype)) * math.prod(shape)


def float_type(tensor: Tensor) -> str | None:
    """The name of a tensor's dtype, if it is a real floating-point one."""
    return _FLOATS.get(tensor._dtype())


def empty(of: Signature, place: Any) -> Tensor:
    return _retyped(core.DenseTensor(), of, place)


def empty_bytes(count: int, place: Any) -> Tensor:
    return empty((int(_VarType.UINT8), [count]), place)


def alias(tensor: Tensor) -> Tensor:
    """Another tensor on the same memory, which it keeps alive whatever becomes of the first."""
    other = core.DenseTensor()
    other._share_data_with(tensor)
    return other


def as_bytes(tensor: Tensor, place: Any) -> Tensor:
    """A flat uint8 view of a tensor that is on `place`."""
    return _retyped(alias(tensor), (int(_VarType.UINT8), [byte_count(signature(tensor))]), place)


def view(buffer: Tensor, offset: int, of: Signature, place: Any) -> Tensor:
    """A tensor on part of a buffer of bytes."""
    return _retyped(buffer._slice(offset, offset + byte_count(of)), of, place)


def offsets(signatures: Sequence[Signature]) -> list[int]:
    """Where tensors start if they lie side by side in a buffer, and then where it ends."""
    return [*accumulate((n + -n % _ALIGNMENT for n in map(byte_count, signatures)), initial=0)]


def upload(arrays: Sequence[np.ndarray], place: Any) -> list[Tensor]:
    """Copies all the arrays at once, since each copy makes the host wait for the device."""
    signatures = [(_NUMBERS[array.dtype], array.shape) for array in arrays]
    starts = offsets(signatures)
    joined = np.empty(starts[-1], np.uint8)
    for array, start in zip(arrays, starts):
        np.ndarray(array.shape, array.dtype, joined, start)[...] = array
    buffer = from_array(joined, place) if joined.size else None
    return [
        view(buffer, start, each, place) if byte_count(each) else empty(each, place)
        for start, each in zip(starts, signatures)
    ]


def place_of(tensor: Tensor) -> Any:
    """A tensor's place, as the class that `DenseTensor.set` demands."""
    kind, index = kind_and_index(tensor._place())
    if kind == "cpu":
        return paddle.CPUPlace()
    built_in = {"gpu": paddle.CUDAPlace, "xpu": paddle.XPUPlace}
    return built_in[kind](index) if kind in built_in else paddle.CustomPlace(kind, index)


def is_on(tensor: Tensor, place: Any) -> bool:
    return tensor._place()._equals(place)


def has_data(tensor: Tensor) -> bool:
    return bool(tensor._is_initialized() and tensor._numel() > 0)


def is_on_host(tensor: Tensor) -> bool:
    """False for one that holds no memory, and so has no place."""
    return bool(tensor._is_initialized()) and tensor._place().is_cpu_place()


def on_place(tensor: Tensor, place: Any) -> Tensor:
    """An alias of a tensor or, if it is elsewhere, a copy on `place`."""
    return alias(tensor) if is_on(tensor, place) else copy_of(tensor, place)


def copy_of(tensor: Tensor, place: Any = None) -> Tensor:
    """A copy on `place`, or beside the tensor."""
    copy = core.DenseTensor()
    copy._copy_from(tensor, tensor._place() if place is None else place)
    return copy


def copy_into(target: Tensor, source: Tensor) -> None:
    """Overwrites the target's own memory, wherever it is, in the compute stream's order."""
    if not target._numel() or target._ptr() == source._ptr():
        return
    if is_on_host(target) and is_on_host(source):  # `to_array` would copy all around a view
        ctypes.memmove(target._ptr(), source._ptr(), byte_count(signature(target)))
    elif target._place().is_cpu_place():  # `_copy_from` would return before the host has the data
        target.set(to_array(source), paddle.CPUPlace())
    else:
        target._copy_from(source, target._place())


def start_copy(target: Tensor, source: Tensor) -> None:
    """As `copy_into`, on the current stream. It may still run when this returns."""
    target._copy_from(source, target._place())


def cast(tensor: Tensor, dtype: str, place: Any) -> Tensor:
    """A converted copy. `DenseTensor._as_type` works only on the CPU and on GPUs."""
    with paddle.base.dygraph.guard(place):
        return _dense(paddle.cast(_eager(tensor, tensor.shape()), dtype))


def zeros(of: Signature, place: Any) -> Tensor:
    dtype, shape = of
    with paddle.base.dygraph.guard(place):
        return _dense(paddle.zeros(shape, DTYPE_NAMES[_VarType(dtype)]))


def reshaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """An alias with other sizes."""
    other = alias_of(tensor)
    other._set_dims(list(shape))
    return other


def elements(tensor: Tensor, start: int, stop: int) -> Tensor:
    """A flat view of some of a tensor's elements, of which there must be at least one."""
    return reshaped(tensor, [tensor._numel()])._slice(start, stop)


def row_of(matrix: Tensor, row: int) -> Tensor:
    """A view."""
    return matrix._slice(row, row + 1)


def take(tensor: Tensor, places: Tensor, dim: int, place: Any) -> Tensor:
    """The entries at these places along a dim."""
    with paddle.base.dygraph.guard(place):
        x, index = (_eager(each, each.shape()) for each in (tensor, places))
        return _dense(paddle.index_select(x, index, dim))


def join_columns(tensors: Sequence[Tensor], rows: int, place: Any) -> Tensor:
    """Takes each tensor for a matrix of so many rows, and puts them side by side."""
    if len(tensors) == 1:
        return tensors[0]
    if isinstance(place, paddle.CPUPlace):
        width = sum(each._numel() for each in tensors) // rows
        joined = empty((int(tensors[0]._dtype()), [rows, width]), place)
        np.concatenate([as_matrix(each, rows) for each in tensors], 1, out=as_matrix(joined, rows))
        return joined
    with paddle.base.dygraph.guard(place):
        matrices = [_eager(each, [rows, each._numel() // rows]) for each in tensors]
        return _dense(paddle.concat(matrices, axis=1))


def split_columns(tensor: Tensor, widths: Sequence[int], place: Any) -> list[Tensor]:
    """The reverse of `join_columns`. No width is 0."""
    if len(widths) == 1:
        return [tensor]
    if isinstance(place, paddle.CPUPlace):
        rows = tensor._numel() // sum(widths)
        source = as_matrix(tensor, rows)
        parts = [empty((int(tensor._dtype()), [rows, width]), place) for width in widths]
        for part, stop, width in zip(parts, accumulate(widths), widths):
            as_matrix(part, rows)[...] = source[:, stop - width : stop]
        return parts
    with paddle.base.dygraph.guard(place):
        matrix = _eager(tensor, [tensor._numel() // sum(widths), sum(widths)])
        return [_dense(each.contiguous()) for each in paddle.split(matrix, list(widths), axis=1)]


def as_matrix(tensor: Tensor, rows: int) -> np.ndarray:
    """A host tensor's own memory. NumPy copies it with far less overhead than an eager op."""
    return memory_of(tensor, dtype_of(signature(tensor))).reshape(rows, -1)


def _eager(tensor: Tensor, shape: Sequence[int]) -> Any:
    eager = core.eager.Tensor()
    eager.get_tensor()._share_data_with(reshaped(tensor, shape))
    return eager


def _dense(eager: Any) -> Tensor:
    """`get_tensor` alone would not keep the memory alive."""
    return alias(eager.get_tensor())


def _retyped(tensor: Tensor, of: Signature, place: Any) -> Tensor:
    """Allocates only if the tensor's memory is too small."""
    dtype, shape = of
    tensor._set_dims(list(shape))
    tensor._mutable_data(place, _VarType(dtype))
    return tensor
