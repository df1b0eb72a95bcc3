"""Finds the messages whose shapes follow from those of the inputs, whatever the data.

A receiver that has seen one such message knows the shapes of the next, and need not be told.
"""

from collections import Counter
from collections.abc import Collection

from passes.analysis.dataflow import forward_ops
from passes.ir import Op, Program
from passes.ops import structures as s
from passes.ops.registry import dims_of, rule_of
from passes.sections import Section

Edge = tuple[int | None, int | None]  # from stage to stage
_BY_SIZES = s.Reshape | s.Sized | s.Tile | s.Interleave | s.Concat | s.Divide | s.Slice | s.Range
_DATA_SLOTS = ("x", "input")


def steady_edges(program: Program, graph: Program) -> frozenset[Edge]:
    """`program` is compiled from `graph`."""
    if any(op.type == "own_rows" for op in program.ops):  # other replicas' sizes come into it
        return frozenset()
    known = steady_values(graph)

    def is_steady(name: str) -> bool:
        value = graph.primals.get(name, name)
        return value in known if value in graph.types else program.types[name].is_static

    sends = [op for op in program.ops if (op.type, op.section) == ("send_v2", Section.SEND)]
    counts = Counter((op.stage, op.peer_stage) for op in sends)
    edges = {(op.stage, op.peer_stage) for op in sends if all(map(is_steady, op.inputs))}
    return frozenset(edge for edge in edges if counts[edge] == 1)


def steady_sizes(program: Program, graph: Program) -> frozenset[str]:
    """The sizes whose values follow from the inputs' shapes too."""
    known, sizes = steady_values(graph), set[str]()
    traced = [op for op in program.ops if op.key is not None]
    for op in traced:
        if op.random or not dims_of(op, program.types):
            continue
        if (known if rule_of(op.type).reads_sizes else sizes).issuperset(op.inputs):
            sizes.update(name for name in op.outputs if name and program.types[name].holds_sizes)
    return frozenset(sizes.difference(*(op.overwrites for op in traced)))


def steady_values(graph: Program) -> set[str]:
    """Of the forward pass."""
    steady = {*graph.feeds, *graph.state}
    varying = set(steady)  # their contents may change while the inputs' shapes stay
    for op in forward_ops(graph):
        results = [name for name in op.outputs if name and name not in op.inputs]
        shaping = op.inputs[:1] if rule_of(op.type).puts_back else op.inputs
        if steady.issuperset(shaping):
            known = _sized_by_shapes(op, graph, varying)
            steady.update(n for n in results if n in known or graph.types[n].is_static)
        else:  # even a type that Paddle calls static can be wrong then
            steady.update(name for name in results if not graph.types[name].shape)
        dims = dims_of(op, graph.types)
        if dims and isinstance(dims.structure, s.SizeOf):
            varies = not steady.issuperset(op.inputs)
        else:
            varies = op.random or not dims or not varying.isdisjoint(op.inputs)
        if varies:
            varying.update(results)
    return steady


def _sized_by_shapes(op: Op, graph: Program, varying: set[str]) -> Collection[str]:
    """The results whose shapes the contents of the `varying` operands do not decide."""
    dims, rule = dims_of(op, graph.types), rule_of(op.type)
    if rule.puts_back or (dims and (varying.isdisjoint(op.inputs) or rule.flops)):
        return op.outputs
    if dims is None:
        return ()
    slots = {slot for name, slot in zip(op.inputs, op.slots) if name in varying}
    if isinstance(dims.structure, _BY_SIZES) or rule.slides:
        return op.outputs if slots.issubset(_DATA_SLOTS) else ()
    given = {label for labels in dims.inputs for label in labels} - {None}
    return [
        name
        for name, labels in zip(op.outputs, dims.outputs)
        if name and all(size >= 0 or x in given for size, x in zip(graph.types[name].shape, labels))
    ]
