"""Runs a trace's eager regions during one step, and checks what the graph assumes of them.

A region that breaks its signature, or fails, gives what the graph expects in place of its result.
So all ranks come to the end of the backward pass, hear of it there, and stop before the update.
"""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import paddle

from passes.ir import Op, Type
from passes.ops.eager import REGION
from passes.sections import TASKS
from transpiler.bindings import eager, eager_access, eager_memory, tensors
from transpiler.bindings.arrays import array_dtype
from transpiler.bindings.tensors import Tensor
from transpiler.devices import accelerator
from transpiler.tracing.python_state import traced_by
from transpiler.tracing.regions import signatures
from transpiler.tracing.regions.building import BuiltRegion
from transpiler.tracing.regions.paths import PythonPath
from transpiler.tracing.regions.region import OffThePath
from transpiler.tracing.regions.rehearsal import (
    as_operand,
    as_result,
    changes_an_argument,
    stamps_of,
)
from transpiler.tracing.regions.signatures import Signature
from transpiler.tracing.regions.weights_in_use import SMALL, Loan, buffers_of
from transpiler.tracing.sizes import Number
from transpiler.tracing.weights import LayerWeights
from transpiler.training.shares import Share

_BUFFERS: weakref.WeakKeyDictionary[BuiltRegion, Any] = weakref.WeakKeyDictionary()


@dataclass
class _Tape:
    leaves: list[Any]  # the eager tensors of the op's operands
    results: list[Any]
    loan: Loan


