"""The memory of eager tensors: sharing it with a scope, and taking it away."""

import contextlib
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle
from paddle.base import core

from passes.ir import Type
from transpiler.bindings import pir, tensors
from transpiler.bindings.tensors import Tensor

# Paddle's own, whatever is patched later.
dense_of: Callable[[Any], Tensor] = paddle.Tensor.get_tensor
has_data: Callable[[Any], bool] = paddle.Tensor._is_initialized
_address, _version = paddle.Tensor.data_ptr, paddle.Tensor.inplace_version.__get__
_offset, _is_dense = paddle.Tensor.offset.__get__, paddle.Tensor.is_dense
_is_contiguous, _detach = paddle.Tensor.is_contiguous, paddle.Tensor.detach

Stamp = tuple[int, int] | None


@dataclass(frozen=True)
class Absence:
    """Stands for the contents of a tensor that this rank does not hold whole."""

    name: str
    place: Any  # where the contents would be
    filled: Callable[[], AbstractContextManager[None]]  # gives it memory for one write
    dense: Tensor  # Python has one object for each, so its id tells the tensor's aliases too
    alias: Any  # keeps `dense` alive
    forget: Callable[[], object]


_absent: dict[int, Absence] = {}


def stamp(tensor: Any) -> Stamp:
    """Changes when the tensor gets other memory, and with most ops that work in place."""
    return (_address(tensor), _version(tensor)) if has_data(tensor) else None


def allocation_of(tensor: Any) -> int | None:
    """The address at which the memory begins that a tensor shares with its views."""
    return _address(tensor) - _offset(tensor) if has_data(tensor) and _is_dense(tensor) else None


def overlapping(tensors: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    """The pairs that have some memory in common, as a slice and its base do."""
    by_allocation = defaultdict(list)
    for tensor in tensors:
        by_allocation[allocation_of(tensor)].append(tensor)
    by_allocation.pop(None, None)
    for group in by_allocation.values():
        for one, other in itertools.combinations(group, 2):
            if np.shares_memory(_addresses_of(one), _addresses_of(other)):
                yield one, other


def _addresses_of(tensor: Any) -> np.ndarray:
    """An array that must not be read, since the tensor may be on a device."""
    size = tensor.element_size()
    interface = {
        "data": (_address(tensor), True),
        "shape": tuple(tensor.shape),
        "strides": tuple(size * stride for stride in tensor.get_strides()),
        "typestr": f"V{size}",
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def is_plain(tensor: Any, place: Any) -> bool:
    """Whether an executor on that place can work in the tensor's own memory."""
    wanted = core.Place()
    wanted.set_place(place)
    return _is_contiguous(tensor) and not _offset(tensor) and tensor.place._equals(wanted)


def without_data(name: str, type: Type) -> Any:
    dtype = paddle.base.framework.paddle_type_to_proto_type[pir.data_type(type.dtype)]
    return core.eager.Tensor(dtype, list(type.shape), name, core.VarDesc.VarType.DENSE_TENSOR, True)


def share(tensor: Any, dense: Tensor) -> None:
    """Gives a tensor, and those that were detached from it, this memory."""
    own = dense_of(tensor)
    _reveal(own)
    own._share_data_nocheck_with(dense)


def hide(
    tensor: Any, name: str, place: Any, filled: Callable[[], AbstractContextManager[None]]
) -> None:
    """Frees its memory. It keeps its shape and dtype."""
    dense = dense_of(tensor)
    forget = weakref.finalize(tensor, _absent.pop, id(dense), None)
    _reveal(dense)
    _absent[id(dense)] = Absence(name, place, filled, dense, _detach(tensor), forget)
    dense._clear()


@contextlib.contextmanager
def lent(tensor: Any, dense: Tensor) -> Iterator[None]:
    """Gives a tensor this memory for the length of a block, whether it has its own or not."""
    own = dense_of(tensor)
    kept = tensors.alias_of(own)
    own._share_data_nocheck_with(dense)
    try:
        yield
    finally:
        own._share_data_nocheck_with(kept)


def viewing(dense: Tensor) -> Any:
    """A new eager tensor in that memory."""
    tensor = core.eager.Tensor()
    dense_of(tensor)._share_data_nocheck_with(dense)
    return tensor


def plain_dense(tensor: Any, place: Any) -> Tensor:
    """An eager tensor's contents as an executor on that place takes them. It may be no copy."""
    if not _is_dense(tensor):  # the gradient of a table with `sparse=True`
        rows, values = paddle.to_tensor(tensor.rows()), paddle.to_tensor(tensor.numpy())
        tensor = paddle.scatter_nd(rows.unsqueeze(1), values, tensor.shape)
    if not tensor.size:
        return tensors.from_array(tensor.numpy(), place)
    if not is_plain(tensor, place):
        tensor = _detach(tensor).contiguous().clone()._copy_to(place, True)
    return tensors.alias_of(dense_of(tensor))


def absence_of(thing: Any) -> Absence | None:
    if not isinstance(thing, paddle.Tensor) or has_data(thing):
        return None
    return _absent.get(id(dense_of(thing))) if _is_dense(thing) else None


def _reveal(dense: Tensor) -> None:
    if absence := _absent.get(id(dense)):
        absence.forget()
