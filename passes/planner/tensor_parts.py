"""What ops cost on a tensor rank's parts, with the allreduces among those ranks."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from passes.analysis.parameters import parameters_of
from passes.analysis.tensor.search import TensorPlan
from passes.hardware import Hardware
from passes.ir import BACKWARD, FORWARD, OPTIMIZE, Program
from passes.ops.registry import rule_of
from passes.planner.kernels import Kernels
from passes.planner.timings import Timings, estimate_timings
from passes.splits import PARTIAL, WHOLE, Split


def on_parts(
    graph: Program,
    kernels: Kernels,
    timings: Timings,
    tensors: TensorPlan,
    hardware: Hardware,
    ring: Sequence[int],
) -> tuple[Kernels, Timings]:
    """For the first rank, which has the largest parts. `timings` are of the whole ops."""
    shapes, sizes = dict(kernels.shapes), dict(kernels.sizes)
    for name, split in _splits(graph, tensors).items():
        shapes[name] = split.local_shape(0, shapes[name])
        sizes[name] = math.prod(shapes[name]) * kernels.graph.types[name].item_bytes
    local = replace(kernels, shapes=shapes, sizes=sizes)
    before, after = (estimate_timings(each, hardware) for each in (kernels, local))
    seconds = _scaled(timings.seconds, before.seconds, after.seconds)
    for index, names in _summed(graph, tensors).items():
        seconds[index] += sum(hardware.all_reduce(kernels.sizes[name], ring) for name in names)
    weights = _scaled(timings.weight_seconds, before.weight_seconds, after.weight_seconds)
    return local, replace(timings, seconds=tuple(seconds), weight_seconds=tuple(weights))


def _scaled(given: Sequence[float], before: Sequence[float], after: Sequence[float]) -> list[float]:
    return [own * new / old if old else own for own, old, new in zip(given, before, after)]


def _splits(graph: Program, tensors: TensorPlan) -> dict[str, Split]:
    """Gradients lie as their values do, and the optimizer's values as their parameter does."""
    updates = [op for op in graph.ops if op.role == OPTIMIZE]
    like = {**parameters_of(updates, graph), **graph.primals}
    return dict(tensors.splits) | {
        name: tensors.splits[value]
        for name, value in like.items()
        if value in tensors.splits and graph.types[name].shape == graph.types[value].shape
    }


def _summed(graph: Program, tensors: TensorPlan) -> dict[int, list[str]]:
    """By an op's index, values of the size of those that an allreduce follows it with."""
    found: dict[int, list[str]] = defaultdict(list)
    gradient_op = {op.forward: n for n, op in enumerate(graph.ops) if op.role == BACKWARD}
    differentiated = set(graph.primals.values()) - graph.state.keys()
    gathered, spread = set[str](), set[str]()
    same = {op.outputs[0]: op.inputs[0] for op in graph.ops if op.type == "cast"}
    for index, op in enumerate(graph.ops):
        strategy = tensors.strategies.get(op.key) if op.role == FORWARD else None
        if strategy and PARTIAL in strategy.outputs:
            found[index].append(op.outputs[0])
        for position, name in enumerate(op.inputs if op.role == FORWARD else ()):
            wanted = strategy.inputs[position] if strategy else WHOLE
            if name in tensors.splits and wanted != tensors.splits[name] and name not in gathered:
                gathered.add(name)
                found[index].append(name)
            # The products that read one value share the allreduce of its gradient.
            is_shared = rule_of(op.type).flops and wanted is WHOLE and name in differentiated
            if (
                strategy
                and is_shared
                and op.key in gradient_op
                and same.get(name, name) not in spread
            ):
                spread.add(same.get(name, name))
                found[gradient_op[op.key]].append(name)
    return found
