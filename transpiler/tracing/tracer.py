"""Runs a Layer on values in place of tensors, and checks that the graph does what the Layer does.

The Layer runs three times. With the batch's own sizes, it shows what eager code would see. With
free sizes, it gives the graph. And a second time with those, it shows what changes between calls.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import paddle

from passes import progress
from passes.errors import TranspileError
from passes.garbage import without_cycle_collection
from passes.ir import Type
from transpiler.bindings import eager, guards, pir
from transpiler.bindings.patching import applied
from transpiler.tracing import comparing, decisions, eager_ops, experts, narrow_ops, nests, scalars
from transpiler.tracing.batches import ModelBatch
from transpiler.tracing.decisions import FeedGuard
from transpiler.tracing.effects import Effects, changes_of, lasting, values_within
from transpiler.tracing.python_state import PythonState, line_that_changes, traced_by
from transpiler.tracing.recording import Recording, refuse_to_read
from transpiler.tracing.regions.building import BuiltRegion
from transpiler.tracing.regions.choices import Choices, TooLarge
from transpiler.tracing.regions.fallback import Again, Fallback
from transpiler.tracing.regions.hand_over import hides_values
from transpiler.tracing.regions.lines import WatchedLines
from transpiler.tracing.regions.plan import RegionPlan
from transpiler.tracing.routing import Routing
from transpiler.tracing.sizes import Guard, Reads, Shape, Sizes
from transpiler.tracing.slots import Slots, Variable
from transpiler.tracing.untraceable import Untraceable
from transpiler.tracing.weights import LayerWeights

Shapes = Mapping[str, Shape]
_MOST_RUNS = 200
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
    sides: Collection[str]  # those of them that were found to have no rows
    guards: list[Guard]
    feed_guards: list[FeedGuard]
    regions: Sequence[BuiltRegion]
    choices: Choices
    python: PythonState
    read_by_python: Mapping[str, str | None]
    digest: bytes
    recording: Recording  # owns the ops that a PyLayer's context refers to
    effects: Effects = field(default_factory=Effects)
    # What the user's code reads that runs after the call: a PyLayer's backward, and an update.
    later_state: list[PythonState] = field(default_factory=list)
    # For a weight that has no gradient unless an expert gets tokens: how to tell whether one did.
    spared: Mapping[str, Sequence[experts.Sign]] = field(default_factory=dict)

    def fuse_experts(self, evidence: experts.Evidence, plan: RegionPlan) -> None:
        if not evidence.has_experts:
            return
        self.result, self.spared, erased = experts.fused(self.main, self.result, evidence, plan)
        for values in (*self.sublayers.values(), self.recomputed):
            values[:] = [each for each in values if pir.identity(each) not in erased]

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
    plan: RegionPlan
    amp_dtype: str | None = None
    hooked: Mapping[str, str | None] = field(default_factory=dict)

    def sizes(self, batch: ModelBatch, shapes: Shapes, like: Trace) -> Sizes:
        def find_reads() -> Reads:
            python, earlier = PythonState(self.roots, like.python), like.recording.sizes.earlier
            run = self._recording(Sizes(shapes, Reads, earlier))
            try:
                self._fixed(run, batch, python, like.choices, may_choose=False)
            except (TranspileError, Again, decisions.NeedsInputs):
                return Reads()  # no guard holds, and tracing anew tells why
            return run.reads

        return Sizes(shapes, find_reads)

    @without_cycle_collection()
    @progress.doing("tracing")
    def trace(
        self, batch: ModelBatch, sizes: Sizes, few: Shapes | None, declared: Shapes, is_last: bool
    ) -> Trace:
        """`sizes` are those of the whole batch, and `declared` has -1 for the free ones.

        `few` are those of a batch with few rows, if there can be one.
        Unless it `is_last`, it makes no region for what fewer free sizes might mend.
        """
        python = PythonState(self.roots)
        choices = Choices(self.plan, self.model, self.roots, python)
        choices.may_shrink, surveys = few is not None, False
        for _ in range(_MOST_RUNS):
            fixed, is_free = self._recording(sizes), False
            try:
                if few and surveys:
                    self._survey(batch, replace(sizes, inputs=few), python, choices)
                result = self._fixed(fixed, batch, python, choices, may_choose=True)
                choices.add_idle_weights(fixed)
                again = functools.partial(self._with_idle_experts, batch, sizes, python, choices)
                evidence = experts.evidence_in(fixed, result, again)
                is_free = True
                trace = self._free(fixed, batch, declared, python, choices)
                trace.fuse_experts(evidence, self.plan)
                choices.rehearser.free_noise()
                return trace
            except TooLarge:
                choices.may_shrink, surveys = False, True
            except experts.NotRouting as doubt:
                self.plan.not_routing |= doubt.lines
            except Again:
                pass
            except Untraceable as error:
                if (is_free and not is_last) or not self.plan.mend(error):
                    raise
            gc.collect(0)  # the failed attempt, and nothing that was there before it
        raise TranspileError(
            f"The model has been traced {_MOST_RUNS} times, and each time needs another eager "
            "region. List the sublayers that hold them in `eager`."
        )

    def _survey(
        self, batch: ModelBatch, sizes: Sizes, python: PythonState, choices: Choices
    ) -> None:
        """Finds regions with few rows. What is known of them holds for any number."""
        try:
            self._fixed(self._recording(sizes), batch, python, choices, may_choose=True)
        except Untraceable:
            raise
        except TranspileError:  # the model may need more rows
            choices.forget_failures()

    def _fixed(
        self,
        run: Recording,
        batch: ModelBatch,
        python: PythonState,
        choices: Choices,
        may_choose: bool,
    ) -> Any:
        with self._building(run, python, choices):
            call = _Caller(self, run, batch, run.sizes.inputs, choices, may_choose)
            result = call(python.discovering if may_choose else traced_by)
            if drawn := python.first_draw():
                _refuse_draw(*drawn, call)
        return result

    def _with_idle_experts(
        self,
        batch: ModelBatch,
        sizes: Sizes,
        python: PythonState,
        choices: Choices,
        idle: Collection[tuple[str | None, int]],
    ) -> tuple[Recording, Any] | None:
        run = self._recording(sizes)
        run.routing.idle = idle
        try:
            return run, self._fixed(run, batch, python, choices, may_choose=False)
        except (TranspileError, Again):
            return None

    def _free(
        self,
        fixed: Recording,
        batch: ModelBatch,
        declared: Shapes,
        python: PythonState,
        choices: Choices,
    ) -> Trace:
        sizes = replace(fixed.sizes, find_reads=lambda: fixed.reads, earlier=fixed.reads.decisions)
        run = self._recording(sizes, is_free=True)
        with self._building(run, python, choices):
            before = comparing.described(run.block.ops)
            call = _Caller(self, run, batch, declared, choices, may_choose=False)
            result = call()
            trace, digests, ops = self._first_call(call, result, declared, python)
            run.put_buffers_back()
            python.ignored = {label for each in trace.regions for label in each.rehearsal.changed}
            _check_stashes(trace, call)
            changes, last_op = changes_of(python) if self.training else [], run.last_op
            self._check_second_call(run, call, trace, digests, python, before)
            trace.effects = lasting(changes, python, run, last_op, digests.varies)
            faults = list(comparing.free_size_faults(ops, comparing.described(fixed.block.ops)))
        run.outside_the_call = lambda function: self._call_later(trace, function)
        if faults := [*faults, *self._count_faults(trace, batch, fixed.sizes.inputs)]:
            faults[0].others = faults[1:]
            raise faults[0]
        return trace

    def _recording(self, sizes: Sizes, is_free: bool = False) -> Recording:
        paths = {id(layer): path for path, layer in self.model.named_sublayers()}
        with eager.static_mode():
            run = Recording(self.weights, self.trained, paths, sizes, self.training, is_free)
        run.decide, run.hooked, run.amp_dtype = decisions.decide, self.hooked, self.amp_dtype
        run.routing = Routing(self.plan.not_routing)
        return run

    @contextlib.contextmanager
    def _building(self, run: Recording, python: PythonState, choices: Choices) -> Iterator[None]:
        """Leaves the model as it was."""
        with (
            eager.building(),
            guards.unmarked(),
            paddle.static.program_guard(run.main, run.startup),
        ):
            try:
                if not self.training:
                    with python.discovering():
                        as_eager(run, self.model.eval)  # it may be the user's, and change weights
                    run.keep_changes()
                    if self.plan.is_needed:
                        choices.note_modes()
                yield
            finally:
                python.restore()

    def _first_call(
        self, call: _Caller, result: Any, declared: Shapes, python: PythonState
    ) -> tuple[Trace, comparing.Digests, comparing.Described]:
        run = call.run
        for name in self.weights.keyed:  # the unused ones too
            run.declared(name)
        run.name_sublayers()
        ops, results = comparing.described(run.block.ops), nests.leaves(result).values()
        comparing.check_overwrites(run, ops, results)
        if hiding := [each for each in results if hides_values(each)]:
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
            call.batch.sides,
            run.guards,
            run.feed_guards,
            call.regions,
            call.choices,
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
        last_op, known = run.last_op, digests.sources
        results = nests.leaves(call()).values()
        run.put_buffers_back()
        for change in after_first.lasting_changes():
            if Variable.of(*change).label not in python.ignored:
                _refuse_change(*change, call)
        ops = comparing.described(op for op in run.block.ops if op.id() > last_op)
        if digests.of_call([*before, *ops], results) != trace.digest:
            lines = (line for digest, line in digests.sources.items() if digest not in known)
            raise Untraceable(
                "A second call of the model computes something else here, so it depends on a "
                "clock, on random numbers that are not Paddle's, or on what the first call left "
                "behind",
                next(filter(None, lines), None),
                _PASS_IT_IN,
            )

    def _count_faults(
        self, trace: Trace, batch: ModelBatch, shapes: Shapes
    ) -> Iterator[Untraceable]:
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
        for broken in (guard for guard in counts if not guard.holds(sizes)):
            yield Untraceable(
                "This needs the number of rows as a Python int, but micro-batches have other rows "
                "than the batch",
                broken.source,
                "Give x.shape[0] to Paddle's ops as it is, without int(), range() or NumPy.",
            )

    def _call_later(self, trace: Trace, function: Callable[[], Any]) -> Any:
        """For a PyLayer's backward, which autodiff calls. No batch gives it sizes to branch on."""
        run, before = (
            trace.recording,
            PythonState(self.roots, [trace.python, *trace.later_state][-1]),
        )
        run.is_free, run.decide = False, refuse_to_read

        def again(watching: Callable[[Any], Any]) -> None:
            with watching(None):
                as_eager(run, function)

        try:
            with before.discovering():
                result = as_eager(run, function)
            if drawn := before.first_draw():
                _refuse_draw(*drawn, again)
            if change := next(before.changes(), None):
                _refuse_change(*change, again)
        except TranspileError as error:
            run.refusal = error
            raise
        finally:
            before.restore()
        trace.later_state[:] = [before]  # it covers the earlier ones, and the update comes later
        return result


