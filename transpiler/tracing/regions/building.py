"""Puts a region into the graph, as one op."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle

from passes.ir import Type
from passes.ops.eager import BY_ROW
from transpiler.bindings import pir
from transpiler.frontend.eager_regions import RegionNote
from transpiler.tracing import nests
from transpiler.tracing.python_state import traced_by
from transpiler.tracing.recording import Recording
from transpiler.tracing.regions.hand_over import OutOfReach
from transpiler.tracing.regions.paths import PythonPath
from transpiler.tracing.regions.plan import Cause
from transpiler.tracing.regions.region import EagerRegion
from transpiler.tracing.regions.rehearsal import Rehearsal, Withheld
from transpiler.tracing.regions.signatures import Signature, Size, place_of, sizes_in
from transpiler.tracing.sizes import Number

_Value = paddle.pir.Value
# With this outcome, each holds of a batch just if it holds of all its rows.
_OF_ALL_ROWS = {"pd_op.any": False, "pd_op.all": True}
_NOTHING = Type("float32")  # the result of a region that has none


class NoEvidence(Exception):
    """The region's ops cannot be traced along the path that it took."""


@dataclass(eq=False)
class BuiltRegion:
    """Its op takes `region.values`, and then the weights.

    It gives the tensors of its result, and then the new contents of the weights that it writes.
    """

    region: EagerRegion
    rehearsal: Rehearsal
    signature: Signature
    cause: Cause
    results: Sequence[pir.Value] = ()
    path: int | None = None  # if the evidence holds only for this way through the code

    @property
    def op(self) -> int:
        return int(self.results[0].get_defining_op().id())


def build(run: Recording, built: BuiltRegion, number: int) -> Any:
    """Returns the call's result."""
    region, signature, dtypes = built.region, built.signature, built.rehearsal.dtypes
    weights = [run.handle_of(name) for name in signature.weights]
    inputs = [_Value(each) for each in (*region.values, *weights)]
    shapes = signature.shapes(sizes_in(region.leaves))
    types = [*map(Type, dtypes.values(), shapes), *map(run.weights.type_of, signature.written)] or [
        _NOTHING
    ]

    def forward(*_: Any) -> list[pir.Value]:
        if signature.has_evidence:
            return _evidence(run, built, types)
        return [*map(pir.placeholder, types)]

    def backward(*_: Any) -> list[pir.Value | None]:
        return [None if x.stop_gradient else _placeholder_like(x) for x in inputs]

    results = built.results = nests.values_in(
        [paddle.static.nn.static_pylayer(forward, inputs, backward)]
    )
    learns = region.has_grad and not all(each.stop_gradient for each in inputs)
    for result, has_gradient in zip(results, [*signature.learns, *[False] * len(results)]):
        result.stop_gradient = not (learns and has_gradient)
    ties = list(_ties(built))
    ties += [[[] for _ in each.shape] for each in types[len(dtypes) :]]
    text, source = built.cause
    note = RegionNote(number, text, len(weights), ties, source, signature.has_evidence)
    note.put_on(results[0].get_defining_op())
    for name, new in zip(signature.written, results[len(dtypes) :]):
        run.overwrite(run.handle_of(name), new)
    numbers = built.rehearsal.numbers
    found = {at: Number(x, run) if at in numbers else _Value(x) for at, x in zip(dtypes, results)}

    def filled(trail: nests.Trail, leaf: Any) -> Any:
        if isinstance(leaf, Withheld):
            return OutOfReach(run, leaf, built.op)
        return found.get(trail, leaf)

    return nests.map_leaves(filled, built.rehearsal.skeleton)[0]


def _placeholder_like(value: pir.Value) -> pir.Value:
    found = pir.placeholder(pir.type_of(value))
    found.set_type(value.type())
    return found


def _ties(built: BuiltRegion) -> Iterator[list[list[int]]]:
    region = built.region
    places: dict[Size, list[int]] = {
        place_of(trail, dim): [position, dim]
        for trail, position in region.positions.items()
        for dim in range(region.values[position].ndim)
    }
    for dims in built.signature.sizes:
        yield [places.get(each[0], []) if each else [] for each in dims]


def _evidence(run: Recording, built: BuiltRegion, types: Sequence[Type]) -> list[pir.Value]:
    """Traces the region, and gives its Python the values that it read in the rehearsal.

    The analysis of rows then follows its ops, and checks what those values were read from.
    """
    region, reads, witnesses = built.region, iter(built.rehearsal.reads), []
    guards, overwrites = len(run.guards), len(run.overwrites)

    def answer(value: pir.Value, how: str) -> Any:
        wanted, outcome = next(reads, (None, None))
        if wanted != how:
            raise NoEvidence
        maker = value.get_defining_op()
        is_of_rows = how == "__bool__" and _OF_ALL_ROWS.get(maker.name()) is outcome
        witnesses.append((maker.operand_source(0) if is_of_rows else value, is_of_rows))
        return np.copy(outcome) if isinstance(outcome, np.ndarray) else outcome

    given = region.given_with([x if type(x) is not _Value else _Value(x) for x in region.values])
    run.answer, path = answer, PythonPath(also=sys.gettrace())
    try:
        with region.as_it_was(given), traced_by(path):
            result = region.call(given)
        found = nests.values_in(nests.map_leaves(lambda _, x: run.value_of(x), [result]))
    except Exception as error:
        raise NoEvidence from error
    finally:
        run.answer, refusal, run.refusal = None, run.refusal, None
    ops = pir.current_block().ops
    is_alike = [(x.dtype, x.ndim) for x in found] == [
        (pir.data_type(t.dtype), len(t.shape)) for t in types
    ]
    has_blocks = any(op.num_regions() for op in ops)
    counts = any(guard.is_count for guard in run.guards[guards:])
    if refusal or next(reads, None) or not is_alike or has_blocks or counts:
        raise NoEvidence
    if len(run.overwrites) > overwrites:  # which a view might see
        raise NoEvidence
    built.path = path.digest if witnesses or len(run.guards) > guards else None
    for witness, is_of_rows in witnesses:
        pir.ops.assign(witness).get_defining_op().set_bool_attr(BY_ROW, is_of_rows)
    copies = [pir.ops.assign(each) for each in found]
    for copy, own in zip(copies, types):
        pir.set_shape(copy, own.shape)
    return copies
