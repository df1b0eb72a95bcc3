"""Stands in for the kernels that go wrong on a tensor without elements."""

from collections.abc import Mapping

import paddle

from passes.ir import Op, Type
from transpiler.bindings import pir
from transpiler.frontend.originals import Clone

_ops = pir.ops
# On no rows, they write the gradient of x even if it is left out.
_NORMS = ("layer_norm_grad", "group_norm_grad", "batch_norm_grad", "instance_norm_grad")


def lower(
    op: Op,
    original: pir.Operation,
    operands: list[pir.Value],
    types: Mapping[str, Type],
    clone: Clone,
) -> list[pir.Value]:
    """The op's outputs. `clone` builds the op itself on some operands."""
    if op.type in ("rnn", "rnn_grad"):
        return _with_a_row(operands, clone)
    if op.type == "topk":  # it would leave -1 for the size along its axis
        return _top_of_some(operands, int(op.attrs["axis"]), clone)
    if op.type == "reshape" and 0 in op.attrs.get("shape", ()):
        return [_reshape(operands[0], op.attrs["shape"], types[op.outputs[0]].shape)]
    if op.type == "gather" and op.attrs.get("axis") and len(operands[1].shape) == 1:
        return [_ops.index_select(*operands, int(op.attrs["axis"]))]  # it would give no shape
    if op.type == "matmul_grad" and sum(map(bool, op.outputs)) == 1:
        built = [index for index, result in enumerate(original.results()) if result.initialized()]
        (wanted,) = (index for index, name in zip(built, op.outputs) if name)
        return [_one_gradient(wanted, *operands, **op.attrs)] * len(op.outputs)
    results = clone(operands)
    if op.type in _NORMS:
        copy = results[-1].get_defining_op()
        copy.result(0).set_type(copy.operand_source(0).type())
    return results


def _with_a_row(operands: list[pir.Value], clone: Clone) -> list[pir.Value]:
    """A recurrent layer needs a row. One of zeros, with a gradient of zero, changes nothing."""
    rows = paddle.shape(operands[0])[1]
    extra = (rows == 0).astype(rows.dtype)

    def padded(x: pir.Value) -> pir.Value:
        if len(x.shape) == 3:  # time or layers, rows, features
            filler = paddle.zeros([paddle.shape(x)[0], extra, paddle.shape(x)[2]], x.dtype)
        elif pir.type_of(x).dtype in ("int32", "int64"):  # the rows' lengths
            filler = paddle.ones([extra], x.dtype)
        else:
            return x
        joined = paddle.concat([x, filler], int(len(x.shape) == 3))
        pir.set_shape(joined, x.shape)
        return joined

    def trimmed(x: pir.Value) -> pir.Value:
        has_rows = x.initialized() and len(x.shape) == 3
        return paddle.slice(x, [1], [0], [rows]) if has_rows else x

    return list(map(trimmed, clone(list(map(padded, operands)))))


def _top_of_some(operands: list[pir.Value], axis: int, clone: Clone) -> list[pir.Value]:
    """Each other axis that is empty gets a slice of zeros, which the results then lose."""
    x, declared = operands[0], operands[0].shape
    free = [n for n, size in enumerate(declared) if size < 0 and n != axis % len(declared)]
    if not free:
        return clone(operands)
    sizes = [paddle.shape(x)[n] for n in free]
    for n, size in zip(free, sizes):
        shape = [paddle.shape(x)[each] for each in range(len(declared))]
        shape[n] = (size == 0).astype(size.dtype)
        x = paddle.concat([x, paddle.zeros(shape, x.dtype)], n)
        pir.set_shape(x, declared)
    found = clone([x, *operands[1:]])
    results = [paddle.slice(each, free, [0] * len(free), sizes) for each in found]
    for result, each in zip(results, found):
        pir.set_shape(result, each.shape)
    return results


def _reshape(x: pir.Value, asked: tuple[int, ...], declared: tuple[int, ...]) -> pir.Value:
    """A 0 copies the operand's size, but the kernel takes it literally if that is empty."""
    sizes = [
        known if known >= 0 or size else paddle.shape(x)[axis]
        for axis, (size, known) in enumerate(zip(asked, declared))
    ]
    result = paddle.reshape(x, sizes)
    pir.set_shape(result, declared)
    return result


def _one_gradient(
    wanted: int, x: pir.Value, y: pir.Value, dz: pir.Value, transpose_x: bool, transpose_y: bool
) -> pir.Value:
    """On empty operands, `matmul_grad` writes both of its results even if one is left out."""
    if transpose_x or len(x.shape) < 2 or len(y.shape) != 2:
        return _ops.matmul_grad(x, y, dz, transpose_x, transpose_y)[wanted]
    if wanted == 0:
        return _ops.matmul(dz, y, False, not transpose_y)
    x, dz = (each if len(each.shape) == 2 else _ops.flatten(each, 0, -2) for each in (x, dz))
    return _ops.matmul(*((dz, x) if transpose_y else (x, dz)), True, False)
