"""The arithmetic that a model needs for a step, by which utilization is measured."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from passes.analysis.likely_shapes import Shape, likely_shapes
from passes.hardware import Hardware
from passes.ir import FORWARD, Op, Program, Trait, Type
from passes.ops.registry import is_gradient, rule_of


def flops_of(op: Op, shapes: Mapping[str, Shape]) -> float:
    """The arithmetic of the ops in which it outweighs the memory traffic."""
    flops, is_complete = rule_of(op.type).flops, len(op.inputs) > 1 and op.outputs and op.outputs[0]
    return flops(op, shapes) if flops and is_complete else 0.0


def products_in(gradient: Op) -> int:
    """How many times a gradient op does the arithmetic of its forward op."""
    return min(2, sum(map(bool, gradient.outputs)))


def model_flops(
    graph: Program, rows: int, amp_dtype: str, fed: Mapping[str, Shape] | None = None
) -> Counter[str]:
    """By dtype, for `rows` rows of inputs with the shapes that are `fed`. None is done twice."""
    types = {name: _sized(graph, name, shape) for name, shape in (fed or {}).items()}
    shapes = likely_shapes(replace(graph, types={**graph.types, **types}), rows)
    forward: dict[int | None, float] = {}
    total: Counter[str] = Counter()
    for op in graph.ops:
        flops = flops_of(op, shapes)
        if op.role == FORWARD:
            forward[op.key] = flops
        elif op.forward is not None and is_gradient(op.type):
            flops = forward.get(op.forward, 0.0) * products_in(op)
        if flops:
            dtype = amp_dtype if Trait.AMP in op.traits else graph.types[op.inputs[0]].dtype
            total[dtype] += round(flops)
    return total


def utilization(flops: Mapping[str, float], rank_seconds: float, hardware: Hardware) -> float:
    """The share of the ranks' time that the arithmetic would take at the hardware's peak."""
    least = sum(count / hardware.flops_per_second.of(dtype) for dtype, count in flops.items())
    return least / rank_seconds if rank_seconds else 0.0


def _sized(graph: Program, feed: str, shape: Shape) -> Type:
    """With all sizes but that of the rows."""
    declared, axis = graph.types[feed], graph.batch_axis(feed)
    sizes = (declared.shape[dim] if dim == axis else size for dim, size in enumerate(shape))
    return Type(declared.dtype, tuple(sizes))
