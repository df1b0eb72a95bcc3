"""How long each op takes: estimated from shapes, unless it was measured."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from passes.analysis.dataflow import fed_ops
from passes.analysis.likely_shapes import Shape
from passes.ir import BACKWARD, FORWARD, OPTIMIZE, Op, Program
from passes.rewrites.backward.split_backward import DIVISIBLE

# Round figures for one core of a server CPU. They are constants so that all ranks agree.
_FLOPS_PER_SECOND = 8e10
_BYTES_PER_SECOND = 1.2e10
_OP_SECONDS = 6e-6

_PRODUCTS = frozenset("matmul bmm mm linear linear_v2 fused_gemm_epilogue addmm".split())
_NO_WORK = frozenset(("shape", "shape64", "numel"))
# How much slower than a copy of their inputs and outputs some ops are.
_SLOWNESS = {
    **dict.fromkeys("softmax log_softmax tanh sigmoid silu exp gelu gelu_grad".split(), 2.0),
    **dict.fromkeys("cross_entropy_with_softmax pool2d pool2d_grad".split(), 5.0),
    **dict.fromkeys("dropout layer_norm_grad".split(), 14.0),
}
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
            share = 1.0 if all(results) else 0.5 if op.type in DIVISIBLE else 0.0
            for name in accumulated.intersection(op.outputs):
                adding += _ACCUMULATION_SLOWNESS * sizes[name]
            adding = _OP_SECONDS + adding / _BYTES_PER_SECOND
        now.append(seconds * (1 - share))
        later.append(seconds * share + adding)
    return Timings(tuple(now), tuple(later))


def _traffic(op: Op, sizes: Mapping[str, int]) -> float:
    if op.type in _NO_WORK:
        return 0.0
    written = sum([sizes[name] for name in op.outputs])
    if op.type in ("embedding", "gather", "slice", "index_select"):  # they read only what they pick
        return 2.0 * written
    read = sum([sizes[name] for name in op.inputs])
    slowness = _UPDATE_SLOWNESS if op.role == OPTIMIZE else _SLOWNESS.get(op.type, 1.0)
    return (read + written) * slowness


def _flops(op: Op, shapes: Mapping[str, Shape]) -> float:
    """The arithmetic of the ops in which it outweighs the memory traffic."""
    if len(op.inputs) < 2 or not op.outputs or not op.outputs[0]:
        return 0.0
    first, second = shapes[op.inputs[0]], shapes[op.inputs[1]]
    result = shapes[op.outputs[0]]
    if op.type in _PRODUCTS:
        left = second if op.type == "addmm" else first
        turned = (op.attrs.get("transpose_x") or op.attrs.get("trans_x")) and len(left) > 1
        return 2.0 * math.prod(result) * (left[-2 if turned else -1] if left else 1)
    if "conv" in op.type:
        return 2.0 * math.prod(first if "transpose" in op.type else result) * math.prod(second[1:])
    if op.type == "rnn":
        weights = sum(math.prod(shapes[name]) for name in op.inputs if len(shapes[name]) == 2)
        return 2.0 * math.prod(first[:2]) * weights
    if op.type == "einsum":  # exact for a product of two matrices
        return 2.0 * math.sqrt(math.prod(first) * math.prod(second) * math.prod(result))
    if ("attention" in op.type or "flash_attn" in op.type) and len(second) > 1:
        return 4.0 * math.prod(first) * second[1]
    return 0.0


def is_arithmetic(op: Op) -> bool:
    """Whether the op may take far longer than moving its bytes."""
    return op.type in _PRODUCTS or any(word in op.type for word in ("conv", "fft", "einsum"))
