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
Named = dict[int, list[pir.Value]]  # by the id of an op, its first operands as the user named them
# Autodiff looks for the gradient of these at their operand, not at their result.
_BY_OPERAND = ("pd_op.assign_out_", "pd_op.array_write_", "pd_op.increment_")


def differentiable_writes(op: pir.Operation) -> list[tuple[pir.Value, pir.Value]]:
    """Each temporary that an op overwrites with something that needs a gradient, and its result."""
    overwritten = pir.overwritten_operands(op)
    if not overwritten or op.name() in _BY_OPERAND or not core.has_vjp(op):
        return []
    pairs = ((op.operand_source(old), op.result(new)) for new, old in overwritten.items())
    return [(old, new) for old, new in pairs if _is_temporary(old) and not new.stop_gradient]


def _read_latest(op: pir.Operation, latest: Latest, named: dict[int, list[pir.Value]]) -> None:
    for reader in pir.walk([op]):
        for operand in reader.operands():
            if (newer := latest.get(pir.identity(operand.source()))) is not None:
                named.setdefault(reader.id(), reader.operands_source())
                operand.set_source(newer)


def follow_writes(block: Any, named: Named) -> Latest:
    """Makes the ops after a write read its result. `named` gets what they read before."""
    latest: Latest = {}
    for op in block.ops:
        if latest:
            _read_latest(op, latest, named)
        for inner in pir.blocks_of(op):
            follow_writes(inner, named)
        name = op.name()
        if name in ("pd_op.set_value", "pd_op.set_value_") and not op.result(0).stop_gradient:
            writes = differentiable_writes(op)
            _block_gradient(op, named)
        elif name == "pd_op.assign_out_":
            writes = _detach_copy(op, named)
        else:
            writes = differentiable_writes(op)
        for old, new in writes:
            if old.block == block:
                latest.update({known: new for known, last in latest.items() if last.is_same(old)})
                latest[pir.identity(old)] = new
    return latest


def _block_gradient(op: pir.Operation, named: Named) -> None:
    """The gradient of `set_value` is the identity. So first write with an op that masks it."""
    x, *bounds = op.operands_source()
    maker = x.get_defining_op()
    is_done = maker is not None and maker.name().startswith("pd_op.set_value_with_tensor")
    if x.persistable or (is_done and maker.operand_source(2).is_same(bounds[0])):
        return
    in_place = op.name().endswith("_")
    write = pir.ops.set_value_with_tensor_ if in_place else pir.ops.set_value_with_tensor
    with pir.inserting_before(op):
        cleared = write(x, paddle.zeros([], x.dtype), *bounds, op.attrs()["axes"], [], [])
    cleared.stop_gradient = False
    _read_instead(op, [cleared], named)


def _detach_copy(op: pir.Operation, named: Named) -> list[tuple[pir.Value, pir.Value]]:
    """Autodiff gives all of a target's gradient to both its versions. So later ops read a copy."""
    x, target = op.operands_source()
    if x.stop_gradient or target.stop_gradient or not _is_temporary(target):
        return []
    if target.block != op.get_parent_block():
        return []
    with pir.inserting_before(op):
        read, written = pir.ops.assign(x), pir.ops.assign(x)
    read.stop_gradient, written.stop_gradient = False, True
    _read_instead(op, [written, read], named)
    return [(target, read)]


def _read_instead(op: pir.Operation, made: list[pir.Value], named: Named) -> None:
    """`made` are made of the op's first operand, and the first of them takes its place."""
    operands = named.setdefault(op.id(), op.operands_source())
    named.update({each.get_defining_op().id(): operands[:1] for each in made})
    op.operand(0).set_source(made[0])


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
    """Follows the writes for as long as autodiff takes.

    Paddle's threads order a write only with the ops that name its operand. A fetch, or an op built
    later, names the first version, so all writes must name that again.
    """
    outputs = [outputs] if pir.is_value(outputs) else list(outputs)
    named: Named = {}
    latest = follow_writes(outputs[0].block, named) if outputs else {}
    try:
        return plain([latest.get(pir.identity(each), each) for each in outputs], *args, **kwargs)
    finally:
        if named:
            for op in pir.walk(outputs[0].block.ops):
                for operand, source in zip(op.operands(), named.get(op.id(), ())):
                    operand.set_source(source)


def _is_temporary(value: pir.Value) -> bool:
    return bool(value.initialized() and value.is_dense_tensor_type() and not value.persistable)
