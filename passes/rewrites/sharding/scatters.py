"""Makes one reduce-scatter of an allreduce whose result each rank takes only its tokens of."""

from collections import defaultdict
from dataclasses import replace

from passes.ir import Op, Program
from passes.mesh import AXIS_RINGS
from passes.ops.inserted import is_sum


def fuse_scatters(program: Program, axis: str) -> Program:
    ring_id, readers = AXIS_RINGS[axis], defaultdict[str, list[Op]](list)
    for op in program.ops:
        for name in op.inputs:
            readers[name].append(op)
    fused: dict[int, Op | None] = {}
    aliases = dict(program.aliases)
    for op in program.ops:
        if not (is_sum(op) and op.attrs["ring_id"] == ring_id and len(op.inputs) == 1):
            continue
        _, *others = readers[name := op.inputs[0]]
        if len(others) != 1 or others[0].attrs != {"axis": axis, "tokens": True}:
            continue
        if (cut := others[0]).section_key == op.section_key and readers[name][0] is op:
            scatter = op.beside("reduce_scatter", [name], *cut.outputs, ring_id=ring_id)
            fused[id(op)], fused[id(cut)] = replace(scatter, sublayer=op.sublayer), None
            aliases.setdefault(name, (name,))
    parts = {op.inputs[0]: op.outputs[0] for op in fused.values() if op}
    aliases = {name: tuple(parts.get(x, x) for x in each) for name, each in aliases.items()}
    ops = filter(None, (fused.get(id(op), op) for op in program.ops))
    return program.with_ops(ops, aliases=aliases) if fused else program
