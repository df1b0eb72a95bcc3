"""Reads off the collectives that a pass gives a graph, so that the planner can price them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from passes.ir import OPTIMIZE, Op, Program
from passes.mesh import AXIS_RINGS, FIRST, Mesh
from passes.ops.inserted import COLLECTIVES
from passes.rewrites.placement.cut_sections import CutSections
from passes.schedules.tasks import Schedule
from passes.sections import TASKS
from passes.sharding import REPLICATED

Shape = tuple[int, ...]


def on_one_rank(graph: Program) -> Program:
    """The graph as a single stage, with its ops in their places in the list."""
    ops = (replace(op, rank=0) if op.role == OPTIMIZE else replace(op, stage=0) for op in graph.ops)
    return CutSections(Schedule((0,), ((),)), Mesh())(graph.with_ops(ops, startup=()))


def collectives_in(program: Program, known: Mapping[str, Shape]) -> Iterator[tuple[int, Op, int]]:
    """Each one in a task, with the key of the op before it, and the bytes that its ring has.

    `known` has the likely shapes of the graph's values. A new value is sized as its source is.
    """
    shapes, key = dict(known), next(op.key for op in program.ops if op.key is not None)
    for op in program.ops:
        key = key if op.key is None else op.key
        for name in filter(None, op.outputs):
            if name not in known:
                declared = program.types[name].shape
                sources = (shapes.get(each, ()) for each in (name.partition("@")[0], *op.inputs))
                like = next((each for each in sources if len(each) == len(declared)), declared)
                shapes[name] = tuple(
                    n if n >= 0 else abs(other) for n, other in zip(declared, like)
                )
        if op.type in COLLECTIVES and op.section in TASKS:
            axis = next(axis for axis, ring in AXIS_RINGS.items() if ring == op.attrs["ring_id"])
            size = 0
            for name in op.outputs:
                others = program.sharding_of(name).with_placement(axis, REPLICATED)
                elements = math.prod(others.local_shape(FIRST, shapes[name]))
                size += elements * program.types[name].item_bytes
            yield key, op, size
