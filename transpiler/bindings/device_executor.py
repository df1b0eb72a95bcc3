"""Guards against three ways in which Paddle's executor goes wrong on a device, with no error.

It runs an op that has no kernel for the device on the host, and one whose operand is on the host on
the device, both times on a copy. An in-place op then changes only that copy.

It takes such a copy of a persistable value for persistable too, and leaves it in the user's scope.

And it copies host values to a plug-in's device on a stream of their own, but by default reuses a
copy's memory as soon as its reader is enqueued. The next copy can overwrite it before it is read.
"""

import functools
from collections.abc import Sequence
from typing import Any

import paddle
from paddle.base import core

from transpiler.bindings import device_memory, pir, tensors
from transpiler.bindings.executor import Executable, Scope, flags_set, tensors_in
from transpiler.bindings.tensors import Tensor

# When off, memory is freed only once an event shows that its last reader has run.
_FREE_EARLY = "FLAGS_fast_eager_deletion_mode"


class DeviceExecutable(Executable):
    """Its last outputs are the final values of `overwritten`, which are inputs or persistent.

    Each one that turns out not to be in its tensor's own memory is copied there.
    """

    def __init__(
        self,
        program: pir.Program,
        inputs: Sequence[str],
        outputs: Sequence[str],
        persistent: Sequence[str],
        scope: Scope,
        place: Any,
        overwritten: Sequence[str],
    ) -> None:
        before = set(scope.local_var_names())
        super().__init__(program, inputs, outputs, persistent, scope, place)
        self._copies = tensors_in(scope, set(scope.local_var_names()) - before)
        positions = {name: index for index, name in enumerate(inputs)}
        self._flags = {_FREE_EARLY: False} if isinstance(place, paddle.CustomPlace) else {}
        self._targets = [positions.get(name, name) for name in overwritten]

    def run(self, inputs: list[Tensor], state: Sequence[Tensor] = ()) -> list[Tensor]:
        targets: list[Tensor] = [
            inputs[target] if isinstance(target, int) else tensors.find(self._scope, target)
            for target in self._targets
        ]
        with flags_set(self._flags):
            results = super().run(inputs, state)
        for target in reversed(targets):
            result = results.pop()
            if target._numel() and result._ptr() != target._ptr():
                device_memory.copy_into(target, result)
        for copy in self._copies:
            copy._clear()
        return results


def lost_inside(op: pir.Operation, device: str) -> str | None:
    """An op in this one's blocks that would overwrite only a copy of a value from outside them.

    Its result never leaves the block, so it cannot be written back.
    """
    nested = list(pir.nested_ops(op))
    outside = {pir.identity(value) for value in pir.captured_values(op)} if nested else set()
    for inner in nested:
        for index in pir.overwritten_operands(inner).values():
            operand, name = inner.operand_source(index), inner.name().removeprefix("pd_op.")
            kernel = "assign" if name == "assign_out_" else name.removesuffix("_")
            is_outer = pir.identity(operand) in outside and operand.is_dense_tensor_type()
            if is_outer and not has_kernel(kernel, device, pir.type_of(operand).dtype):
                return name
    return None


def has_kernel(name: str, device: str, dtype: str) -> bool:
    return not _kernels(name).isdisjoint({(device, dtype), (f"{device}dnn", dtype)})


@functools.cache
def _kernels(name: str) -> set[tuple[str, str]]:
    """The devices and dtypes of a kernel. Paddle lists them like "(GPU, NCHW, float32)"."""
    keys = (key.strip("()").split(", ") for key in _registered().get(name, ()))
    return {(backend.lower(), dtype) for backend, _, dtype in keys}


@functools.cache
def _registered() -> dict[str, list[str]]:
    return core._get_registered_phi_kernels()  # type: ignore[attr-defined]
