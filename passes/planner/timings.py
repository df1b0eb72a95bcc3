"""How long each op takes: estimated from shapes, unless it was measured."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from passes.analysis.dataflow import fed_ops
from passes.analysis.likely_shapes import Shape
from passes.ir import BACKWARD, FORWARD, OPTIMIZE, Op, Program
from passes.ops.registry import RULES, forward_rule_of, rule_of

# Round figures for one core of a server CPU. They are constants so that all ranks agree.
_FLOPS_PER_SECOND = 8e10
_BYTES_PER_SECOND = 1.2e10
_OP_SECONDS = 6e-6

# These work on tensors as large as the weights, which seldom are in a cache.
_UPDATE_SLOWNESS = 3.0
_ACCUMULATION_SLOWNESS = 4.0


@dataclass(frozen=True)
class Rates:
    """The costs that belong to no op of the program."""

    task_seconds: float = 1e-4  # of starting a section
    message_seconds: float = 1.3e-4
    bytes_per_second: float = 1.6e9  # between two ranks

    def handling(self, size: float) -> float:
        """The time that a message takes from the work of each of its two ranks."""
        return (self.message_seconds + size / self.bytes_per_second) / 2

    def all_reduce(self, size: float, members: int) -> float:
        """As a ring does it."""
        hop = self.message_seconds + size / members / self.bytes_per_second
        return 2 * (members - 1) * hop if size else 0.0


@dataclass(frozen=True)
class Timings:
    """By the op's index in the imported program. An op takes `seconds` plus `weight_seconds`.

    The latter can wait for a W task: weight gradients, and adding them to their accumulators.
    """

    seconds: tuple[float, ...]
    weight_seconds: tuple[float, ...]
    rates: Rates = Rates()
    measured: bool = False


def byte_sizes(program: Program, shapes: Mapping[str, Shape]) -> dict[str, int]:
    sizes = {name: math.prod(shapes[name]) * t.item_bytes for name, t in program.types.items()}
    return {**sizes, "": 0}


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
    return op.type == "add_n" and op.forward is None and op.outputs[0] in late


def estimate_timings(
    program: Program, shapes: Mapping[str, Shape], sizes: Mapping[str, int]
) -> Timings:
    """An op pays for a fixed overhead, for its bytes and for its arithmetic."""
    late = weight_gradients(program)
    accumulated = set(program.gradients.values())
    accumulated.update(n for op in program.ops if joins_gradients(op, late) for n in op.inputs)
    flops: dict[int | None, float] = {}
    now, later = [], []
    for op in program.ops:
        if op.role == FORWARD:
            arithmetic = flops[op.key] = _flops(op, shapes)
        elif op.forward is not None and op.type.endswith("_grad"):
            arithmetic = flops.get(op.forward, 0.0) * min(2, sum(map(bool, op.outputs)))
        else:
            arithmetic = _flops(op, shapes)
        seconds = _OP_SECONDS + _traffic(op, sizes) / _BYTES_PER_SECOND
        seconds += arithmetic / _FLOPS_PER_SECOND
        share = adding = 0.0
        if joins_gradients(op, late):
            seconds = 0.0
        elif op.role == BACKWARD and not late.isdisjoint(op.outputs):
            results = [name in late for name in op.outputs if name]
            divisible = forward_rule_of(op.type).divisible_gradient
            share = 1.0 if all(results) else 0.5 if divisible else 0.0
            for name in accumulated.intersection(op.outputs):
                adding += _ACCUMULATION_SLOWNESS * sizes[name]
            adding = _OP_SECONDS + adding / _BYTES_PER_SECOND
        now.append(seconds * (1 - share))
        later.append(seconds * share + adding)
    return Timings(tuple(now), tuple(later))


def _traffic(op: Op, sizes: Mapping[str, int]) -> float:
    rule = rule_of(op.type)
    written = sum([sizes[name] for name in op.outputs])
    if rule.picks:
        return 2.0 * written
    read = sum([sizes[name] for name in op.inputs])
    slowness = rule.slowness * forward_rule_of(op.type).gradient_slowness
    return (read + written) * (_UPDATE_SLOWNESS if slowness and op.role == OPTIMIZE else slowness)


def _flops(op: Op, shapes: Mapping[str, Shape]) -> float:
    """The arithmetic of the ops in which it outweighs the memory traffic."""
    flops, is_complete = rule_of(op.type).flops, len(op.inputs) > 1 and op.outputs and op.outputs[0]
    return flops(op, shapes) if flops and is_complete else 0.0


def is_arithmetic(op: Op) -> bool:
    """Whether the op may take far longer than moving its bytes.

    Saved plans count segments by this, so it goes by the exact type, and by names for the rest.
    """
    is_product = op.type in RULES and RULES[op.type].product
    return is_product or any(word in op.type for word in ("conv", "fft", "einsum"))
