"""Opens the plans that 0.1 saved at level O1, whose graphs had each cast as an op.

Such a plan keeps its cuts and the ranks of its stages. Autodiff put those graphs' backward ops in
another order, so their timings are estimated anew, and their fingerprints cannot be compared. The
numbers of ops and of segments are compared in its place.
"""

from dataclasses import replace

from passes.analysis.dataflow import forward_ops
from passes.ir import Op, Program
from passes.planner.saved import SavedPlan
from passes.planner.segments import Cuts, Segments, linearise
from passes.planner.sublayers import at_sublayers


def migrated_cuts(
    saved: SavedPlan, graph: Program, segments: Segments, loss_weight: str | None
) -> Cuts | None:
    """In terms of `segments`. None unless the plan is for this graph with its casts."""
    with_casts = _with_casts(graph)
    added = len(with_casts.ops) - len(graph.ops)
    for op in graph.ops:
        if op.forward is not None and op.casts:  # the result's gradient, and each operand's
            added += 1 + len(op.outputs)
    if not added or len(saved.timings.seconds) != len(graph.ops) + added:
        return None
    stages = len(saved.placement)
    if saved.cuts[-1] == stages:  # marks have decided, or each segment is a stage
        return saved.cuts
    old = linearise(with_casts, loss_weight)
    if (named := at_sublayers(with_casts, old)).count >= stages:
        old = named
    if old.count != saved.cuts[-1]:
        return None
    before = {op.key: each for op, each in zip(forward_ops(with_casts), old.segment)}
    pairs = zip(forward_ops(graph), segments.segment, segments.copied)
    moved = [(before[op.key], now) for op, now, is_copied in pairs if not is_copied]
    cuts = [0]
    for cut in saved.cuts[1:-1]:
        after = 1 + max((now for was, now in moved if was < cut), default=0)
        cuts.append(min(max(after, cuts[-1] + 1), segments.count - stages + len(cuts)))
    return (*cuts, segments.count)


def _with_casts(graph: Program) -> Program:
    """Only the forward pass gets them."""
    ops, types = list[Op](), dict(graph.types)
    for op in graph.ops:
        if op.forward is not None or not op.casts:
            ops.append(op)
            continue
        names, casts = [*op.inputs, *op.outputs], []
        for position, name in enumerate(names):
            if op.casts[position]:
                names[position] = copy = f"{name}@CAST.{op.key}.{position}"
                types[copy] = types[name]
                source, result = (name, copy) if position < len(op.inputs) else (copy, name)
                casts.append(
                    replace(op, type="cast", inputs=(source,), outputs=(result,), key=None)
                )
        count = len(op.inputs)
        rewired = replace(op, inputs=tuple(names[:count]), outputs=tuple(names[count:]))
        ops += [*casts[:-1], rewired, casts[-1]]
    return graph.with_ops(ops, types)
