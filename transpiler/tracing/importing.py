"""From a trace to the IR."""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import paddle

from passes.errors import TranspileError
from passes.ir import FORWARD, Program, Type
from passes.settings import Settings
from transpiler.bindings import eager, pir
from transpiler.frontend.forward import import_forward
from transpiler.frontend.program import ImportedProgram, NoGradient, import_program
from transpiler.tracing import nests, updates
from transpiler.tracing.tracer import Trace
from transpiler.tracing.untraceable import Untraceable
from transpiler.tracing.weights import LayerWeights


def loss_in(result: Any) -> Any:
    """The model's result, that result's `.loss`, or its first item."""
    if pir.is_value(result) or isinstance(result, paddle.Tensor):
        return result
    named = result.get("loss") if isinstance(result, dict) else getattr(result, "loss", None)
    return next(iter(nests.leaves(result).values()), None) if named is None else named


def is_loss(value: Any) -> bool:
    type = type_of(value)
    return type is not None and type.is_scalar and type.is_float


def checked_loss(found: Any) -> Any:
    """The loss alone, or a pair of it and a dict of metrics."""
    has_metrics = isinstance(found, tuple) and len(found) == 2 and isinstance(found[1], Mapping)
    loss, metrics = found if has_metrics else (found, {})
    if not is_loss(loss):
        raise TranspileError(
            f"The loss is {_described(loss)}, but must be one float. Give the model its labels, or "
            "give parallelize a function loss(model, batch)."
        )
    for name, metric in metrics.items():
        if not isinstance(name, str) or name == "loss":
            raise TranspileError(f'A metric is named {name!r}. Give a string other than "loss".')
        if not (isinstance(metric, Real) or ((type := type_of(metric)) and type.is_scalar)):
            raise TranspileError(
                f"The metric {name!r} is {_described(metric)}, but must be one number. Take its "
                "mean or its sum."
            )
    return (loss, dict(metrics)) if metrics else loss


def _described(thing: Any) -> str:
    return str(type_of(thing) or f"a {type(thing).__name__}")


def type_of(thing: Any) -> Type | None:
    """Of a value, or of an eager tensor."""
    if isinstance(thing, paddle.Tensor):
        return Type(pir.dtype_name(thing.dtype), tuple(thing.shape))
    return pir.type_of(thing) if pir.is_value(thing) else None


def import_trace(
    trace: Trace,
    eager_optimizers: Sequence[Any],
    weights: LayerWeights,
    settings: Settings,
    zeroed: Collection[str],
) -> ImportedProgram:
    """With no optimizer, the graph has only the forward pass."""
    settings = replace(
        settings, batch_axes={**(settings.batch_axes or {}), **dict.fromkeys(trace.sides)}
    )
    widened = trace.recording.widened
    stored = {name: widened for name in trace.state if weights.type_of(name).dtype == widened}
    with eager.building():
        if eager_optimizers:
            static = updates.for_graph(eager_optimizers, weights, trace)
            settings = _with_checkpoints(settings, trace)
            try:
                imported = import_program(
                    static,
                    loss_in(trace.result),
                    trace.startup,
                    settings,
                    zeroed=zeroed,
                    stored=stored,
                )
            except TranspileError as error:  # autodiff calls the backward of each PyLayer
                raise trace.recording.refusal or _for_autodiff(error, trace) from error.__cause__
        else:
            if not (results := nests.values_in(trace.result)):
                raise TranspileError("The model returns no tensor.")
            loss = loss if is_loss(loss := loss_in(trace.result)) else None
            imported = import_forward(results, loss, trace.startup, settings, stored)

    def completed(graph: Program) -> Program:
        return _with_given_state(_with_sublayers(graph, imported), trace, weights)

    graph = completed(imported.graph)
    written = {name for op in graph.ops for name in op.overwrites}
    weights.check_apart({name for op in graph.ops for name in op.inputs}, written)
    if changed := trace.read_by_python.keys() & written:
        raise Untraceable(
            f"The model changes `{min(changed)}`, and also reads its value in Python, which a "
            "trace would freeze",
            trace.read_by_python[min(changed)],
            "Compute with it as a tensor.",
        )
    earlier = {
        name: functools.partial(completed, made()) for name, made in imported.history.items()
    }
    return replace(imported, graph=graph, history=earlier)


def _for_autodiff(error: TranspileError, trace: Trace) -> TranspileError:
    """Static Paddle lacks some derivatives that eager Paddle has."""
    if not isinstance(error, NoGradient):
        return error
    source = trace.recording.gradients_at or error.source
    return Untraceable("Paddle has no gradient for this in a graph", source, str(error))


def _with_checkpoints(settings: Settings, trace: Trace) -> Settings:
    """They are given as sublayers. A model that calls fleet's recompute has chosen its own."""
    if trace.recomputed and not settings.recompute:
        return replace(settings, recompute=True, checkpoints=tuple(trace.recomputed))
    for path in settings.checkpoints:
        if not isinstance(path, str) or path not in trace.sublayers:
            raise TranspileError(
                f"checkpoints has {path!r}, which is not the path of a sublayer that the model "
                "calls. Give paths as in named_sublayers()."
            )
    values = (value for path in settings.checkpoints for value in trace.sublayers[path])
    return replace(settings, checkpoints=tuple(values))


def _with_sublayers(graph: Program, imported: ImportedProgram) -> Program:
    forward = (op.key for op in graph.ops if op.role == FORWARD and op.key is not None)
    originals = {key: imported.originals[key].op for key in forward}
    paths: dict[int | None, str] = {
        key: op.str_attr(pir.SUBLAYER) for key, op in originals.items() if op.has_attr(pir.SUBLAYER)
    }
    return graph.with_ops(
        replace(op, sublayer=path) if (path := paths.get(op.key) or paths.get(op.forward)) else op
        for op in graph.ops
    )


def _with_given_state(graph: Program, trace: Trace, weights: LayerWeights) -> Program:
    """The Layer gives the first values, so their dummy initialisers go."""
    given = frozenset(name for name in trace.state if weights.type_of(name).size)
    startup = tuple(op for op in graph.startup if given.isdisjoint(op.outputs))
    return replace(graph, startup=startup, given=given)
