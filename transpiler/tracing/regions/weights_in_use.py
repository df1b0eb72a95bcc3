"""Lends a region's weights the memory that they are to have while it runs."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import paddle

from transpiler.bindings import device_memory, eager_access, eager_memory, tensors
from transpiler.bindings.tensors import Tensor
from transpiler.devices import accelerator

SMALL = 2**16  # elements. Kernels change such a tensor, like a norm's statistics, with no trace.


class Loan:
    """Tells what the region has changed, and leaves the tensors as they were."""

    def __init__(
        self, own: Mapping[str, Any], memory: Mapping[str, Tensor], copied: Callable[[str], bool]
    ) -> None:
        """`copied(name)` says whether a tensor may be written, and so gets a copy."""
        self._own, self._originals = own, memory
        self.memory = {
            n: device_memory.copy_of(each) if copied(n) else each for n, each in memory.items()
        }
        self.written: set[str] = set()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with eager_access.overlooking_writes(), contextlib.ExitStack() as stack:
            for name, tensor in self._own.items():
                stack.enter_context(eager_memory.lent(tensor, self.memory[name]))
            yield

    @contextlib.contextmanager
    def watched(self, buffers: Mapping[str, tuple[Any, str]]) -> Iterator[None]:
        """`buffers` has the Layer and attribute of each that the region could replace."""
        with self.held():
            stamps = {name: eager_memory.stamp(tensor) for name, tensor in self._own.items()}
            try:
                yield
            finally:
                for name, tensor in self._own.items():
                    now = _put_back(*buffers[name], tensor) if name in buffers else tensor
                    if eager_memory.stamp(now) != stamps[name] or self._differs(name):
                        self.written.add(name)
                        self.memory[name] = eager_memory.plain_dense(now, accelerator().place)

    def _differs(self, name: str) -> bool:
        now, before = self.memory[name], self._originals[name]
        if now is before:
            return False
        return not np.array_equal(tensors.to_array(now), tensors.to_array(before), equal_nan=True)


def buffers_of(model: Any, own: Mapping[str, Any]) -> dict[str, tuple[Any, str]]:
    """Those of the state dict. To replace any other is to change Python's state."""
    names = {id(tensor): name for name, tensor in own.items()}
    return {
        names[id(tensor)]: (layer, attribute)
        for layer in model.sublayers(include_self=True)
        for attribute, tensor in vars(layer)["_buffers"].items()
        if id(tensor) in names and attribute not in layer._non_persistable_buffer_names_set
    }


def _put_back(layer: Any, attribute: str, tensor: Any) -> Any:
    buffers = vars(layer)["_buffers"]
    now = buffers.get(attribute)
    if not isinstance(now, paddle.Tensor) or (now.shape, now.dtype) != (tensor.shape, tensor.dtype):
        return tensor  # a change of Python's state, rather than of the weight
    buffers[attribute] = tensor
    return now
