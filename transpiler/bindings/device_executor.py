"""Makes in-place ops safe on a device.

Paddle runs an op that has no kernel for the device on the host, and one whose operand is on the
host on the device, both times on a copy. If the op works in place it changes only that copy, and
a model stops learning with no error.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from paddle.base import core

from transpiler.bindings import device_memory, pir, tensors
from transpiler.bindings.executor import Executable, Scope
from transpiler.bindings.tensors import Tensor


class WritingBack(Executable):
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
        super().__init__(program, inputs, outputs, persistent, scope, place)
        positions = {name: index for index, name in enumerate(inputs)}
        self._targets = [positions.get(name, name) for name in overwritten]

    def run(self, inputs: list[Tensor]) -> list[Tensor]:
        targets: list[Tensor] = [
            inputs[target] if isinstance(target, int) else tensors.find(self._scope, target)
            for target in self._targets
        ]
        results = super().run(inputs)
        for target in reversed(targets):
            result = results.pop()
            if target._numel() and result._ptr() != target._ptr():
                device_memory.copy_into(target, result)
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
            if is_outer and (device, pir.type_of(operand).dtype) not in _kernels(kernel):
                return name
    return None


@functools.cache
def _kernels(name: str) -> set[tuple[str, str]]:
    """The devices and dtypes of a kernel. Paddle lists them like "(GPU, NCHW, float32)"."""
    keys = (key.strip("()").split(", ") for key in core._get_registered_phi_kernels().get(name, ()))
    return {(backend.lower(), dtype) for backend, _, dtype in keys}
