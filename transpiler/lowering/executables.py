"""Compiles a run of ops for this rank's device."""

from collections.abc import Sequence

from passes.errors import TranspileError
from passes.ir import Op
from transpiler.bindings.device_executor import DeviceExecutable, lost_inside
from transpiler.bindings.executor import Executable, Scope
from transpiler.devices import Accelerator
from transpiler.lowering.lowering import Block, Lowering, published


def build_executable(
    lowering: Lowering, block: Block, scope: Scope, device: Accelerator
) -> Executable:
    """Whatever the ops overwrite, of `inputs` and `state`, has changed after each run."""
    ops, inputs, outputs, state = block
    if device.name == "cpu":
        program = lowering.lower(block)
        return Executable(program, inputs, [*map(published, outputs)], state, scope, device.place)
    _refuse_lost_updates(lowering, ops, device.name)
    written = {name for op in ops for name in op.overwrites}
    overwritten = [name for name in (*inputs, *state) if name in written]
    program = lowering.lower(block._replace(outputs=(*outputs, *overwritten)))
    names = [published(name) for name in (*outputs, *overwritten)]
    return DeviceExecutable(program, inputs, names, state, scope, device.place, overwritten)


def _refuse_lost_updates(lowering: Lowering, ops: Sequence[Op], device: str) -> None:
    for op in ops:
        if op.key is not None and (inner := lost_inside(lowering.originals[op.key].op, device)):
            raise TranspileError(
                f"`{inner}` has no kernel for {device}, so inside this `{op.type}` it would update "
                "a copy on the host, and the update would be lost. Move it out of the control "
                "flow, or install a plug-in that has the kernel.",
                op.source,
            )
