"""Corrects what Paddle's Python API decides from the declared shapes, or a kernel from its own.

A micro-batch is not the batch: its rows are fewer than those of the mean, and may be just one.
"""

import re

import paddle

from transpiler.bindings import pir

# These divide a sum by `input.shape[0]`, a Python number.
_CONSTANT_DIVISOR = re.compile(r'functional.loss\.py", line \d+, in (kl_div|rnnt_loss)$')


def correct_shapes(main: pir.Program) -> None:
    """Ops keep their results, so the user's values still name them."""
    sized: set[int] = set()  # what is computed from an input with an unknown size
    ops = list(pir.walk(main.global_block().ops))
    names = [op.name() for op in ops]
    for op, name in zip(ops, names):
        if name == "pd_op.scale":
            _divide_by_rows(op)
        elif name == "pd_op.cross":
            _pin_axis(op)
    if "pd_op.squeeze" not in names:
        return
    for op, name in zip(ops, names):
        operands = map(pir.identity, op.operands_source())
        is_input = name == "pd_op.data" and -1 in op.result(0).shape
        if is_input or op.num_regions() or not sized.isdisjoint(operands):
            arguments = (value for block in op.blocks() for value in block.args())
            sized.update(map(pir.identity, (*op.results(), *arguments)))
            if name == "pd_op.squeeze":
                _keep_rows(op)


def _divide_by_rows(scale: pir.Operation) -> None:
    """Before: scale(sum(x), 1 / 8)    After: scale(sum(x) / shape(x)[0], 1)"""
    total = scale.operand_source(0)
    summing = total.get_defining_op()
    if summing is None or summing.name() != "pd_op.sum" or not scale.has_attr("op_callstack"):
        return
    if not any(map(_CONSTANT_DIVISOR.search, scale.callstack)):
        return
    if scale.operand_source(1).get_defining_op().attrs()["value"] > 0:
        with pir.inserting_before(scale):
            rows = paddle.shape(summing.operand_source(0))[0].astype(total.dtype)
            mean = pir.ops.divide(total, rows)
            mean.stop_gradient = total.stop_gradient
            scale.operand(0).set_source(mean)
            scale.operand(1).set_source(paddle.full([1], 1.0, "float32"))


def _pin_axis(cross: pir.Operation) -> None:
    """Without an axis, the kernel takes the first of size 3: the rows, if there are three."""
    shape = cross.operand_source(0).shape
    if cross.int_attr("axis") >= len(shape) and 3 in shape:
        cross.set_int_attr("axis", shape.index(3))


def _keep_rows(squeeze: pir.Operation) -> None:
    """Before: squeeze(x[-1, 5, 1])    After: squeeze(x, axis=[1, 2])

    The kernel drops those of the axes that turn out to be 1, as it would have.
    """
    x, given = squeeze.operand_source(0), squeeze.operand_source(1).get_defining_op()
    if -1 not in x.shape or given.name() != "pd_op.full_int_array" or given.attrs()["value"]:
        return
    with pir.inserting_before(squeeze):
        if len(x.shape) == 1:  # no axes at all would mean every axis
            expanded = pir.ops.unsqueeze(x, [1])
            expanded.stop_gradient = x.stop_gradient
            squeeze.operand(0).set_source(x := expanded)
        axes = [axis for axis in range(len(x.shape)) if axis != x.shape.index(-1)]
        constant = pir.ops.full_int_array(axes, pir.data_type("int64"), paddle.CPUPlace())
        squeeze.operand(1).set_source(constant)
