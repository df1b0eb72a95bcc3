"""Compiles a run of ops for this rank's device."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from passes.errors import TranspileError
from passes.ir import OPAQUE, Op, Trait
from passes.sections import TASKS
from transpiler.bindings.cpu_executor import CpuExecutable
from transpiler.bindings.device_executor import DeviceExecutable, lost_inside
from transpiler.bindings.device_memory import is_on_host
from transpiler.bindings.executor import Executable, Scope
from transpiler.bindings.fingerprints import fingerprint
from transpiler.bindings.host_sizes import keep_sizes_on_host
from transpiler.bindings.tensors import Tensor
from transpiler.devices import Accelerator
from transpiler.lowering.constants import fold_constants
from transpiler.lowering.lowering import Block, Lowering, published


class _OnDevice:
    """Compiles a block for the places that its inputs come in, once they are known.

    Some kernels leave a result on the host, as fused attention does with its seed, and their
    gradients read it there. Only integers are left so, which keeps arithmetic on the device.
    """

    def __init__(self, lowering: Lowering, block: Block, scope: Scope, device: Accelerator) -> None:
        self._lowering, self._block, self._scope, self._device = lowering, block, scope, device
        self._integers = [i for i, n in enumerate(block.inputs) if not lowering.types[n].is_float]
        self._compiled: dict[tuple[str, ...], Executable] = {}

    def run(self, inputs: list[Tensor]) -> list[Tensor]:
        names = self._block.inputs
        on_host = tuple(names[i] for i in self._integers if is_on_host(inputs[i]))
        if on_host not in self._compiled:
            self._compiled[on_host] = self._compile(on_host)
        return self._compiled[on_host].run(inputs)

    def _compile(self, on_host: tuple[str, ...]) -> Executable:
        ops, inputs, outputs, state = self._block
        written = {name for op in ops for name in op.overwrites}
        overwritten = [name for name in (*inputs, *state) if name in written]
        outputs, place = (*outputs, *overwritten), self._device.place
        program = self._lowering.lower(self._block._replace(outputs=outputs), on_host)
        keep_sizes_on_host(program)
        names = [published(name) for name in outputs]
        return DeviceExecutable(program, inputs, names, state, self._scope, place, overwritten)


@dataclass
class _Form:
    """One executor for all equal programs, such as those of a model's layers.

    An executor takes a thread, and about 8 KiB for each op.
    """

    build: Callable[[float], CpuExecutable]
    share: float = 0.0  # of their section's garbage, which is known when the first of them runs

    @functools.cached_property
    def executable(self) -> CpuExecutable:
        return self.build(min(self.share, 1.0))


_FORMS: WeakValueDictionary[Hashable, _Form] = WeakValueDictionary()


class _OfForm(NamedTuple):
    form: _Form
    # Not their tensors: if one outlived the scope, pybind would give it out again for a new one.
    variables: Sequence[Any]

    def run(self, inputs: list[Tensor]) -> list[Tensor]:
        return self.form.executable.run(inputs, [each.get_tensor() for each in self.variables])


Runnable = CpuExecutable | _OfForm | _OnDevice


def build_executable(
    lowering: Lowering, block: Block, scope: Scope, device: Accelerator, among: int = 1
) -> Runnable:
    """Whatever the ops overwrite, of `inputs` and `state`, has changed after each run."""
    if device.name == "cpu":
        return _on_cpu(lowering, block, scope, among)
    _refuse_lost_updates(lowering, block.ops, device.name)
    return _OnDevice(lowering, block, scope, device)


def _on_cpu(lowering: Lowering, block: Block, scope: Scope, among: int) -> Runnable:
    ops, inputs, outputs, state = block
    program, names = lowering.lower(block), [*map(published, outputs)]
    is_steady = all(_is_steady(op, lowering) for op in ops)

    def build(given: Sequence[str], share: float) -> CpuExecutable:
        constants = fold_constants(program, scope) if ops[0].section in TASKS else {}
        return CpuExecutable(program, given, names, state, scope, share, is_steady, constants)

    if among == 1 or not (digest := fingerprint(program)):
        return build(inputs, 1 / among)
    new = _Form(functools.partial(build, (*inputs, *state)))
    form = _FORMS.setdefault((digest, scope.raw_address(), is_steady), new)
    form.share += 1 / among
    return _OfForm(form, [*map(scope.find_var, state)])


def _is_steady(op: Op, lowering: Lowering) -> bool:
    # What a user's pass adds need not have a type.
    types = [lowering.types.get(name) for name in op.outputs if name]
    is_dense = all(type is not None and type.dtype != OPAQUE for type in types)
    return is_dense and Trait.MAY_BE_EMPTY not in op.traits


def _refuse_lost_updates(lowering: Lowering, ops: Sequence[Op], device: str) -> None:
    for op in ops:
        if op.key is not None and (inner := lost_inside(lowering.originals[op.key].op, device)):
            raise TranspileError(
                f"`{inner}` has no kernel for {device}, so inside this `{op.type}` it would update "
                "a copy on the host, and the update would be lost. Move it out of the control "
                "flow, or install a plug-in that has the kernel.",
                op.source,
            )
