from collections import defaultdict

from passes.ir import BACKWARD, FORWARD, Op, Program, Trait, Type


def snapshot_state(program: Program) -> Program:
    """Gives the readers of state that the forward pass changes a copy to read.

    Micro-batches overlap, so a later one may change the state before a reader has run.

    Before: y = add(x, s)    s = add_(s, y)
    After:  s@SNAPSHOT = assign(s)    y = add(x, s@SNAPSHOT)    s = add_(s, y)
    """
    changed = {name for op in program.ops if op.role == FORWARD for name in op.overwrites}
    readers = [op for op in program.ops if op.role == FORWARD and _reads(op, changed)]
    if not readers:
        return program
    read = {name for op in readers for name in _reads(op, changed)}
    ops: list[Op] = []
    types: dict[str, Type] = {}
    current: dict[str, str] = {}
    seen_by: dict[int | None, dict[str, str]] = defaultdict(dict)

    def take(name: str) -> None:
        current[name] = copy = f"{name}@SNAPSHOT.{len(types)}"
        types[copy] = program.types[name]
        ops.append(Op("assign", (name,), (copy,), traits=frozenset([Trait.SNAPSHOT])))

    for name in sorted(read):
        take(name)
    for op in program.ops:
        if op.role == FORWARD:
            seen_by[op.key] = {name: current[name] for name in _reads(op, changed)}
            ops.append(op.reading(seen_by[op.key]))
            for name in sorted(read.intersection(op.overwrites)):
                take(name)
        else:
            is_gradient = op.role == BACKWARD and op.forward is not None
            ops.append(op.reading(seen_by[op.forward]) if is_gradient else op)
    unread = types.keys() - {name for op in ops for name in op.inputs}
    return program.with_ops((op for op in ops if unread.isdisjoint(op.outputs)), types)


def _reads(op: Op, changed: set[str]) -> list[str]:
    return [name for name in op.inputs if name in changed and name not in op.outputs]
