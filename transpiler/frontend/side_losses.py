"""Makes the side losses that Python layers inject into terms of the loss.

A mixture of experts passes its balance loss to a PyLayer whose forward ignores it, and whose
backward returns ones for it. That gradient does not follow from the loss's, so it would miss every
factor that micro-batches, replicas and the loss scale put on the seed. As a term, it gets them all.

Before: y = pylayer(x, side), whose backward gives `weight` for side
After:  y = pylayer(x, 0)    term = sum(side * weight)    loss = loss + (term - detach(term))
"""

from collections.abc import Iterable, Sequence

import paddle

from transpiler.bindings import autodiff, pir
from transpiler.frontend.eager_regions import note_on
from transpiler.frontend.expert_ops import is_by_expert

_PY_LAYER, _PUSH, _POP = "pd_op.pylayer", "cf.tuple_push", "cf.tuple_pop"


def with_side_losses(loss: pir.Value, copies: pir.Mapping) -> pir.Value:
    """Its value is that of `loss`. `copies` leads from the user's values to this program's."""
    ops = loss.block.ops
    if not any(op.name() == _PY_LAYER for op in ops):
        return loss
    for layer in _differentiated(ops, loss):
        is_users = layer.name() == _PY_LAYER and not (note_on(layer) or is_by_expert(layer))
        if is_users and (unread := _unread_operands(layer)):
            for term in _terms(layer, unread, copies):
                nothing = pir.ops.subtract(term, _detached(term))
                loss = pir.ops.add(loss, pir.ops.cast(nothing, loss.dtype))
    return loss


def read_copies(ops: Iterable[pir.Operation], copies: pir.Mapping) -> None:
    """A backward function runs after the program was copied, but closes over the user's values."""
    for layer in (op for op in pir.walk(ops) if op.name() == _PY_LAYER):
        for operand in (each for op in pir.nested_ops(layer) for each in op.operands()):
            if operand.source().initialized() and copies.has(operand.source()):
                operand.set_source(copies.look_up(operand.source()))


def _differentiated(ops: Sequence[pir.Operation], loss: pir.Value) -> list[pir.Operation]:
    """Those that the loss's gradient reaches."""
    reached, found = {pir.identity(loss)}, []
    for op in reversed(ops):
        if not reached.isdisjoint(map(pir.identity, op.results())):
            found.append(op)
            reached.update(pir.identity(x) for x in pir.read_by(op) if _takes_gradient(x))
    return found


def _unread_operands(layer: pir.Operation) -> list[int]:
    """Those that take a gradient, although no result is computed from them."""
    (block,) = layer.blocks()
    _, read = pir.needed_for(block.ops[:-1], block.ops[-1].operands_source())
    given = enumerate(layer.operands_source())
    return [n for n, x in given if _takes_gradient(x) and pir.identity(x) not in read]


def _terms(layer: pir.Operation, unread: list[int], copies: pir.Mapping) -> list[pir.Value]:
    """One for each of these operands whose gradient can be had without the backward pass."""
    weights = {}
    with autodiff.trial_backward(layer) as backward:
        if backward is None:
            return []
        read_copies([backward], copies)
        *steps, last = next(iter(backward.blocks())).ops
        results, saved = last.operands_source(), _saved(layer, steps)
        steps = [op for op in steps if op.name() != _POP]
        for position in (n for n in unread if results[n].initialized()):
            needed, read = pir.needed_for(steps, [results[position]])
            given = [saved.get(known, value) for known, value in read.items()]
            if all(_exists_outside(value, backward) for value in given):
                weights[position] = _copied(needed, zip(read.values(), given), results[position])
        _, read = pir.needed_for(steps, [x for n, x in enumerate(results) if n not in weights])
        still_read = {pir.identity(saved.get(known, value)) for known, value in read.items()}
    return [
        pir.ops.sum(pir.ops.multiply(_taken_from(layer, n, still_read), weight), [], None, False)
        for n, weight in weights.items()
    ]


def _taken_from(layer: pir.Operation, position: int, still_read: set[int]) -> pir.Value:
    """The layer gets a stand-in, so that it need not wait for a loss that takes all rows."""
    side = layer.operand_source(position)
    readers = [op for op in pir.nested_ops(layer) if any(map(side.is_same, op.operands_source()))]
    is_read = pir.identity(side) in still_read or any(op.name() != _PUSH for op in readers)
    with pir.inserting_before(layer):
        kept = pir.ops.assign(side)  # from later writes in place
        if is_read or not pir.type_of(side).is_static:
            stand_in = _detached(side)
        else:
            stand_in = paddle.zeros(side.shape, side.dtype)
    layer.operand(position).set_source(stand_in)
    for operand in (each for op in readers for each in op.operands()):
        if operand.source().is_same(side):
            operand.set_source(stand_in)
    return kept


def _saved(layer: pir.Operation, backward: Sequence[pir.Operation]) -> dict[int, pir.Value]:
    """What the forward block has pushed, by the value that the backward block pops for it."""
    (block,) = layer.blocks()
    pushed = [x for op in block.ops if op.name() == _PUSH for x in op.operands_source()[1:]]
    popped = [x for op in backward if op.name() == _POP for x in op.results()]
    return dict(zip(map(pir.identity, popped), pushed))


def _exists_outside(value: pir.Value, backward: pir.Operation) -> bool:
    is_gradient = any(map(value.is_same, backward.operands_source()))
    return not is_gradient and value.block == backward.get_parent_block()


def _copied(
    ops: Sequence[pir.Operation], given: Iterable[tuple[pir.Value, pir.Value]], result: pir.Value
) -> pir.Value:
    mapping = pir.new_mapping()
    for inside, outside in given:
        mapping.add(inside, _detached(outside))
    for op in ops:
        pir.clone_op(op, mapping)
    return _detached(mapping.look_up(result))


def _takes_gradient(value: pir.Value) -> bool:
    return pir.is_list(value) or not value.stop_gradient


def _detached(value: pir.Value) -> pir.Value:
    copy = pir.ops.assign(value)
    copy.stop_gradient = True
    return copy
