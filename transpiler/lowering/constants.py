"""Takes out of a program on the CPU what it need not compute in each run.

The executor spends several microseconds on any op, and a model has many that only make a size, a
mask or a table of angles.
"""

import paddle

from passes.ops.registry import has_rule, rule_of
from transpiler.bindings import guards, pir
from transpiler.bindings.executor import Executable, Scope
from transpiler.bindings.tensors import Tensor
from transpiler.frontend.attributes import is_random

_MOST_ELEMENTS = 1 << 16  # of a constant, which then takes its memory for good
_LISTS = ("builtin.combine", "builtin.split")
_SOURCES = ("pd_op.full", "pd_op.full_int_array")


def fold_constants(program: pir.Program, scope: Scope) -> dict[str, Tensor]:
    """Erases the ops whose results nothing reads, and those that give the same in each run.

    Returns the constants that the program now expects in its scope.
    """
    block = program.global_block()
    if any(op.num_regions() for op in block.ops):  # a loop overwrites what it starts from
        return {}
    _erase_unread(block.ops)
    ops = _constant_ops(block.ops)
    inner = {op.id() for op in ops}
    results = (x for op in ops for x in op.results() if x.initialized())
    read = [x for x in results if any(user.id() not in inner for user in x.all_used_ops())]
    if not read:
        return {}
    names = [f"@constant.{number}" for number in range(len(read))]
    found = dict(zip(names, _computed(ops, read, names, scope)))
    with guards.unmarked(), paddle.static.program_guard(program):
        for name, value in zip(names, read):
            with pir.inserting_at(value.get_defining_op()):
                constant = pir.declare(name, pir.type_of(value), persistent=True)
                is_safe = all(map(_only_reads, value.all_used_ops()))
                value.replace_all_uses_with(constant if is_safe else pir.ops.assign(constant))
    for op in reversed(ops):
        op.erase()
    return found


def _is_pure(op: pir.Operation) -> bool:
    """Whether it does nothing but give its results."""
    name = op.name()
    if name in (*_LISTS, *_SOURCES):
        return True
    type = name.removeprefix("pd_op.")
    is_known = has_rule(type) and not type.endswith("_")
    attrs = pir.attributes(op) if is_known and not rule_of(type).effect else None
    return attrs is not None and not is_random(type, attrs)


def _erase_unread(ops: list[pir.Operation]) -> None:
    for op in reversed(ops):
        if all(x.use_empty() for x in op.results() if x.initialized()) and _is_pure(op):
            op.erase()


def _constant_ops(ops: list[pir.Operation]) -> list[pir.Operation]:
    """Those that follow from no input. A list counts only if one of them takes it."""
    constants: set[int] = set()
    found, lists = [], {}
    for op in ops:
        operands = [*pir.read_by(op)]
        if not constants.issuperset(map(pir.identity, operands)) or not _is_pure(op):
            continue
        results = [x for x in op.results() if x.initialized()]
        if op.name() == "builtin.combine":
            if results[0].has_one_use():
                lists[pir.identity(results[0])] = op
                constants.add(pir.identity(results[0]))
        elif all(map(_is_small, results)) and not any(map(_is_overwritten, results)):
            found += [*(lists[x] for x in map(pir.identity, operands) if x in lists), op]
            constants.update(map(pir.identity, results))
    return found


def _is_small(value: pir.Value) -> bool:
    type = pir.type_of(value)
    return value.is_dense_tensor_type() and type.is_static and 0 < type.size <= _MOST_ELEMENTS


def _is_overwritten(value: pir.Value) -> bool:
    """Or may be, through an alias. The ops after that would read other contents."""
    users = value.all_used_ops()
    return any(not _only_reads(op) and op.name() != "builtin.shadow_output" for op in users)


def _only_reads(op: pir.Operation) -> bool:
    name = op.name()
    if name == "builtin.combine":
        return all(map(_only_reads, op.result(0).all_used_ops()))
    return name.startswith("pd_op.") and not name.endswith("_") and name != "pd_op.share_data"


def _computed(
    ops: list[pir.Operation], values: list[pir.Value], names: list[str], scope: Scope
) -> list[Tensor]:
    program, mapping = paddle.static.Program(), pir.new_mapping()
    with guards.unmarked(), paddle.static.program_guard(program, paddle.static.Program()):
        for op in ops:
            pir.clone_op(op, mapping)
        for name, value in zip(names, values):
            pir.publish(pir.ops.assign(mapping.look_up(value)), name)
    return Executable(program, (), names, (), scope, paddle.CPUPlace()).run([])
