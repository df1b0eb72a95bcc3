"""Runs an optimizer's own `minimize`, and watches what Paddle's autodiff does meanwhile."""

import contextlib
import copy
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import paddle
from paddle.base import core

from passes.errors import TranspileError
from transpiler.bindings import long_programs, pir, precision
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
    schedulers: dict[str, Any] = field(default_factory=dict)  # by the name of their rate
    trained: list[pir.Value] = field(default_factory=list)  # by any of the optimizers, if known
    zeroed: Collection[str] = ()  # the parameters that get zeros if the loss gives no gradient
    idle: set[str] = field(default_factory=set)  # those that have got them
    latest: pir.Operation | None = None  # whose gradient was asked for last
    restoring: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)  # at the end


class Undifferentiable(Exception):
    """Its cause is Paddle's error."""

    callstack: Sequence[str] = ()  # of the op that autodiff had come to


def whole_vjp(_: Any, plain: Plain, op: pir.Operation, *args: Any) -> Any:
    """Paddle's second derivative of `constant * x` leaves out a term, unless it is given zeros."""
    if op.name() != "pd_op.multiply_grad" or op.result(0).initialized():
        return plain(op, *args)
    inputs, outputs, gradients, stops = args
    zeros = pir.full_like(op.operand_source(0), 0.0)
    return plain(op, inputs, outputs, [[zeros], *gradients[1:]], stops)


def _watch_vjp(
    seen: AutodiffTrace, plain: Plain, op: pir.Operation, inputs: Any, *rest: Any
) -> Any:
    if op.get_parent_block() != seen.block:
        return whole_vjp(seen, plain, op, inputs, *rest)
    before, seen.latest = seen.block.back().id(), op
    gradients = whole_vjp(seen, plain, op, inputs, *rest)
    seen.spans.append((before, seen.block.back().id(), op.id()))
    # Operands such as indices have no place among the gradients.
    if len(inputs) > len(gradients) and not op.num_regions() and op.name().startswith("pd_op."):
        inputs = itertools.compress(inputs, op.get_input_grad_semantics())
    elif op.num_regions():  # nor has a condition
        inputs = inputs[len(inputs) - len(gradients) :]
    for values, results in zip(inputs, gradients):
        for value, result in zip(values, results):
            if result is not None and result.initialized():
                seen.gradient_of[pir.identity(result)] = pir.identity(value)
    return gradients


def _watch_grad(
    seen: AutodiffTrace, plain: Plain, outputs: Any, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    """The first optimizer to ask has the gradients built for all of them."""
    if seen.last_backward < 0:
        wanted, taken = seen.trained or inputs, set()
        try:
            gradients = plain(outputs, wanted, *args, **kwargs)
        except TranspileError:
            raise
        except Exception as error:
            failure = Undifferentiable(str(error))
            if seen.latest and seen.latest.has_attr("op_callstack"):
                failure.callstack = seen.latest.callstack
            raise failure from error
        # Autodiff has erased what it does not need, and later values may get those identities.
        alive = {pir.identity(each) for op in seen.block.ops for each in op.results()}
        seen.gradient_of = {x: of for x, of in seen.gradient_of.items() if x in alive}
        for parameter, gradient in zip(wanted, gradients):
            if gradient is None and parameter.name in seen.zeroed:
                gradient = pir.full_like(parameter, 0.0)
                seen.gradient_of[pir.identity(gradient)] = pir.identity(parameter)
                seen.idle.add(parameter.name)
            if gradient is not None:
                if pir.identity(gradient) in taken:  # each parameter needs a value of its own
                    gradient = pir.ops.assign(gradient)
                taken.add(pir.identity(gradient))
                seen.gradients.append((parameter, gradient))
        seen.last_backward = seen.block.back().id()
        _widen_for_updates(seen)
    built = {pir.identity(parameter): gradient for parameter, gradient in seen.gradients}
    return [built.get(pir.identity(parameter)) for parameter in inputs]


def _widen_for_updates(seen: AutodiffTrace) -> None:
    """Optimizers are to build their float32 ops, which `keep-masters` gives float32 operands."""
    seen.restoring.enter_context(precision.wide_by_default())
    for pair in seen.gradients:
        for value in pair:
            if (type := pir.type_of(value)).is_narrow:
                precision.set_dtype(value, "float32")
                seen.restoring.callback(precision.set_dtype, value, type.dtype)


PATCHES = (
    Patch("paddle.base.core", "call_vjp", _watch_vjp, "Ties gradient ops to their forward ops."),
    Patch("paddle.autograd.ir_backward", "grad", _watch_grad, "Finds each parameter's gradient."),
    *long_programs.PATCHES,
)


def minimize(
    optimizers: Sequence[tuple[Any, list[pir.Value]]],
    loss: pir.Value,
    startup: pir.Program,
    no_grad_set: Sequence[pir.Value],
    zeroed: Collection[str] = (),
) -> AutodiffTrace:
    """Each optimizer comes with its parameters. One alone may have none, and then trains all."""
    trained = [each for _, own in optimizers for each in own]
    seen = AutodiffTrace(loss.block, trained=trained, zeroed=zeroed)
    main = loss.block.program
    # Autodiff may replace a loop, so an op that it leaves alone marks the end of the forward ops.
    marker = pir.ops.full_int_array([0], pir.data_type("int64"), core.CPUPlace())
    seen.last_forward = marker.get_defining_op().id()
    with applied(PATCHES, seen), seen.restoring:
        for optimizer, own in optimizers:
            fresh, frozen = fresh_optimizer(optimizer), list(no_grad_set) or None
            seen.optimize_ops += fresh.minimize(loss, startup, own or None, frozen)[0]
            if hasattr(main, "lr_name"):  # a program has room for only the latest scheduler
                seen.schedulers[main.lr_name] = main.lr_scheduler
    return seen


@contextlib.contextmanager
def trial_backward(layer: pir.Operation) -> Iterator[pir.Operation | None]:
    """A `pylayer` op's backward op, if it has one. It ends the program until the context does."""
    if layer.int_attr("backward_function_id") < 0:
        yield None
        return
    block, inputs, results = layer.get_parent_block(), layer.operands_source(), layer.results()
    before = len(block.ops)
    gradients = [[pir.full_like(result, 0.0)] for result in results]
    frozen = [[value.stop_gradient] for value in inputs]
    core.call_vjp(layer, [[x] for x in inputs], [[x] for x in results], gradients, frozen)
    added = block.ops[before:]
    yield next(op for op in added if op.name() == layer.name())
    for op in reversed(added):
        op.erase()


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
