"""What ops cost on a tensor rank's parts, with the collectives that `SplitTensors` gives them."""

import math
from collections.abc import Sequence
from dataclasses import replace

from passes.analysis.sharding.search import TensorPlan
from passes.hardware import Hardware
from passes.ir import Program
from passes.mesh import FIRST
from passes.planner.collectives import collectives_in, on_one_rank
from passes.planner.kernels import Kernels
from passes.planner.timings import Timings, estimate_timings
from passes.rewrites.backward.accumulate import Accumulate
from passes.rewrites.sharding.split_tensors import SplitTensors


def split_alone(graph: Program, tensors: TensorPlan) -> Program:
    """The graph as the tensor ranks of one stage would run it."""
    return SplitTensors(tensors, graph)(Accumulate()(on_one_rank(graph)))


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
    for key, collective, size in collectives_in(split, kernels.shapes):
        seconds[index_of[key]] += hardware.collective(collective.type, size, ring)
    weights = _scaled(timings.weight_seconds, before.weight_seconds, after.weight_seconds)
    return local, replace(timings, seconds=tuple(seconds), weight_seconds=tuple(weights))


def _scaled(given: Sequence[float], before: Sequence[float], after: Sequence[float]) -> list[float]:
    return [own * new / old if old else own for own, old, new in zip(given, before, after)]
