"""Marks the ops that may get a tensor without elements, as when a micro-batch selects no rows."""

from dataclasses import replace

from passes.ir import FORWARD, Op, Program, Trait

# Their results' sizes follow from the contents of their operands from this position on.
_SIZED_BY = {
    **dict.fromkeys("nonzero arange range_v2 nms if while pylayer".split(), 0),
    **dict.fromkeys("masked_select slice strided_slice split".split(), 1),
    "repeat_interleave_with_tensor_index": 1,
}
# Their results have the shape of their first operand.
_PUT_BACK = frozenset(
    "scatter scatter_nd_add index_add index_put put_along_axis set_value_with_tensor".split()
)


def with_empty_marks(program: Program) -> Program:
    data, empty = {*program.feeds, *program.state}, set[str]()

    def is_sized_by_data(op: Op) -> bool:
        operands = op.inputs[_SIZED_BY.get(op.type, len(op.inputs)) :]
        unknown = (not program.types[name].is_static for name in op.outputs)
        return not data.isdisjoint(operands) and any(unknown)

    ops = []
    for op in program.ops:
        shaping = op.inputs[:1] if op.type.removesuffix("_") in _PUT_BACK else op.inputs
        # A gradient op needs no mark from a gradient: it also reads what its forward op did.
        if op.role == FORWARD and (is_sized_by_data(op) or not empty.isdisjoint(shaping)):
            empty.update(op.outputs)
        if op.type not in ("shape", "shape64", "numel") and not data.isdisjoint(op.inputs):
            data.update(op.outputs)
        if any(name in empty and not program.types[name].is_static for name in op.inputs):
            op = replace(op, traits=op.traits | {Trait.MAY_BE_EMPTY})
        ops.append(op)
    return program.with_ops(ops)
