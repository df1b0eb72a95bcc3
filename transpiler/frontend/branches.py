"""Keeps the gradients of other ops out of the backward pass of a branch or a loop."""

from transpiler.bindings import pir


def isolate_branches(main: pir.Program) -> None:
    """Gives each `if` and `while` its own copy of the values that later ops use too.

    Paddle adds up the gradients from those later ops inside that op's own. If one of them is
    on an earlier stage, its gradient does not exist yet.
    """
    ops = main.global_block().ops
    branches = [index for index, op in enumerate(ops) if op.name() in ("pd_op.if", "pd_op.while")]
    if not branches:
        return
    last_use = {
        pir.identity(value): index
        for index, op in enumerate(ops)
        for each in pir.walk([op])
        for value in each.operands_source()
        if value.initialized()
    }
    for index in branches:
        inner = list(pir.nested_ops(ops[index]))
        overwritten = {
            pir.identity(op.operand_source(operand))
            for op in inner
            for operand in pir.overwritten_operands(op).values()
        }
        for value in pir.captured_values(ops[index]):
            known = pir.identity(value)
            is_shared = last_use.get(known, 0) > index and known not in overwritten
            if is_shared and pir.type_of(value).is_float and not value.stop_gradient:
                pir.read_through_copy(value, inner, before=ops[index])
