"""How long each op takes: estimated from shapes, unless it was measured."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

from passes.analysis.dataflow import fed_ops
from passes.analysis.flops import flops_of, products_in
from passes.hardware import Hardware
from passes.ir import BACKWARD, FORWARD, OPTIMIZE, Op, Program
from passes.ops.registry import RULES, forward_rule_of, is_gradient, rule_of, sums_gradients
from passes.planner.kernels import Kernels

# These work on tensors as large as the weights, which seldom are in a CPU's cache.
_UPDATE_SLOWNESS = 3.0
_ACCUMULATION_SLOWNESS = 3.0
_ATTENTION_GRADIENT = 3.0  # times the forward kernel, whose scores it computes again


@dataclass(frozen=True)
class Timings:
    """By the op's index in the imported program. An op takes `seconds` plus `weight_seconds`.

    The latter can wait for a W task: weight gradients, and adding them to their accumulators.
    """

    seconds: tuple[float, ...]
    weight_seconds: tuple[float, ...]
    measured: bool = False


def weight_gradients(program: Program) -> set[str]:
    """The gradients that lead to a parameter's without passing through another layer."""
    keys = {op.key for op in fed_ops(program)}
    late = set(program.gradients.values())
    made = {name for op in program.ops if op.role == BACKWARD for name in op.outputs}
    for op in reversed(program.ops):
        if op.role == BACKWARD and op.forward not in keys and not late.isdisjoint(op.outputs):
            late.update(made.intersection(op.inputs))
    return late


def joins_gradients(op: Op, late: set[str]) -> bool:
    """Whether the op adds up a shared weight's gradients, which accumulation does in its place."""
    return sums_gradients(op) and op.outputs[0] in late


def estimate_timings(kernels: Kernels, hardware: Hardware) -> Timings:
    program = kernels.graph
    late = weight_gradients(program)
    accumulated = set(program.gradients.values())
    accumulated.update(n for op in program.ops if joins_gradients(op, late) for n in op.inputs)
    flops: dict[int | None, float] = {}
    now, later = [], []
    updates: dict[Hashable, float] = {}  # which are alike for many parameters
    for op, read in zip(program.ops, kernels.read):
        if op.role == OPTIMIZE:
            form = op.type, len(op.inputs), *map(kernels.sizes.get, op.inputs + op.outputs)
            if form not in updates:
                updates[form] = _seconds(op, read, flops_of(op, kernels.shapes), kernels, hardware)
            now.append(updates[form])
            later.append(0.0)
            continue
        if op.role == FORWARD:
            arithmetic = flops[op.key] = flops_of(op, kernels.shapes)
        elif op.forward is not None and is_gradient(op.type):
            is_attention = forward_rule_of(op.type).attention
            arithmetic = flops.get(op.forward, 0.0)
            arithmetic *= _ATTENTION_GRADIENT if is_attention else products_in(op)
        else:
            arithmetic = flops_of(op, kernels.shapes)
        seconds = _seconds(op, read, arithmetic, kernels, hardware)
        share = adding = 0.0
        if joins_gradients(op, late):
            seconds = 0.0
        elif op.role == BACKWARD and not late.isdisjoint(op.outputs):
            results = [name in late for name in op.outputs if name and name not in kernels.storage]
            divisible = forward_rule_of(op.type).divisible_gradient
            share = 1.0 if all(results) else 0.5 if divisible else 0.0
            adding = _accumulation([n for n in op.outputs if n in accumulated], kernels, hardware)
        now.append(seconds * (1 - share))
        later.append(seconds * share + adding)
    return Timings(tuple(now), tuple(later))


def _seconds(
    op: Op, read: tuple[str, ...], flops: float, kernels: Kernels, hardware: Hardware
) -> float:
    """A core pays for its bytes and then for its arithmetic. An accelerator does both at once."""
    if kernels.is_free(op):
        return 0.0
    rule, forward_rule = rule_of(op.type), forward_rule_of(op.type)
    rate = hardware.flops_per_second.of(kernels.dtype_of(op) if flops else "")
    if rule.attention or forward_rule.attention:
        rate *= hardware.attention_efficiency
    if hardware.is_accelerator:
        slowness = rule.device_slowness[0] * forward_rule.device_slowness[1]
    else:
        read = read if forward_rule.picks else op.inputs  # a table is far larger than the rest
        slowness = rule.slowness * forward_rule.gradient_slowness
        slowness = _UPDATE_SLOWNESS if slowness and op.role == OPTIMIZE else slowness
    sizes = kernels.sizes
    written = sum([sizes[name] for name in op.outputs if name not in kernels.storage])
    moved: float = (
        2 * written if rule.picks else slowness * (written + sum([sizes[n] for n in read]))
    )
    if not hardware.is_accelerator and (rule.unfolds or forward_rule.unfolds):
        filters, _, *window = kernels.shapes[op.inputs[1]]
        patches = flops / 2 / max(filters, 1) if math.prod(window) > 1 else 0
        moved += patches * kernels.graph.types[op.inputs[0]].item_bytes
    casts = kernels.casts(op)
    for stored, computed in casts:
        moved += stored + computed + slowness * (computed - stored)
    traffic = moved / hardware.memory_bytes_per_second
    work = max(traffic, flops / rate) if hardware.is_accelerator else traffic + flops / rate
    if not hardware.is_accelerator:
        work *= rule.overhead * forward_rule.overhead
    return (1 + len(casts)) * hardware.launch_seconds + work


def _accumulation(gradients: list[str], kernels: Kernels, hardware: Hardware) -> float:
    """The seconds that adding them to their sums takes. No sum is narrower than float32."""
    moved, launches = 0.0, len(gradients) if hardware.is_accelerator else 1
    for name in gradients:
        size, item = kernels.sizes[name], kernels.graph.types[name].item_bytes
        on_device = size + 2 * size * max(4 / item, 1)
        moved += on_device if hardware.is_accelerator else _ACCUMULATION_SLOWNESS * size
    return launches * hardware.launch_seconds + moved / hardware.memory_bytes_per_second


def is_arithmetic(op: Op) -> bool:
    """Whether the op may take far longer than moving its bytes.

    Saved plans count segments by this, so it goes by the exact type, and by names for the rest.
    """
    is_product = op.type in RULES and RULES[op.type].product
    return is_product or any(word in op.type for word in ("conv", "fft", "einsum", "attention"))
