"""Walks over the edges of a list of ops."""

from collections.abc import Collection, Iterable, Sequence

from passes.ir import BACKWARD, FORWARD, Op, Program
from passes.ops.registry import forward_rule_of

# Only the gradient of one factor reads the other.
PRODUCT_GRADIENTS = ("multiply_grad", "matmul_grad")


def producers(ops: Iterable[Op]) -> dict[str, Op]:
    """The op that defines each name. Overwriting a name does not define it."""
    return {name: op for op in ops for name in op.outputs if name and name not in op.inputs}


def needed_for(ops: Sequence[Op], names: Iterable[str], given: Collection[str] = ()) -> list[Op]:
    """The ops, in order, that computing `names` from `given` takes."""
    wanted, found = set(names), []
    for op in reversed(ops):
        if any(name in wanted and name not in given for name in op.outputs):
            wanted.update(op.inputs)
            found.append(op)
    return found[::-1]


def downstream(ops: Sequence[Op], names: Iterable[str]) -> list[Op]:
    """The ops, in order, that depend on any of `names`."""
    sources, found = frozenset(names), []
    reached = set(sources)
    for op in ops:
        if reached.isdisjoint(op.inputs):
            reached -= reached.intersection(op.outputs) - sources
        else:
            reached.update(op.outputs)
            found.append(op)
    return found


def fed_ops(program: Program) -> list[Op]:
    """The forward ops that depend on an input."""
    return downstream(forward_ops(program), program.feeds)


def forward_ops(program: Program) -> list[Op]:
    return [op for op in program.ops if op.role == FORWARD]


def data_read(graph: Program, on_cpu: bool = False) -> list[tuple[str, ...]]:
    """By op: the operands of which it needs more than the shape."""
    operands = {op.key: op.inputs for op in graph.ops if op.role == FORWARD}
    read = []
    for op in graph.ops:
        unread: Sequence[str] = ()
        if op.forward in operands and forward_rule_of(op.type).gradient_needs_only_shapes:
            floats = (name for name in operands[op.forward] if graph.types[name].is_float)
            unread = [name for name in floats if op.inputs.count(name) == 1]
        elif on_cpu and op.type in PRODUCT_GRADIENTS:
            learning = {*map(graph.primals.get, op.outputs)}
            if len(learning) == 1 < len({*op.inputs[:2]}):
                unread = [name for name in op.inputs[:2] if name in learning - graph.state.keys()]
        read.append(tuple(name for name in op.inputs if name not in unread))
    return read


def gradients_in(program: Program) -> set[str]:
    """What follows from the seed of the backward pass."""
    found = {program.loss_gradient or ""}
    for op in program.ops:
        if op.role == BACKWARD and not found.isdisjoint(op.inputs):
            found.update(filter(None, op.outputs))
    return found


def random_streams(graph: Program) -> dict[int | None, int]:
    """Numbers the random ops, by key."""
    return {op.key: n for n, op in enumerate(op for op in graph.ops if op.random)}
