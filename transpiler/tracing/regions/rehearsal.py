"""Runs a region once on samples, to see what it takes, gives and changes. It leaves no mark."""

import contextlib
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle

from passes.ir import Type
from transpiler.bindings import eager, eager_memory, pir, tensors
from transpiler.bindings.patching import applied
from transpiler.bindings.tensors import Tensor
from transpiler.devices import accelerator
from transpiler.tracing import nests
from transpiler.tracing.code_names import CodeNames
from transpiler.tracing.python_state import PythonState
from transpiler.tracing.recording import VIEWS, Recording
from transpiler.tracing.regions import signatures, watching
from transpiler.tracing.regions.region import EagerRegion
from transpiler.tracing.regions.samples import noise
from transpiler.tracing.regions.signatures import Signature
from transpiler.tracing.regions.watching import Unfit, Watch
from transpiler.tracing.regions.weights_in_use import SMALL, Loan, buffers_of
from transpiler.tracing.sizes import Number
from transpiler.tracing.slots import Variable, same

_ARGUMENTS = "arguments"  # the label of a region's own, among Python's state


class Withheld(str):
    """The class of an object that a region returns and a graph cannot hold, such as a cache."""


@dataclass
class Rehearsal:
    signature: Signature
    skeleton: Any  # its result in a list, with None for each tensor
    dtypes: dict[nests.Trail, str]  # of those tensors
    arrays: dict[nests.Trail, np.ndarray]  # the contents of those that noise would not stand for
    numbers: Collection[nests.Trail]  # those that stand for Python's numbers
    names: CodeNames  # that its code reads
    changed: dict[str, Variable]  # by label
    volatile: dict[str, Variable]  # those of them that it changes after the part that was traced
    reads: list[tuple[str, Any]]  # how its Python has read a tensor, and what it got


