"""Cuts by the paths of sublayers, for a program that was traced from a Layer."""

import difflib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from passes.analysis.dataflow import forward_ops
from passes.errors import TranspileError
from passes.ir import Op, Program, Trait
from passes.planner.segments import Cuts, Segments, linearise


def beginnings(graph: Program, segments: Segments) -> dict[str, int]:
    """The first segment of each sublayer, with a sublayer before those in it."""
    first: dict[str, int] = {}
    for op, segment in _own_ops(graph, segments):
        for path in _paths(op):
            first[path] = min(segment, first.get(path, segment))
    return first


def at_sublayers(graph: Program, segments: Segments) -> Segments:
    """Fewer segments, so that cuts have names. A matrix outside any sublayer still begins one."""
    if not (starts := set(beginnings(graph, segments).values())):
        return segments
    matrices = {n for n, s in graph.state.items() if len(graph.types[n].shape) > 1}
    for op, segment in _own_ops(graph, segments):
        if not matrices.isdisjoint(op.inputs):
            matrices.difference_update(op.inputs)
            starts.add(segment)
    merged = list(accumulate(int(0 < segment in starts) for segment in range(segments.count)))
    kept = [merged[segment] for segment in segments.segment]
    return Segments(kept, segments.copied, [None] * (merged[-1] + 1))


def names_of(graph: Program, segments: Segments, cuts: Cuts) -> list[str] | None:
    """What `cut_at` takes to make these cuts, if a sublayer begins at each."""
    names: dict[int, str] = {}
    for path, segment in beginnings(graph, segments).items():
        parent, _, last = path.rpartition(".")
        if segment not in names or (names[segment] == parent and last.isdecimal()):
            names[segment] = path  # "blocks.0" says more than "blocks"
    inner = cuts[1:-1]
    return [names[cut] for cut in inner] if inner and names.keys() >= set(inner) else None


def cut_at(graph: Program, paths: Sequence[str]) -> Program:
    """The program with marks, so that stages 1, 2, ... begin at these sublayers."""
    segments = linearise(graph)
    first, cuts = beginnings(graph, segments), [0]
    for index, path in enumerate(paths):
        if path not in first:
            near = ", ".join(difflib.get_close_matches(path, first, cutoff=0) or ["none"])
            raise TranspileError(
                f"cuts has {path!r}, which is not the path of a sublayer that computes on the "
                f"batch. The nearest are: {near}."
            )
        if first[path] <= cuts[-1]:
            before = repr(paths[index - 1]) if index else "the model"
            raise TranspileError(
                f"cuts has {path!r}, which does not begin after {before} does, or cannot be parted "
                f"from it, so stage {index} would be empty. List later sublayers, in the order in "
                "which they run."
            )
        cuts.append(first[path])
    marked = segments.marked(graph, (*cuts, segments.count))
    return replace(marked, marks=frozenset(range(len(cuts))))


def cut_like(graph: Program, placed: Program, stages: int) -> Program:
    """Marks another trace of a Layer, so that its sublayers and weights keep their stages."""
    begins_on: dict[str, int] = {}
    read_on: dict[str, list[int]] = defaultdict(list)
    for op in forward_ops(placed):
        if Trait.EVERYWHERE not in op.traits and op.stage is not None:
            for path in _paths(op):
                begins_on[path] = min(op.stage, begins_on.get(path, op.stage))
            for name in _weights(op, placed):
                read_on[name].append(op.stage)
    segments = linearise(graph)
    least = [0] * segments.count
    for path, segment in beginnings(graph, segments).items():
        least[segment] = max(least[segment], begins_on.get(path, 0))
    for op, segment in _own_ops(graph, segments):
        for name in _weights(op, graph):
            if read_on[name]:
                least[segment] = max(least[segment], read_on[name].pop(0))
    stage_of = list(accumulate(least, max))
    cuts = tuple(sum(each < stage for each in stage_of) for stage in range(stages + 1))
    return segments.marked(graph, cuts)


def by_stage(placed: Program) -> dict[int | None, str]:
    """The sublayers of each stage that has any, as "table to blocks.3.down"."""
    paths: dict[int | None, list[str]] = defaultdict(list)
    for op in forward_ops(placed):
        if op.sublayer and Trait.EVERYWHERE not in op.traits:
            paths[op.stage].append(op.sublayer)
    return {stage: " to ".join(dict.fromkeys((own[0], own[-1]))) for stage, own in paths.items()}


def _own_ops(graph: Program, segments: Segments) -> Iterator[tuple[Op, int]]:
    """The forward ops that have one stage, with their segments."""
    located = zip(forward_ops(graph), segments.segment, segments.copied)
    return ((op, segment) for op, segment, is_copied in located if not is_copied)


def _paths(op: Op) -> Iterator[str]:
    return accumulate(op.sublayer.split(".") if op.sublayer else (), "{}.{}".format)


def _weights(op: Op, graph: Program) -> list[str]:
    return [name for name in op.inputs if name in graph.state]
