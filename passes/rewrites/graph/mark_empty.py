from dataclasses import replace

from passes.ir import FORWARD, Op, Program, Trait
from passes.ops.registry import rule_of


def mark_empty(program: Program) -> Program:
    """Marks the ops that may get an empty tensor, as when a micro-batch selects no rows."""
    data, empty = {*program.feeds, *program.state}, set[str]()

    def is_sized_by_data(op: Op) -> bool:
        first = rule_of(op.type).sized_by
        operands = () if first is None else op.inputs[first:]
        unknown = (not program.types[name].is_static for name in op.outputs)
        return not data.isdisjoint(operands) and any(unknown)

    ops = []
    for op in program.ops:
        shaping = op.inputs[:1] if rule_of(op.type).puts_back else op.inputs
        # A gradient op needs no mark from a gradient: it also reads what its forward op did.
        if op.role == FORWARD and (is_sized_by_data(op) or not empty.isdisjoint(shaping)):
            empty.update(op.outputs)
        if not rule_of(op.type).reads_sizes and not data.isdisjoint(op.inputs):
            data.update(op.outputs)
        if any(name in empty and not program.types[name].is_static for name in op.inputs):
            op = replace(op, traits=op.traits | {Trait.MAY_BE_EMPTY})
        ops.append(op)
    return program.with_ops(ops)