class Rehearser:
    def __init__(self, model: Any, roots: Mapping[str, Any]) -> None:
        self._model, self._roots = model, roots
        self._noise: dict[Type, Tensor] = {}

    def rehearse(
        self, region: EagerRegion, run: Recording, arrays: Sequence[np.ndarray], watch: Watch
    ) -> Rehearsal:
        """In dynamic mode. Large weights are noise, unless it is exact and this rank has them."""
        operands = [as_operand(paddle.to_tensor(a), x) for a, x in zip(arrays, region.values)]
        given, stamps, at_break = region.given_with(operands), stamps_of(operands), {}
        known = signatures.sizes_in(region.leaves_for(operands))
        with region.as_it_was(given), _leaving_generators(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            python = PythonState({**self._roots, _ARGUMENTS: [given["args"], given["kwargs"]]})
            own = _tensors_around(python, run, operands)
            memory = self._memory_for(own, watch.is_exact)
            loan = Loan(own, memory, lambda name: watch.is_exact or own[name].size <= SMALL)

            def note_changes() -> None:
                at_break.update({n: each.get() for n, each in python.changed_variables().items()})

            try:
                with loan.watched(buffers_of(self._model, own)):
                    with applied(watching.PATCHES, watch), python.discovering():
                        result = region.call(given, note_changes)
                    result, numbers = as_result(result, region)
                    leaves = nests.leaves([result]).items()
                    found = {at: x for at, x in leaves if isinstance(x, paddle.Tensor)}
                    kept = {
                        at: x.numpy()
                        for at, x in found.items()
                        if x.size <= SMALL or not x.is_floating_point()
                    }
                changed = python.changed_variables()
                volatile = {
                    label: each
                    for label, each in changed.items()
                    if label not in at_break or not same(at_break[label], each.get())
                }
            finally:
                python.restore()
        _check(region, watch, operands, stamps, changed)
        changed, volatile = (
            {label: each for label, each in some.items() if not label.startswith(_ARGUMENTS)}
            for some in (changed, volatile)
        )
        weights, written = _weights_among(own, watch, loan, run)
        signature = Signature(
            signatures.form_of(result),
            [signatures.explained(each.shape, known) for each in found.values()],
            [not each.stop_gradient for each in found.values()],
            weights,
            written,
            not (volatile or written or watch.hooked or watch.differentiates),
        )
        skeleton = nests.map_leaves(lambda trail, x: None if trail in found else x, [result])
        dtypes = {trail: pir.dtype_name(each.dtype) for trail, each in found.items()}
        return Rehearsal(
            signature, skeleton, dtypes, kept, numbers, python.names, changed, volatile, watch.reads
        )

    def free_noise(self) -> None:
        self._noise.clear()

    def _memory_for(self, own: Mapping[str, Any], is_exact: bool) -> dict[str, Tensor]:
        """All the noise of one dtype is one buffer, so a model of any size fits."""
        place, memory, types = accelerator().place, {}, {}
        for name, tensor in own.items():
            is_kept = is_exact or tensor.size <= SMALL or not eager.is_parameter(tensor)
            if is_kept and eager_memory.has_data(tensor):
                memory[name] = eager_memory.plain_dense(tensor, place)
            else:
                types[name] = Type(pir.dtype_name(tensor.dtype), tuple(tensor.shape))
        for dtype in {each.dtype for each in types.values()}:
            flat = Type(dtype, (max(each.size for each in types.values() if each.dtype == dtype),))
            if flat not in self._noise:
                self._noise[flat] = tensors.from_array(noise(flat, scale=0.05), place)
            for name, type in types.items():
                if type.dtype == dtype and len(type.shape) > 1:
                    memory[name] = tensors.view(self._noise[flat], 0, type.shape)
                elif type.dtype == dtype:  # such as a variance
                    memory[name] = tensors.from_array(noise(type, is_positive=True), place)
        return memory


def as_operand(leaf: Any, value: pir.Value) -> Any:
    """A copy of a tensor, which the region may change, or the number that it stands for."""
    if isinstance(value, Number):
        return leaf.item()
    leaf.stop_gradient = value.stop_gradient or not pir.type_of(value).is_float
    with paddle.enable_grad():
        return leaf.clone()


def as_result(result: Any, region: EagerRegion) -> tuple[Any, set[nests.Trail]]:
    """With tensors for the numbers that may vary, and where in `[result]` those are.

    A Layer's integers are mostly sizes, which the code after it needs as they are. Nothing is
    traced after the whole call, so its arrays can travel as tensors too.
    """
    numbers = set()

    def as_tensor(trail: nests.Trail, leaf: Any) -> Any:
        is_number = type(leaf) is float or (type(leaf) in (int, bool) and not region.is_layer)
        if is_number and region.site:
            numbers.add(trail)
        if is_number or (not region.site and isinstance(leaf, np.ndarray | np.number)):
            return paddle.to_tensor(np.asarray(leaf))
        is_constant = isinstance(leaf, str | int | None) or not region.site
        return (
            leaf
            if is_constant or isinstance(leaf, paddle.Tensor)
            else Withheld(type(leaf).__name__)
        )

    return nests.map_leaves(as_tensor, [result])[0], numbers


def stamps_of(operands: Sequence[Any]) -> list[Any]:
    return [isinstance(each, paddle.Tensor) and eager_memory.stamp(each) for each in operands]


def changes_an_argument(region: EagerRegion, operands: Sequence[Any], before: list[Any]) -> bool:
    """Its caller would not see that."""
    pairs = list(zip(before, stamps_of(operands)))
    return bool(region.site) and any(old != new for old, new in region.arguments(pairs))


def _check(
    region: EagerRegion,
    watch: Watch,
    operands: Sequence[Any],
    stamps: list[Any],
    changed: Mapping[str, Variable],
) -> None:
    is_whole = not region.site and not region.given["handed"]
    if stuck := [each for each in changed.values() if not each.slots.write]:
        raise Unfit(f"It changes {stuck[0].label}, which cannot be put back after a trial.")
    if watch.differentiates and not is_whole:
        raise Unfit("It takes gradients, which do not pass into the graph.")
    if changes_an_argument(region, operands, stamps):
        raise Unfit("It changes an argument in place.")
    for value, old, new in zip(region.values, stamps, stamps_of(operands)):
        if old != new and region.given["handed"] and value.get_defining_op().name() in VIEWS:
            raise Unfit("It changes a view that the graph has made.")
    if region.site and any(label.startswith(_ARGUMENTS) for label in changed):
        raise Unfit("It changes an argument.")
    for tensor in watch.hooked:
        position = next((n for n, each in enumerate(operands) if each is tensor), None)
        is_shared = position is None or not region.values[position].use_empty()
        is_given = any(each is tensor for each in region.arguments(operands))
        if (region.site and is_given) or (is_shared and region.given["handed"]):
            raise Unfit("Its hook would not see all of a gradient.")


def _tensors_around(python: PythonState, run: Recording, operands: Sequence[Any]) -> dict[str, Any]:
    """All that the region may use. One that the trace has no name for goes by its id."""
    found = {run.weights.known_name(each) or f"{id(each)}": each for each in python.tensors()}
    found |= run.weights.tensors
    given = set(map(id, operands))
    return {
        name: each
        for name, each in found.items()
        if id(each) not in given and each.is_dense() and each.size
        if eager_memory.has_data(each) or eager.is_parameter(each) or eager_memory.absence_of(each)
    }


def _weights_among(
    own: Mapping[str, Any], watch: Watch, loan: Loan, run: Recording
) -> tuple[list[str], list[str]]:
    """Those that must be operands, and those of them that it writes. Any rank has the others."""
    weights, written = set(), set()
    for label, tensor in own.items():
        is_graphs = label in run.weights.keyed or label in run.state
        is_held = not is_graphs and eager_memory.has_data(tensor)
        if label in loan.written:
            written.add(run.weights.name_of(tensor))
        elif id(tensor) in watch.used and not is_held:
            weights.add(run.weights.name_of(tensor))
    return sorted(weights | written), sorted(written)


@contextlib.contextmanager
def _leaving_generators() -> Iterator[None]:
    before = accelerator().get_rng_state()
    try:
        yield
    finally:
        accelerator().set_rng_state(before)