class RegionRunner:
    def __init__(
        self, regions: Sequence[BuiltRegion], weights: LayerWeights, model: Any, trains: bool
    ) -> None:
        self.regions, self._weights, self._model, self._trains = regions, weights, model, trains
        self._tapes: dict[tuple[Any, ...], _Tape] = {}
        self.lessons: dict[str, Signature | None] = {}  # by site
        self.error: Exception | None = None
        self.ran: set[int] = set()  # the regions, by number
        self.reached: set[tuple[int, int]] = set()  # the operands of each that had a gradient

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Eager autodiff leaves its results in `.grad`, where the script may have its own."""
        own = (each for each in self._weights.tensors.values() if not each.stop_gradient)
        kept = [(each, each.grad) for each in own if self._trains and each.grad is not None]
        kept = [(each, gradient.clone()) for each, gradient in kept]
        for tensor, _ in kept:
            tensor.grad = None
        try:
            yield
        finally:
            self._tapes.clear()
            names = {name for each in self.regions for name in each.signature.weights}
            Share.overlook_changes(self._weights.tensors[name] for name in names)
            for tensor, gradient in kept:
                if eager_memory.has_data(tensor):
                    tensor.grad = gradient

    def run(
        self, op: Op, inputs: list[Tensor], results: Sequence[Type], micro_batch: int
    ) -> list[Tensor]:
        number = op.attrs["number"]
        key = number, op.stage, micro_batch if op.section in TASKS else None
        built, found = self.regions[number], list[Tensor | None]()
        with eager.dynamic_mode():
            if op.type == REGION:
                leaves = [*map(_as_eager, inputs[: len(built.region.values)])]
                tape = _Tape(leaves, [], self._loan(built, inputs[len(leaves) :]))
                shapes = _expected_shapes(built, leaves)
                self.ran.add(number)
                if self._trains and any(built.signature.learns):
                    self._tapes[key] = tape
                with self._noting_failure(built):
                    found = [] if self.error else self._forward(built, tape)
            else:
                tape = self._tapes.pop(key)
                given = [*tape.leaves, *map(self._weights.tensors.get, built.signature.weights)]
                shapes = [tuple(given[position].shape) for position in op.attrs["operands"]]
                with self._noting_failure(built):
                    found = self._backward(built, tape, op, inputs) if tape.results else []
        shapes += [type.shape for type in results[len(shapes) :]]
        found += [None] * (len(results) - len(found))
        return [_fitted(*each) for each in zip(found, results, shapes)]

    @contextlib.contextmanager
    def _noting_failure(self, built: BuiltRegion) -> Iterator[None]:
        try:
            yield
        except eager_access.Absent as absent:
            self._learn(built, replace(built.signature, weights=[absent.name], has_evidence=False))
        except OffThePath:
            self._learn(built, None)
        except Exception as error:
            self.error = self.error or error

    def _learn(self, built: BuiltRegion, seen: Signature | None) -> None:
        known = self.lessons.get(site := built.region.site, built.signature)
        self.lessons[site] = known and seen and (known.merged(seen) or (None if site else seen))

    def _loan(self, built: BuiltRegion, memory: Sequence[Tensor]) -> Loan:
        signature = built.signature
        own = {name: self._weights.tensors[name] for name in signature.weights}

        def may_be_written(name: str) -> bool:
            is_statistic = own[name].stop_gradient and own[name].size <= SMALL
            return name in signature.written or (is_statistic and not signature.has_evidence)

        if built not in _BUFFERS:
            _BUFFERS[built] = buffers_of(self._model, own)
        return Loan(own, dict(zip(own, memory)), may_be_written)

    def _forward(self, built: BuiltRegion, tape: _Tape) -> list[Tensor | None]:
        region, signature, path = built.region, built.signature, PythonPath()
        operands = [*map(as_operand, tape.leaves, region.values)]
        given, stamps = region.given_with(operands), stamps_of(operands)
        known = signatures.sizes_in(region.leaves_for(operands))
        checks_path = built.path is not None
        with region.as_it_was(given), tape.loan.watched(_BUFFERS[built]):
            with traced_by(path) if checks_path else contextlib.nullcontext():
                result, _ = as_result(region.call(given), region)
            results = signatures.tensors_in(result)
            found = [eager_memory.plain_dense(each, accelerator().place) for each in results]
        seen = Signature(
            signatures.form_of(result),
            [signatures.explained(each.shape, known, exactly=True) for each in results],
            [not each.stop_gradient for each in results],
            [],
            sorted(tape.loan.written),
            not checks_path or path.digest == built.path,
        )
        if changes_an_argument(region, operands, stamps):
            self._learn(built, None)
        elif not signature.allows(seen, self._trains):
            self._learn(built, seen)
        if seen.form != signature.form:
            return []
        tape.results = results
        return [*found, *(tape.loan.memory[name] for name in signature.written)]

    def _backward(
        self, built: BuiltRegion, tape: _Tape, op: Op, given: Sequence[Tensor]
    ) -> list[Tensor | None]:
        if self.error or self.lessons:
            return []
        seeds: dict[int, tuple[Any, Any]] = {}
        for position, dense in zip(op.attrs["results"], given):
            if not (result := tape.results[position]).stop_gradient:
                earlier = seeds.get(id(result))  # Paddle takes each tensor once
                seeds[id(result)] = (
                    result,
                    _as_eager(dense) + earlier[1] if earlier else _as_eager(dense),
                )
        signature = built.signature
        own = [*tape.leaves, *(self._weights.tensors[name] for name in signature.weights)]
        others = () if signature.has_evidence else self._weights.tensors.keys() - signature.weights
        try:
            with tape.loan.held():
                if seeds:
                    paddle.autograd.backward(*map(list, zip(*seeds.values())))
            gradients = [own[position].grad for position in op.attrs["operands"]]
            pairs = zip(op.attrs["operands"], gradients)
            self.reached.update((op.attrs["number"], n) for n, each in pairs if each is not None)
            if foreign := sorted(n for n in others if self._weights.tensors[n].grad is not None):
                self._learn(built, replace(signature, weights=foreign))
                own += [self._weights.tensors[name] for name in foreign]
            place = accelerator().place
            return [None if x is None else eager_memory.plain_dense(x, place) for x in gradients]
        finally:
            for tensor in own:
                if tensor.grad is not None:
                    tensor.grad = None


def _as_eager(dense: Tensor) -> Any:
    if dense._numel():
        return eager_memory.viewing(dense)
    return paddle.zeros(dense.shape(), tensors.DTYPE_NAMES[dense._dtype()])


def _expected_shapes(built: BuiltRegion, leaves: Sequence[Any]) -> list[tuple[int, ...]]:
    numbers = [
        x.item() if isinstance(v, Number) else x for x, v in zip(leaves, built.region.values)
    ]
    return built.signature.shapes(signatures.sizes_in(built.region.leaves_for(numbers)))


def _fitted(dense: Tensor | None, type: Type, shape: Sequence[int]) -> Tensor:
    """Zeros for one that is missing. One that the graph could not take gets another shape."""
    own = [1] * len(shape) if dense is None else dense.shape()
    wanted = [size if size >= 0 else found for size, found in zip(shape, own)]
    if dense is not None and wanted == own:
        return dense
    array = np.zeros(1, array_dtype(type.dtype)) if dense is None else tensors.to_array(dense)
    return tensors.from_array(np.resize(array, wanted), accelerator().place)
