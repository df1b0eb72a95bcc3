"""Reading and copying PIR."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import paddle
from paddle.base import core
from paddle.base.libpaddle import pir

from passes.ir import OPAQUE, Type

Operation = Any
Operand = Any
Value = Any
Program = Any
Mapping = Any

_EVERYTHING = pir.CloneOptions(True, True, True)
_NAMES = "bool int8 uint8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"
DTYPES = {getattr(core.DataType, name.upper()): name for name in _NAMES.split()}
_DATA_TYPES = {name: dtype for dtype, name in DTYPES.items()}
SHAPES = ("pd_op.shape", "pd_op.shape64")
SUBLAYER = "struct_name"  # the attribute of a PIR op that holds its sublayer's path
# Paddle keeps these beside a parameter, where a clone does not find them.
_PARAMETER_PROPERTIES = ("optimize_attr", "regularizer", "do_model_average")
PARAMETER_SETTINGS = (*_PARAMETER_PROPERTIES, "need_clip", "is_distributed")

ops = paddle._C_ops  # Paddle's builders, one for each op, without the checks of its Python API
new_mapping = pir.IrMapping
captured_values = pir.get_used_external_value


def is_value(thing: object) -> bool:
    return isinstance(thing, pir.Value)


def is_program(thing: object) -> bool:
    return isinstance(thing, pir.Program)


def identity(value: Value) -> int:
    """A key for dictionaries. `==` on values builds an op."""
    return int(value.hash())


def data_type(dtype: str) -> Any:
    return _DATA_TYPES[dtype]


def dtype_name(dtype: Any) -> str:
    return DTYPES.get(dtype, str(dtype))


def is_data_type(thing: object) -> bool:
    return isinstance(thing, core.DataType)


def type_of(value: Value) -> Type:
    if value.is_dense_tensor_type():
        return Type(dtype_name(value.dtype), tuple(value.shape))
    return Type(OPAQUE)


def is_list(value: Value) -> bool:
    return bool(value.is_combine())


def clone_program(program: Program) -> tuple[Program, Mapping]:
    """A copy that optimizers treat like the original, and the map from old values to new."""
    mapping = pir.IrMapping()
    copy = program.clone(mapping)
    for parameter in program.global_block().all_parameters():
        for name in _PARAMETER_PROPERTIES:
            if (setting := getattr(parameter, name)) is not None:
                setattr(mapping.look_up(parameter), name, setting)
    return copy, mapping


def clone_op(op: Operation, mapping: Mapping) -> Operation:
    """Appends a copy, with its blocks, to the current program. `mapping` gains its results."""
    return op.clone(mapping, _EVERYTHING)


def drop_result(value: Value) -> None:
    """Tells a gradient op not to compute this result."""
    value.set_type(pir.fake_value().type())


def overwritten_operands(op: Operation) -> dict[int, int]:
    """For each result that an op writes in place, the operand that it overwrites."""
    name = op.name()
    # The table also lists views, and `share_data_` (detach) only aliases its operand.
    if not name.endswith("_") or name == "pd_op.share_data_":
        return {}
    return dict(pir.get_op_inplace_info(op))


def reads_data(op: Operation, value: Value) -> bool:
    """False if the op needs only this operand's shape, as many gradient ops do."""
    uses = sum(value.is_same(operand) for operand in op.operands_source())
    return uses != 1 or not op.is_no_need_buffer(value)


def blocks_of(op: Operation) -> list[Any]:
    return list(op.blocks()) if op.num_regions() else []


def walk(ops: Iterable[Operation]) -> Iterator[Operation]:
    """Each op, and after it those that are nested in it."""
    for op in ops:
        yield op
        if op.num_regions():
            yield from nested_ops(op)


def nested_ops(op: Operation) -> Iterator[Operation]:
    for block in op.blocks():
        yield from walk(block.ops)