class _Caller:
    """Calls the model on one recording's inputs, any number of times."""

    def __init__(
        self,
        tracer: Tracer,
        run: Recording,
        batch: ModelBatch,
        shapes: Shapes,
        choices: Choices,
        may_choose: bool,
    ) -> None:
        self.run, self.batch, self.choices, self._may_choose = run, batch, choices, may_choose
        self._compute, self._inputs = tracer.compute, {}
        self.regions: Sequence[BuiltRegion] = ()  # of the latest call
        for name, dtype in batch.inputs.values():
            if name in run.weights.tensors:
                raise TranspileError(
                    f"`{name}` names both an input and a weight. Pass the batch as a tuple."
                )
            self._inputs[name] = pir.declare(name, run.traced(Type(dtype, shapes[name])))
            run.inputs[pir.identity(self._inputs[name])] = name

    def __call__(self, watching: Callable[[Any], Any] | None = None) -> Any:
        """`watching` sets a function for `sys.settrace`, for the length of a block."""
        run, plan = self.run, self.choices.plan
        run.put_buffers_back()
        run.start_call()
        run.routing = Routing(plan.not_routing, run.routing.idle)
        given = self.batch.holding({n: paddle.pir.Value(x) for n, x in self._inputs.items()})
        if not plan.is_needed:
            with watching(None) if watching else contextlib.nullcontext():
                result = as_eager(run, lambda: self._compute(given))
        else:
            fallback = Fallback(run, self.choices, self._may_choose and plan.is_allowed)
            try:
                with (watching or traced_by)(WatchedLines(fallback)):
                    result = as_eager(run, lambda: fallback.call_model(self._compute, given))
            finally:
                if fallback.is_spoilt:
                    raise Again
            self.regions = fallback.regions
        return nests.map_leaves(lambda _, leaf: run.value_of(leaf), result)


