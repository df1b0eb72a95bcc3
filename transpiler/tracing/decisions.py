"""Gives Python the value of a tensor that the batch alone decides, by its sizes or its contents.

The trace then holds only for the batches that give the same value, which each step checks.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from transpiler.bindings import pir
from transpiler.frontend.attributes import is_random
from transpiler.tracing import folding
from transpiler.tracing.callers import users_line
from transpiler.tracing.recording import CONVERSIONS, Recording, refuse_to_read
from transpiler.tracing.sizes import Decision, Guard, Sizes
from transpiler.tracing.subgraphs import Subgraph

_MOST_ELEMENTS = 64  # more is data, which differs at each step


class NeedsInputs(BaseException):
    """The replicas must first put these inputs together."""

    def __init__(self, names: Collection[str]) -> None:
        self.names = names


@dataclass
class _Source:
    """All that a value is computed from."""

    ops: list[pir.Operation]
    arrays: dict[str, pir.Value]  # inputs
    shapes: dict[str, tuple[pir.Value, str]]  # each with the input whose shape it is
    constants: dict[str, tuple[pir.Value, np.ndarray]]


class FeedGuard:
    def __init__(self, source: _Source, value: pir.Value, how: str) -> None:
        self.how, self.line, self.outcome = how, users_line(), None
        self.inputs = list(source.arrays)
        self._shapes = {label: name for label, (_, name) in source.shapes.items()}
        self._constants = {label: array for label, (_, array) in source.constants.items()}
        others = {label: each for label, (each, _) in {**source.shapes, **source.constants}.items()}
        self._subgraph = Subgraph(source.ops, source.arrays | others, [value])

    def compute(self, arrays: Mapping[str, np.ndarray], shapes: Mapping[str, Any]) -> np.ndarray:
        feed = {name: arrays[name] for name in self.inputs} | self._constants
        feed |= {label: np.array(shapes[name], "int64") for label, name in self._shapes.items()}
        return self._subgraph(feed)[0]

    def holds(self, arrays: Mapping[str, np.ndarray], shapes: Mapping[str, Any]) -> bool:
        return bool(_outcome(self.compute(arrays, shapes), self.how) == self.outcome)


def decide(run: Recording, value: pir.Value, how: str) -> Any:
    """`how` names the method of an eager tensor that Python has called."""
    if (answer := run.routing and run.routing.answer(run, value, how)) is not None:
        return answer
    index, earlier = len(run.reads.decisions), run.sizes.earlier
    known = earlier[index] if index < len(earlier) else None
    if run.is_free and known is None:
        refuse_to_read(run, value, how)
    is_settled = known is not None and (run.is_free or known.reads_contents)
    decision = known if known and is_settled else _computed(run, value, how)
    run.reads.decisions.append(decision)
    outcome = _outcome(decision.array, how)
    if run.is_free and decision.reads_contents:
        source = _source_of(run, value, how)
        with run.outside():
            run.feed_guards.append(FeedGuard(source, value, how))
        run.feed_guards[-1].outcome = outcome
    elif run.is_free and np.isnan(folding.folded(value)).any():

        def formula(sizes: Sizes) -> Any:
            return _outcome(sizes.reads.decisions[index].array, how)

        run.guards.append(
            Guard(formula, outcome, users_line(), how not in ("__bool__", "__float__"))
        )
    return CONVERSIONS[how](decision.array)


def _outcome(array: np.ndarray, how: str) -> Any:
    return (
        CONVERSIONS[how](array) if how in ("__bool__", "__int__", "__index__") else array.tolist()
    )


def _computed(run: Recording, value: pir.Value, how: str) -> Decision:
    type, source = pir.type_of(value), _source_of(run, value, how)
    if source.arrays and how != "__bool__" and (type.is_float or type.size > _MOST_ELEMENTS):
        refuse_to_read(run, value, how)
    if missing := source.arrays.keys() - run.sizes.arrays.keys():
        raise NeedsInputs(missing)
    with run.outside():
        arrays = {name: run.sizes.sample(name) for name in source.arrays}
        array = FeedGuard(source, value, how).compute(arrays, run.sizes.inputs)
    if source.arrays and array.size > _MOST_ELEMENTS:
        refuse_to_read(run, value, how)
    return Decision(array, bool(source.arrays))


def _source_of(run: Recording, result: pir.Value, how: str) -> _Source:
    source, ops, waiting = _Source([], {}, {}, {}), {}, [result]
    while waiting:
        value = waiting.pop()
        identity, op = pir.identity(value), value.get_defining_op()
        if identity in run.inputs:
            source.arrays[run.inputs[identity]] = value
        elif name := run.state_names.get(identity):
            tensor = run.weights.tensors[name]
            if run.weights.has_key(tensor) or not value.stop_gradient:
                refuse_to_read(run, value, how)
            run.read_by_python[name] = users_line()
            with run.outside():
                source.constants[name] = value, tensor.numpy()
        elif (
            op is None
            or op.num_regions()
            or is_random(op.name().removeprefix("pd_op."), op.attrs())
        ):
            refuse_to_read(run, value, how)
        elif op.name() in pir.SHAPES and pir.type_of(x := op.operand_source(0)).is_static:
            source.constants[f"shape {identity}"] = (
                value,
                np.array(x.shape, pir.dtype_name(value.dtype)),
            )
        elif op.name() == "pd_op.shape64" and (name := run.inputs.get(pir.identity(x))):
            source.shapes[f"shape {identity}"] = value, name
        elif op.id() not in ops:
            ops[op.id()] = op
            waiting += pir.read_by(op)
    source.ops = [ops[number] for number in sorted(ops)]
    return source