def needed_for(
    ops: Sequence[Operation], results: Iterable[Value]
) -> tuple[list[Operation], dict[int, Value]]:
    """The ops, in order, that the results take, and what those read from elsewhere."""
    wanted, found = {identity(x): x for x in results if x.initialized()}, []
    for op in reversed(ops):
        written = (op.operand_source(n) for n in overwritten_operands(op).values())
        if wanted.keys() & map(identity, (*op.results(), *written)):
            found.append(op)
            for result in op.results():
                wanted.pop(identity(result), None)
            wanted.update((identity(x), x) for x in read_by(op))
    return found[::-1], wanted


def read_by(op: Operation) -> Iterator[Value]:
    captured = captured_values(op) if op.num_regions() else ()
    return (x for x in (*op.operands_source(), *captured) if x.initialized())


def attributes(op: Operation) -> dict[str, Any] | None:
    """None if a mark on only some results has left holes in a list, on which Paddle would crash."""
    return None if op.num_results() > 1 and "AttrNull" in str(op) else dict(op.attrs())


@contextlib.contextmanager
def inserting_at(op: Operation) -> Iterator[None]:
    """Ops that are built meanwhile go before this one."""
    point = pir.get_current_insertion_point()
    pir.set_insertion_point(op)
    try:
        yield
    finally:
        pir.set_insertion_point(point)


@contextlib.contextmanager
def inserting_before(op: Operation) -> Iterator[None]:
    """As `inserting_at`, and they get its stage mark, line and sublayer."""
    block = op.get_parent_block()
    known = {each.id() for each in block.ops}
    with inserting_at(op):
        yield
    for new in block.ops:
        if new.id() not in known:
            new.chunk_id = op.chunk_id
            if op.has_attr("op_callstack"):
                new.callstack = op.callstack
            if op.has_attr(SUBLAYER):
                new.set_str_attr(SUBLAYER, op.str_attr(SUBLAYER))


def leave_state_alone(block: Any) -> None:
    """Makes the ops that would overwrite state, and those after them, use a copy of it."""
    copies: dict[int, Value] = {}
    for op in block.ops:
        nested = list(walk([op]))
        for each in nested:
            for index in overwritten_operands(each).values():
                state = each.operand_source(index)
                if state.initialized() and state.persistable and identity(state) not in copies:
                    with inserting_before(op):
                        copies[identity(state)] = ops.assign(state)
        for operand in (operand for each in nested if copies for operand in each.operands()):
            if (copy := copies.get(identity(operand.source()))) is not None:
                operand.set_source(copy)


def read_through_copy(value: Value, readers: Sequence[Operation], before: Operation) -> None:
    """Makes `readers` take a copy of the value, made in the current program just before an op."""
    pir.set_insertion_point(before)
    try:
        copy = ops.assign(value)
    finally:
        pir.reset_insertion_point_to_end()
    for reader in readers:
        for operand in reader.operands():
            if operand.source().is_same(value):
                operand.set_source(copy)


def declare(name: str, type: Type, persistent: bool = False, on_host: bool = False) -> Value:
    """A value that the current program finds in the scope, by name."""
    place = core.Place()
    if on_host:
        place.set_place(core.CPUPlace())
    value = paddle._pir_ops.data(name, list(type.shape), data_type(type.dtype), place)
    if persistent:
        value.persistable = True
    return value


def declare_state(name: str, type: Type, is_parameter: bool) -> Value:
    """A parameter or a buffer, at the top of the current program. Its initialiser is a dummy."""
    make = (
        paddle.pir.core.create_parameter
        if is_parameter
        else paddle.pir.core.create_persistable_value
    )
    point = pir.get_current_insertion_point()
    try:
        # Paddle puts it at the top of the current block, which may be a loop's or a branch's.
        pir.set_insertion_point_to_block_end(paddle.static.default_main_program().global_block())
        return make(
            data_type(type.dtype),
            list(type.shape),
            name,
            initializer=lambda meta, block: ops.empty(meta.shape, meta.dtype, core.Place()),
        )
    finally:
        pir.set_insertion_point(point)


def placeholder(type: Type) -> Value:
    """A value that only has a type, for a block that is never run."""
    value = ops.empty([1] * len(type.shape), data_type(type.dtype), core.Place())
    set_shape(value, type.shape)
    return value