def as_eager(run: Recording, function: Callable[[], Any]) -> Any:
    try:
        with warnings.catch_warnings(), eager.tracing_mode(run.value_of):
            warnings.filterwarnings("error", _NOT_IN_PLACE)
            with applied((*eager_ops.PATCHES, *narrow_ops.PATCHES), run) as run.lifted:
                result = function()
    except Exception as error:
        refusal = run.refusal_for(error)
        raise refusal from refusal.__cause__
    finally:
        run.lifted = contextlib.nullcontext
    if run.refusal:
        raise run.refusal
    return result


def _check_stashes(trace: Trace, call: _Caller) -> None:
    """A region would not find what traced code has kept for it from the step before."""
    for label, variable in trace.python.changed_variables().items() if trace.regions else ():
        readers = (each for each in trace.regions if variable.name in each.rehearsal.names.loaded)
        is_missed = any(label not in each.region.labels for each in readers)
        if is_missed and label not in trace.python.ignored and values_within(variable.get()):
            _refuse_change(variable.slots, variable.key, call)


def _refuse_change(slots: Slots, key: Any, call: Callable[..., Any]) -> NoReturn:
    variable = Variable.of(slots, key)
    error = Untraceable(
        f"`{variable.label}` changes with each call of the model",
        line_that_changes(slots, call),
        f"The model's Python runs only while it is traced. {_PASS_IT_IN}",
    )
    error.variable = variable
    raise error if slots.write else TranspileError(str(error))


def _refuse_draw(slots: Slots, key: Any, call: Callable[..., Any]) -> NoReturn:
    error = Untraceable(
        f"The model draws from {slots.label}, and a trace would repeat one draw at every step",
        line_that_changes(slots, call),
        "Use Paddle's random ops, such as paddle.rand, or pass the draw in with the batch.",
    )
    raise error if slots.write else TranspileError(str(error))  # tracing has used some of it up
