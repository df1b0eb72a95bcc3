"""Runs an optimizer's own `minimize`, and watches what Paddle's autodiff does meanwhile."""

import copy
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import paddle
from paddle.base import core

from transpiler.bindings import pir
from transpiler.bindings.patching import Patch, Plain, applied


@dataclass
class AutodiffTrace:
    """Op ids grow with time, so a span of ids is a span of work."""

    block: Any
    last_forward: int = -1
    last_backward: int = -1
    # (the last id before, the last id of its gradient ops, the forward op's id), in order
    spans: list[tuple[int, int, int]] = field(default_factory=list)
    gradient_of: dict[int, int] = field(default_factory=dict)  # between identities of values
    gradients: list[tuple[pir.Value, pir.Value]] = field(default_factory=list)
    optimize_ops: list[pir.Operation] = field(default_factory=list)


def _watch_vjp(
    seen: AutodiffTrace, plain: Plain, op: pir.Operation, inputs: Any, *rest: Any
) -> Any:
    if op.get_parent_block() != seen.block:
        return plain(op, inputs, *rest)
    before = seen.block.back().id()
    gradients = plain(op, inputs, *rest)
    seen.spans.append((before, seen.block.back().id(), op.id()))
    # Operands such as indices have no place among the gradients.
    if len(inputs) > len(gradients) and not op.num_regions() and op.name().startswith("pd_op."):
        inputs = itertools.compress(inputs, op.get_input_grad_semantics())
    for values, results in zip(inputs, gradients):
        for value, result in zip(values, results):
            if result is not None and result.initialized():
                seen.gradient_of[pir.identity(result)] = pir.identity(value)
    return gradients


def _watch_grad(
    seen: AutodiffTrace, plain: Plain, outputs: Any, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    gradients, taken = list(plain(outputs, inputs, *args, **kwargs)), set()
    for index, (parameter, gradient) in enumerate(zip(inputs, gradients)):
        if gradient is not None:
            if pir.identity(gradient) in taken:  # each parameter needs a value of its own
                gradient = gradients[index] = pir.ops.assign(gradient)
            taken.add(pir.identity(gradient))
            seen.gradients.append((parameter, gradient))
    seen.last_backward = seen.block.back().id()
    return gradients


PATCHES = (
    Patch("paddle.base.core", "call_vjp", _watch_vjp, "Ties gradient ops to their forward ops."),
    Patch("paddle.autograd.ir_backward", "grad", _watch_grad, "Finds each parameter's gradient."),
)


def minimize(
    optimizer: Any,
    loss: pir.Value,
    startup: pir.Program,
    parameters: Sequence[pir.Value] | None,
    no_grad_set: Sequence[pir.Value],
) -> AutodiffTrace:
    seen = AutodiffTrace(loss.block)
    # Autodiff may replace a loop, so an op that it leaves alone marks the end of the forward ops.
    marker = pir.ops.full_int_array([0], pir.data_type("int64"), core.CPUPlace())
    seen.last_forward = marker.get_defining_op().id()
    with applied(PATCHES, seen):
        frozen = list(no_grad_set) or None
        seen.optimize_ops, _ = optimizer.minimize(loss, startup, parameters, frozen)
    return seen


def fresh_optimizer(optimizer: Any) -> Any:
    """A copy to build ops with, so that a refusal leaves the user's optimizer usable."""

    def copied(value: Any) -> Any:
        if isinstance(value, paddle.optimizer.Optimizer):
            return fresh_optimizer(value)
        if isinstance(value, dict):
            result = copy.copy(value)
            result.update({key: copied(item) for key, item in value.items()})
            return result
        return copy.copy(value) if isinstance(value, list | set) else value

    fresh = copy.copy(optimizer)
    vars(fresh).update({name: copied(value) for name, value in vars(optimizer).items()})
    return fresh


def own_parameters(optimizer: Any) -> list[Any] | None:
    """The `parameters` that the optimizer was made with."""
    return getattr(optimizer, "_parameter_list", None)


def updates_lazily(optimizer: Any) -> bool:
    return bool(getattr(optimizer, "_lazy_mode", False))
