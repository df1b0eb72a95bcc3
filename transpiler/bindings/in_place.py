"""Gives `h[index] = v` and `paddle.assign(v, h)` the gradients that they have in eager mode.

In a static graph they overwrite `h`, but later ops go on naming the old value. Autodiff then skips
the write: `v` gets no gradient, and the overwritten elements get one.
"""

from typing import Any

import paddle
from paddle.base import core

from transpiler.bindings import pir
from transpiler.bindings.patching import Plain

Latest = dict[int, pir.Value]  # by the identity of an overwritten value, its last version
# Autodiff looks for the gradient of these at their operand, not at their result.
_BY_OPERAND = ("pd_op.assign_out_", "pd_op.array_write_", "pd_op.increment_")


def differentiable_writes(op: pir.Operation) -> list[tuple[pir.Value, pir.Value]]:
    """Each temporary that an op overwrites with something that needs a gradient, and its result."""
    overwritten = pir.overwritten_operands(op)
    if not overwritten or op.name() in _BY_OPERAND or not core.has_vjp(op):
        return []
    pairs = ((op.operand_source(old), op.result(new)) for new, old in overwritten.items())
    return [(old, new) for old, new in pairs if _is_temporary(old) and not new.stop_gradient]


def follow_writes(block: Any) -> Latest:
    """Makes the ops after a write read its result. That is the same memory, so values stay."""
    latest: Latest = {}
    for op in block.ops:
        for reader in (op, *pir.nested_ops(op)) if latest else ():
            for operand in reader.operands():
                if (newer := latest.get(pir.identity(operand.source()))) is not None:
                    operand.set_source(newer)
        for inner in op.blocks() if op.num_regions() else ():
            follow_writes(inner)
        name = op.name()
        if name in ("pd_op.set_value", "pd_op.set_value_") and not op.result(0).stop_gradient:
            writes = differentiable_writes(op)
            _block_gradient(op)
        else:
            writes = _detach_copy(op) if name == "pd_op.assign_out_" else differentiable_writes(op)
        for old, new in writes:
            if old.block == block:
                latest.update({known: new for known, last in latest.items() if last.is_same(old)})
                latest[pir.identity(old)] = new
    return latest


def _block_gradient(op: pir.Operation) -> None:
    """The gradient of `set_value` is the identity. So first write with an op that masks it."""
    x, *bounds = op.operands_source()
    maker = x.get_defining_op()
    is_done = maker is not None and maker.name().startswith("pd_op.set_value_with_tensor")
    if x.persistable or (is_done and maker.operand_source(2).is_same(bounds[0])):
        return
    write = getattr(pir.ops, "set_value_with_tensor" + "_" * op.name().endswith("_"))
    with pir.inserting_before(op):
        cleared = write(x, paddle.zeros([], x.dtype), *bounds, op.attrs()["axes"], [], [])
    cleared.stop_gradient = False
    op.operand(0).set_source(cleared)


def _detach_copy(op: pir.Operation) -> list[tuple[pir.Value, pir.Value]]:
    """Autodiff gives all of a target's gradient to both its versions. So later ops read a copy."""
    x, target = op.operands_source()
    if x.stop_gradient or target.stop_gradient or not _is_temporary(target):
        return []
    if target.block != op.get_parent_block():
        return []
    with pir.inserting_before(op):
        read, written = pir.ops.assign(x), pir.ops.assign(x)
    read.stop_gradient, written.stop_gradient = False, True
    op.operand(0).set_source(written)
    return [(target, read)]


def assign_out(plain: Plain, x: Any, target: Any) -> Any:
    """As `set_item`."""
    result = plain(x, target)
    is_local = pir.is_value(target) and _is_temporary(target) and target.block == result.block
    if is_local and paddle.is_grad_enabled() and not x.stop_gradient:
        target.stop_gradient = False
    return result


def set_item(plain: Plain, target: pir.Value, index: Any, value: Any) -> Any:
    """An op needs a gradient if an operand does when it is built, so the target must say so now."""
    result = plain(target, index, value)
    if pir.is_value(result) and _is_temporary(target) and not result.stop_gradient:
        target.stop_gradient = False
    return result


def differentiate(plain: Plain, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    outputs = [outputs] if pir.is_value(outputs) else list(outputs)
    latest = follow_writes(outputs[0].block) if outputs else {}
    return plain([latest.get(pir.identity(each), each) for each in outputs], *args, **kwargs)


def _is_temporary(value: pir.Value) -> bool:
    return bool(value.initialized() and value.is_dense_tensor_type() and not value.persistable)
