"""Runs a Layer on values in place of tensors, and checks that the graph does what the Layer does.

The Layer runs three times. With the batch's own sizes, it shows what eager code would see. With
free sizes, it gives the graph. And a second time with those, it shows what changes between calls.
"""

from __future__ import annotations

import contextlib
import traceback
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import paddle

from passes.errors import TranspileError
from passes.ir import Type
from transpiler.bindings import eager, guards, pir
from transpiler.bindings.patching import applied
from transpiler.tracing import comparing, eager_ops, nests, scalars
from transpiler.tracing.batches import ModelBatch
from transpiler.tracing.callers import users_line
from transpiler.tracing.effects import Effects, changes_of, lasting, values_within
from transpiler.tracing.python_state import PythonState, line_that_changes
from transpiler.tracing.recording import Recording
from transpiler.tracing.sizes import Guard, Shape, Sizes
from transpiler.tracing.slots import Slots
from transpiler.tracing.weights import LayerWeights

Shapes = Mapping[str, Shape]
_NOT_IN_PLACE = r"In static graph mode, \w+\(\) is the same as"
_PASS_IT_IN = (
    "Pass the value in with the batch, or keep it in a buffer and change that with Paddle's ops."
)


@dataclass
class Trace:
    main: pir.Program
    startup: pir.Program
    result: Any  # a nest with values of `main`
    state: dict[str, pir.Value]
    sublayers: dict[str, list[pir.Value]]  # the results of each
    recomputed: list[pir.Value]  # the ends of what the model asks to recompute
    declared: Shapes  # of the inputs
    guards: list[Guard]
    python: PythonState
    read_by_python: set[str]
    digest: bytes
    recording: Recording  # owns the ops that a PyLayer's context refers to
    effects: Effects = field(default_factory=Effects)
    # What the user's code reads that runs after the call: a PyLayer's backward, and an update.
    later_state: list[PythonState] = field(default_factory=list)

    def change_that_matters(self) -> str | None:
        changes = (each.change_that_matters() for each in (self.python, *self.later_state))
        return next(filter(None, changes), None)

    def first_broken(self, sizes: Sizes) -> Guard | None:
        return next((guard for guard in self.guards if not guard.holds(sizes)), None)

    def takes(self, sizes: Sizes) -> bool:
        for name, declared in self.declared.items():
            given = sizes.inputs[name]
            if len(given) != len(declared) or any(
                d not in (-1, g) for d, g in zip(declared, given)
            ):
                return False
        return self.first_broken(sizes) is None