def current_block() -> Any:
    return pir.get_current_insertion_point().block()


def push_for_backward(values: Sequence[Value]) -> None:
    """At the end of a `pylayer` op's forward block."""
    pir.build_pipe_for_pylayer(current_block(), list(values))


def pop_in_backward() -> list[Value]:
    ops = current_block().ops
    pops = (op.as_tuple_pop_op() for op in ops if op.name() == "cf.tuple_pop")
    return [value for pop in pops for value in pop.pop_all_values()]


def publish(value: Value, name: str) -> None:
    """Leaves a value in the scope when the current program has run, without copying it."""
    paddle._pir_ops.set_persistable_value(value, name)


def full_like(x: Value, value: float) -> Value:
    """Paddle's own asks the value for its place, and warns of that."""
    return ops.full_like(x, value, x.dtype, paddle.base.core.Place())


def constant_sizes(sizes: Sequence[int]) -> Value:
    return ops.full_int_array(list(sizes), data_type("int64"), core.CPUPlace())


def combine(values: Sequence[Value]) -> Value:
    return paddle._pir_ops.builtin_combine(list(values))


def drop_unpopped_pushes(program: Program) -> None:
    """A stack outlives a run, so one that only another program's gradient would pop only grows."""
    for maker in [op for op in walk(program.global_block().ops) if op.name() == "cf.stack_create"]:
        stack, inlet, outlet = maker.results()
        if stack.use_empty() and outlet.use_empty():
            for user in inlet.all_used_ops():
                if user.name() == "cf.tuple_push":
                    user.erase()


def enter_test_mode(program: Program) -> None:
    """Turns off dropout and batch statistics, and the pushes that only gradients would pop."""
    for op in list(walk(program.global_block().ops)):
        if op.has_attr("is_test"):
            op.set_bool_attr("is_test", True)
        if op.name() == "cf.tuple_push":
            op.erase()


def protect_written(program: Program) -> None:
    """Keeps Paddle's in-place pass from computing in the memory of an input or of state.

    That pass spares what is declared, persistable or published, but takes the result of a write
    to it for a temporary, which its last reader may overwrite.
    """
    kept: set[int] = set()
    for op in walk(program.global_block().ops):
        name, results = op.name(), []
        lists_state = name == "builtin.combine" and any(x.persistable for x in op.operands_source())
        if name == "pd_op.data" or lists_state:
            kept.add(identity(op.result(0)))
        elif name == "builtin.split" and identity(op.operand_source(0)) in kept:
            results = op.results()
        elif name.endswith("_"):
            written = overwritten_operands(op).items()
            results = [
                op.result(n) for n, old in written if identity(op.operand_source(old)) in kept
            ]
        for result in results:
            kept.add(identity(result))
            readers = (
                {each.name() for each in result.all_used_ops()} if result.initialized() else ()
            )
            if readers and "builtin.shadow_output" not in readers and not is_list(result):
                result.persistable = True


def set_shape(value: Value, shape: Sequence[int]) -> None:
    """States a shape that Paddle's inference loses. Kernels work from the shapes at run time."""
    value.set_type(pir.create_shaped_type(value.type(), list(shape)))


def share_constants(program: Program) -> None:
    """Keeps one op for each axis, shape or factor. They are nearly half of a small model's ops."""
    first: dict[str, Value] = {}
    for op in program.global_block().ops:
        if op.name() in ("pd_op.full", "pd_op.full_int_array") and op.result(0).shape != []:
            value, attrs = op.result(0), op.attrs()
            users = [user.name() for user in value.all_used_ops()]
            if attrs.get("shape", [1]) == [1] and all(map(_only_reads, users)):
                key = repr((op.name(), attrs["value"], attrs["dtype"], str(attrs["place"])))
                if first.setdefault(key, value) is not value:
                    value.replace_all_uses_with(first[key])
                    op.erase()


def _only_reads(op_name: str) -> bool:
    kept = ("builtin.shadow_output", "builtin.combine", "pd_op.while", "cf.tuple_push", "cf.yield")
    return not op_name.endswith("_") and op_name not in kept
