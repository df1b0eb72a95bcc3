"""What ops cost on a tensor rank's parts, with the collectives that `SplitTensors` gives them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest

from passes.analysis.sharding.search import TensorPlan
from passes.hardware import Hardware
from passes.ir import Op, Program
from passes.mesh import FIRST, Mesh
from passes.ops.inserted import COLLECTIVES
from passes.planner.kernels import Kernels
from passes.planner.timings import Timings, estimate_timings
from passes.rewrites.backward.accumulate import Accumulate
from passes.rewrites.placement.cut_sections import CutSections
from passes.rewrites.placement.place_stages import PlaceStages
from passes.rewrites.sharding.split_tensors import SplitTensors
from passes.schedules.tasks import Schedule

Shapes = Mapping[str, tuple[int, ...]]


def split_alone(graph: Program, tensors: TensorPlan) -> Program:
    """The graph as the tensor ranks of one stage would run it."""
    program = CutSections(Schedule((0,), ((),)), Mesh())(PlaceStages(1)(graph))
    program = Accumulate()(program)
    ops = (replace(op, rank=0) if op.stage is None else op for op in program.ops)
    return SplitTensors(tensors, graph)(program.with_ops(ops, startup=()))


def on_parts(
    graph: Program,
    split: Program,
    kernels: Kernels,
    timings: Timings,
    hardware: Hardware,
    ring: Sequence[int],
) -> tuple[Kernels, Timings]:
    """For the first rank, which has the largest parts. `timings` are of the whole ops."""
    shapes, sizes = dict(kernels.shapes), dict(kernels.sizes)
    for name in kernels.shapes:
        sharding = split.sharding_of(split.aliases.get(name, (name,))[0])
        if not sharding.is_sharded:
            continue
        shapes[name] = sharding.local_shape(FIRST, shapes[name])
        sizes[name] = math.prod(shapes[name]) * kernels.graph.types[name].item_bytes
    local = replace(kernels, shapes=shapes, sizes=sizes)
    before, after = (estimate_timings(each, hardware) for each in (kernels, local))
    seconds = _scaled(timings.seconds, before.seconds, after.seconds)
    index_of = {op.key: index for index, op in enumerate(graph.ops)}
    for key, collective, size in _collectives(split, kernels.shapes):
        seconds[index_of[key]] += hardware.collective(collective.type, size, ring)
    weights = _scaled(timings.weight_seconds, before.weight_seconds, after.weight_seconds)
    return local, replace(timings, seconds=tuple(seconds), weight_seconds=tuple(weights))


def _scaled(given: Sequence[float], before: Sequence[float], after: Sequence[float]) -> list[float]:
    return [own * new / old if old else own for own, old, new in zip(given, before, after)]


def _collectives(split: Program, known: Shapes) -> Iterator[tuple[int, Op, int]]:
    """Each one with the key of the op that it follows, and the bytes of its whole values."""
    shapes, key = dict(known), next(op.key for op in split.ops if op.key is not None)
    for op in split.ops:
        if op.key is not None:
            key = op.key
        for name in op.outputs:
            if name and name not in shapes:  # its unknown sizes are those of its source
                source = shapes.get(op.inputs[0], ()) if op.inputs else ()
                sizes = zip_longest(
                    split.types[name].shape, source[: len(split.types[name].shape)], fillvalue=1
                )
                shapes[name] = tuple(own if own >= 0 else other for own, other in sizes)
        if op.type in COLLECTIVES:
            size = sum(math.prod(shapes[n]) * split.types[n].item_bytes for n in op.outputs)
            # What is added up once a step goes with the last op, which is one of the update's.
            yield key, op, size
