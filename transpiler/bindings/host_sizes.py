"""Keeps arithmetic on sizes on the host, where Paddle reads them without waiting for the device.

Paddle runs an op on the host if all of its operands are there. Shapes are, but a constant is made
on the device, and takes with it every size that it is computed with.
"""

import paddle

from transpiler.bindings import guards, pir


def keep_sizes_on_host(program: pir.Program) -> None:
    on_host: set[int] = set()
    with guards.unmarked(), paddle.static.program_guard(program, paddle.static.Program()):
        for op in list(pir.walk(program.global_block().ops)):
            if op.name() in pir.SHAPES or _is_made_on_host(op):
                on_host.update(map(pir.identity, op.results()))
                continue
            others = [x for x in op.operands() if pir.identity(x.source()) not in on_host]
            reads_sizes = len(others) < op.num_operands() or _lists_sizes(op)
            if not reads_sizes or not _gives_sizes(op) or not all(_is_constant(x) for x in others):
                continue
            for operand in others:
                _move_to_host(operand)
            on_host.update(map(pir.identity, op.results()))


def _is_made_on_host(op: pir.Operation) -> bool:
    return op.has_attr("place") and bool(op.attrs()["place"].is_cpu_place())


def _is_size(x: pir.Value) -> bool:
    return pir.type_of(x).holds_sizes


def _gives_sizes(op: pir.Operation) -> bool:
    if op.name().endswith("_") or op.num_regions() or op.has_attr("place") or not op.num_results():
        return False
    if op.name() == "builtin.combine":
        return all(map(_is_size, op.operands_source()))
    return all(pir.is_list(x) or _is_size(x) for x in op.results())


def _lists_sizes(op: pir.Operation) -> bool:
    """Whether the op gathers the numbers of another's attribute, such as a shape."""
    return op.name() == "builtin.combine" and all(
        user.name() == "pd_op.stack" and _gives_sizes(user) for user in op.result(0).all_used_ops()
    )


def _is_constant(operand: pir.Operand) -> bool:
    x = operand.source()
    if not x.initialized():
        return True
    maker = x.get_defining_op()
    is_written = any(user.name().endswith("_") for user in x.all_used_ops())
    return maker is not None and maker.name() == "pd_op.full" and _is_size(x) and not is_written


def _move_to_host(operand: pir.Operand) -> None:
    x = operand.source()
    if not x.initialized():
        return
    maker = x.get_defining_op()
    paddle.pir.set_insertion_point(maker)
    operand.set_source(pir.ops.full(x.shape, maker.attrs()["value"], x.dtype, paddle.CPUPlace()))
    paddle.pir.reset_insertion_point_to_end()
    if x.use_empty():
        maker.erase()
