"""What ops cost on the parts that tensor and context ranks have, with their collectives."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from passes.analysis.sharding.search import TensorPlan
from passes.analysis.sharding.tokens import TokenPlan
from passes.hardware import Hardware
from passes.ir import Program
from passes.mesh import AXIS_RINGS, FIRST, WITHIN_REPLICA, Mesh
from passes.planner.collectives import collectives_in, on_one_rank
from passes.planner.kernels import Kernels
from passes.planner.timings import Timings, estimate_timings
from passes.rewrites.backward.accumulate import Accumulate
from passes.rewrites.sharding.split_tensors import SplitTensors
from passes.rewrites.sharding.split_tokens import SplitTokens


def split_alone(graph: Program, tensors: TensorPlan, tokens: TokenPlan) -> Program:
    """The graph as the ranks of one stage would run it."""
    program = Accumulate()(on_one_rank(graph))
    if tensors.parts > 1:
        program = SplitTensors(tokens.beside(tensors), graph)(program)
    return SplitTokens(tokens.context, graph)(program) if tokens.context.parts > 1 else program


def on_parts(
    graph: Program,
    split: Program,
    kernels: Kernels,
    before: Timings,
    timings: Timings,
    hardware: Hardware,
    mesh: Mesh,
) -> tuple[Kernels, Timings]:
    """For the first rank, which has the largest parts.

    `timings` are of the whole ops, and may be measured. `before` are their estimates.
    """
    shapes, sizes = dict(kernels.shapes), dict(kernels.sizes)
    part_of = functools.cache(lambda sharding, shape: sharding.local_shape(FIRST, shape))
    for name, shape in kernels.shapes.items():
        sharding = split.shardings.get(split.aliases.get(name, (name,))[0])
        if sharding and (part := part_of(sharding, shape)) != shape:
            shapes[name] = part
            sizes[name] = math.prod(part) * kernels.graph.types[name].item_bytes
    local = replace(kernels, shapes=shapes, sizes=sizes)
    after = estimate_timings(local, hardware)
    seconds = _scaled(timings.seconds, before.seconds, after.seconds)
    index_of = {op.key: index for index, op in enumerate(graph.ops)}
    rings = {AXIS_RINGS[axis]: mesh.along(0, axis) for axis in WITHIN_REPLICA}
    for key, collective, size in collectives_in(split, kernels.shapes):
        ring = rings[collective.attrs["ring_id"]]
        seconds[index_of[key]] += hardware.collective(collective.type, size, ring)
    weights = _scaled(timings.weight_seconds, before.weight_seconds, after.weight_seconds)
    return local, replace(timings, seconds=tuple(seconds), weight_seconds=tuple(weights))


def _scaled(given: Sequence[float], before: Sequence[float], after: Sequence[float]) -> list[float]:
    return [own * new / old if old else own for own, old, new in zip(given, before, after)]