@dataclass
class Tracer:
    model: Any
    compute: Callable[[Any], Any]  # from a batch to the result
    roots: Mapping[str, Any]  # what `compute` calls, by name
    weights: LayerWeights
    trained: Collection[int]  # the ids of the optimizer's parameters
    training: bool

    def sizes(self, batch: ModelBatch, shapes: Shapes, like: Trace) -> Sizes:
        def find_reads() -> list[Shape]:
            python = PythonState(self.roots, like.python)
            try:
                return self._fixed(batch, shapes, python).reads
            except TranspileError:
                return []  # no guard holds, and tracing anew tells why

        return Sizes(shapes, find_reads)

    def trace(self, batch: ModelBatch, shapes: Shapes, declared: Shapes) -> Trace:
        """`shapes` are those of the whole batch, and `declared` has -1 for the free sizes."""
        python = PythonState(self.roots)
        with python.discovering():
            fixed = self._fixed(batch, shapes, python)
        run = self._recording(Sizes(shapes, lambda: fixed.reads), is_free=True)
        with self._building(run, python):
            before = comparing.described(run.block.ops)
            call = self._caller(run, batch, declared)
            result = call()
            trace, digests, ops = self._first_call(run, result, declared, python)
            run.put_buffers_back()
            changes, last_op = changes_of(python) if self.training else [], run.block.back().id()
            self._check_second_call(run, call, trace, digests, python, before)
            trace.effects = lasting(changes, python, run, last_op, digests.varies)
            comparing.check_free_sizes(ops, comparing.described(fixed.block.ops))
        run.outside_the_call = lambda function: self._call_later(trace, function)
        self._check_counts(trace, batch, shapes)
        return trace

    def _recording(self, sizes: Sizes, is_free: bool = False) -> Recording:
        paths = {id(layer): path for path, layer in self.model.named_sublayers()}
        with eager.static_mode():
            return Recording(self.weights, self.trained, paths, sizes, self.training, is_free)

    def _fixed(self, batch: ModelBatch, shapes: Shapes, python: PythonState) -> Recording:
        run = self._recording(Sizes(shapes, list))
        with self._building(run, python):
            call = self._caller(run, batch, shapes)
            call()
            if drawn := python.first_draw():
                _refuse_draw(*drawn, call)
        return run

    @contextlib.contextmanager
    def _building(self, run: Recording, python: PythonState) -> Iterator[None]:
        """Leaves the model as it was."""
        with (
            eager.building(),
            guards.unmarked(),
            paddle.static.program_guard(run.main, run.startup),
        ):
            try:
                if not self.training:
                    as_eager(run, self.model.eval)  # it may be the user's, and change weights
                    run.keep_changes()
                yield
            finally:
                python.restore()

    def _caller(self, run: Recording, batch: ModelBatch, shapes: Shapes) -> Callable[[], Any]:
        inputs = {}
        for name, dtype in batch.inputs.values():
            if name in self.weights.tensors:
                raise TranspileError(
                    f"`{name}` names both an input and a weight. Pass the batch as a tuple."
                )
            inputs[name] = pir.declare(name, Type(dtype, shapes[name]))
            run.inputs[pir.identity(inputs[name])] = name

        def call() -> Any:
            run.put_buffers_back()
            run.start_call()
            given = batch.holding({name: paddle.pir.Value(value) for name, value in inputs.items()})
            result = as_eager(run, lambda: self.compute(given))
            return nests.map_leaves(lambda _, leaf: run.value_of(leaf), result)

        return call

    def _first_call(
        self, run: Recording, result: Any, declared: Shapes, python: PythonState
    ) -> tuple[Trace, comparing.Digests, comparing.Described]:
        for name in self.weights.keyed:  # the unused ones too
            run.declared(name)
        run.name_sublayers()
        ops, results = comparing.described(run.block.ops), nests.leaves(result).values()
        comparing.check_overwrites(run, ops, results)
        if hiding := [each for each in results if not pir.is_value(each) and values_within(each)]:
            raise TranspileError(
                f"The model returns a {type(hiding[0]).__name__} with tensors that cannot be taken "
                "out of it. Return them in tuples, lists, dicts or the attributes of objects."
            )
        main, mapping = pir.clone_program(run.main)
        divisors = {pir.identity(mapping.look_up(each)): by for each, by in run.quotients}
        with paddle.static.program_guard(main, run.startup):
            scalars.divide_exactly(main.global_block(), divisors)

        def cloned(nest: Any) -> list[pir.Value]:
            return [mapping.look_up(value) for value in nests.values_in(nest) if mapping.has(value)]

        digests = comparing.Digests(run)
        trace = Trace(
            main,
            run.startup.clone(),
            nests.with_values(result, cloned(result)),
            {name: mapping.look_up(value) for name, value in run.state.items()},
            {path: cloned(each) for path, each in run.results.items()},
            cloned(run.recomputed),
            declared,
            run.guards,
            python,
            run.read_by_python,
            digests.of_call(ops, results),
            run,
        )
        return trace, digests, ops

    def _check_second_call(
        self,
        run: Recording,
        call: Callable[[], Any],
        trace: Trace,
        digests: comparing.Digests,
        python: PythonState,
        before: comparing.Described,
    ) -> None:
        after_first = PythonState(self.roots, python)
        last_op, known = run.block.back().id(), digests.sources
        results = nests.leaves(call()).values()
        run.put_buffers_back()
        if change := next(after_first.changes(), None):
            _refuse_change(*change, call)
        ops = comparing.described(op for op in run.block.ops if op.id() > last_op)
        if digests.of_call([*before, *ops], results) != trace.digest:
            lines = (line for digest, line in digests.sources.items() if digest not in known)
            raise TranspileError(
                "A second call of the model computes something else here, so it depends on a "
                "clock, on random numbers that are not Paddle's, or on what the first call left "
                f"behind. A trace would freeze that. {_PASS_IT_IN}",
                next(filter(None, lines), None),
            )

    def _check_counts(self, trace: Trace, batch: ModelBatch, shapes: Shapes) -> None:
        """Python may count with a size that Paddle cannot infer, if the free ones leave it be."""
        if not (counts := [guard for guard in trace.guards if guard.is_count]):
            return
        larger = {
            name: tuple(
                2 * size if free == -1 else size for free, size in zip(declared, shapes[name])
            )
            for name, declared in trace.declared.items()
        }
        sizes = self.sizes(batch, larger, trace)
        if broken := next((guard for guard in counts if not guard.holds(sizes)), None):
            raise TranspileError(
                "This needs the number of rows as a Python int, but micro-batches have other rows "
                "than the batch. Give x.shape[0] to Paddle's ops as it is, without int(), range() "
                "or NumPy.",
                broken.source,
            )

    def _call_later(self, trace: Trace, function: Callable[[], Any]) -> Any:
        """For a PyLayer's backward, which autodiff calls. No batch gives it sizes to branch on."""
        run, before = (
            trace.recording,
            PythonState(self.roots, [trace.python, *trace.later_state][-1]),
        )
        run.is_free = False
        try:
            with before.discovering():
                result = as_eager(run, function)
            if drawn := before.first_draw():
                _refuse_draw(*drawn, lambda: as_eager(run, function))
            if change := next(before.changes(), None):
                _refuse_change(*change, lambda: as_eager(run, function))
        except TranspileError as error:
            run.refusal = error
            raise
        finally:
            before.restore()
        trace.later_state[:] = [before]  # it covers the earlier ones, and the update comes later
        return result


def as_eager(run: Recording, function: Callable[[], Any]) -> Any:
    try:
        with warnings.catch_warnings(), eager.tracing_mode(run.value_of):
            warnings.filterwarnings("error", _NOT_IN_PLACE)
            with applied(eager_ops.PATCHES, run):
                result = function()
    except Exception as error:
        if isinstance(error, TranspileError) or run.refusal:
            raise run.refusal or error from None
        free = ", with its inputs' sizes free" if run.is_free else ""
        raise TranspileError(
            f"The model fails here when it is traced{free}. If it runs in eager mode on this "
            f"batch, write this line with other ops.\n{type(error).__name__}: {error}",
            users_line(reversed(list(traceback.walk_tb(error.__traceback__)))),
        ) from error
    if run.refusal:
        raise run.refusal
    return result


def _refuse_change(slots: Slots, key: Any, call: Callable[[], Any]) -> NoReturn:
    raise TranspileError(
        f"`{slots.name(key)}` changes with each call of the model, but the model's Python runs "
        f"only while it is traced. {_PASS_IT_IN}",
        line_that_changes(slots, key, call),
    )


def _refuse_draw(slots: Slots, key: Any, call: Callable[[], Any]) -> NoReturn:
    raise TranspileError(
        f"The model draws from {slots.label}, and a trace would repeat one draw at every step. "
        "Use Paddle's random ops, such as paddle.rand, or pass the draw in with the batch.",
        line_that_changes(slots, key, call),
    )
