"""The traces of a Layer. A call gets one that holds for its batch and for the model as it is."""

from __future__ import annotations

import difflib
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any

from passes.analysis.dataflow import forward_ops
from passes.errors import FeedError, TranspileError
from passes.planner.saved import allows_fused_experts
from passes.sections import StrEnum
from passes.settings import Settings
from transpiler.bindings import eager, pir
from transpiler.runtime.metrics import Metrics
from transpiler.runtime.pipeline import Pipeline
from transpiler.tracing import nests, optimizers
from transpiler.tracing.batches import ModelBatch
from transpiler.tracing.importing import checked_loss, loss_in
from transpiler.tracing.regions.plan import RegionPlan
from transpiler.tracing.sizes import Sizes
from transpiler.tracing.slots import same
from transpiler.tracing.tracer import Trace, Tracer
from transpiler.tracing.updates import OnlyGradients
from transpiler.tracing.weights import LayerWeights
from transpiler.training.region_steps import Signs
from transpiler.training.shapes import Free, GlobalBatch
from transpiler.training.shares import Share

_MOST_KEPT = 8  # for each call
_LOG = logging.getLogger("transpiler")


class TrainerCall(StrEnum):
    STEP = "step"
    EVALUATE = "evaluate"
    PREDICT = "predict"


@dataclass
class Traced:
    trace: Trace
    form: Any  # of the batch
    constants: Any  # the optimizers' settings, and the tensors that Python has read
    shapes: list[Any]  # those that it is known to hold for
    pipeline: Pipeline | None = None
    fetches: Sequence[str] = ()  # the pipeline's names for the values in the trace's result
    metrics: Metrics | None = None  # for training
    signs: Signs = field(default_factory=dict)  # for the weights that an idle expert leaves alone

    def compiled_as(self, pipeline: Pipeline) -> None:
        values = nests.values_in(self.trace.result)
        self.pipeline = pipeline
        self.fetches = [pipeline.imported.name_of(value, "The result") for value in values]
        self.signs = {
            name: [(pipeline.imported.name_of(x.value, "A route"), x.number) for x in signs]
            for name, signs in self.trace.spared.items()
            if name in pipeline.program.gradients
        }
        if pipeline.program.gradients and isinstance(self.trace.result, tuple):
            _, named = nests.with_values(self.trace.result, self.fetches)
            self.metrics = Metrics(named, pipeline.imported, pipeline.compiled)

    def suits(self, with_gradients: Set[str]) -> bool:
        """Whether, of the parameters that it does not use, it updates just these."""
        if self.pipeline is None:
            return False
        imported = self.pipeline.imported
        learning = imported.graph.gradients.keys() - imported.idle
        return not learning or with_gradients - learning == imported.idle


class LayerPrograms:
    def __init__(
        self,
        model: Any,
        eager_optimizers: Sequence[Any],
        loss: Callable[[Any, Any], Any] | None,
        settings: Settings,
        cuts: Sequence[str] = (),
    ) -> None:
        self.model, self.optimizers, self.loss = model, eager_optimizers, loss
        self.settings = replace(settings, fetches_all_rows=True)
        self.own_steps: list[Any] = []  # the optimizers whose updates are not in the graph
        for each in filter(optimizers.has_own_step, eager_optimizers):
            self.leave_to_itself(each)
        self.weights = LayerWeights(model, self._trained)
        self.weights.check()
        self._traced: dict[TrainerCall, list[Traced]] = defaultdict(list)
        self.stages: dict[str, int] = {}  # the first on which each weight was last read in training
        self._free: Free = set()
        self._by_size = 0  # how many traces have had to fix a size that varies
        self._counts: Counter[TrainerCall] = Counter()
        forced = _checked_paths(model, settings.eager)
        named = [each for each in (*cuts, *settings.checkpoints) if isinstance(each, str)]
        fuses = allows_fused_experts(settings.plan)
        self.plans = {
            call: RegionPlan(
                forced, settings.eager is not False, bool(forced), fuses_experts=fuses, named=named
            )
            for call in TrainerCall
        }

    def for_batch(self, call: TrainerCall, batch: GlobalBatch) -> Traced:
        """Its pipeline is None unless an equal trace has been compiled."""
        tracer = self._tracer(call, batch.own)
        known, cause = self._traced[call], "its batch is new"
        with_gradients = self.with_gradients() if call is TrainerCall.STEP else set()
        suitable = [each for each in known if each.suits(with_gradients)]
        for traced in reversed(suitable):
            if not same(traced.form, batch.own.form):
                continue
            if changed := traced.trace.change_that_matters():
                cause = f"`{changed}` has changed"
            elif traced.constants != self._constants(call, traced.trace):
                cause = "a setting of the optimizer, or a tensor that Python reads, has changed"
            elif _holds(traced, tracer, batch):
                return traced
        self.weights.refresh()
        if call is TrainerCall.STEP:
            tracer.hooked = self.weights.hooked()
        trace = self._trace(tracer, batch, [each.shapes[0] for each in known])
        while tracer.plan.note_decisions((each.line, each.outcome) for each in trace.feed_guards):
            trace = self._trace(tracer, batch, [each.shapes[0] for each in known])
        new = Traced(trace, batch.own.form, self._constants(call, trace), list(batch.shapes))
        # The digest does not cover the user's code that runs later, such as a PyLayer's backward.
        comparable = (each for each in suitable if not each.trace.later_state)
        if equal := next((each for each in comparable if _key(each) == _key(new)), None):
            new.pipeline, new.fetches, new.metrics = equal.pipeline, equal.fetches, equal.metrics
            new.signs = equal.signs
        self._counts[call] += 1
        if self._counts[call] == _MOST_KEPT:
            _LOG.warning(
                f"trainer.{call} has traced the model {_MOST_KEPT} times, this time because "
                f"{cause}. That is right, but slow. Pass what changes in with the batch."
            )
        return new

    def leave_to_itself(self, optimizer: Any) -> None:
        """Its own `step` is to be called, after the graph has made the gradients."""
        kind, settings = type(optimizer).__name__, self.settings
        if settings.eager is False or settings.localsgd:
            option = "localsgd" if settings.localsgd else "eager=False"
            raise TranspileError(
                f"Only {kind}'s own `step` can update as it does, and that runs eagerly, after the "
                f"graph. Leave out {option}, or use another optimizer."
            )
        if settings.sharding or settings.expert_degree > 1:
            _LOG.warning(f"{kind} keeps its state in Python, so each replica has all of it.")
            self.settings = settings.without_sharding()
        self.own_steps.append(optimizer)

    def for_graph(self) -> list[Any]:
        return [OnlyGradients(each) if each in self.own_steps else each for each in self.optimizers]

    def forget_regions(self, call: TrainerCall) -> None:
        """For when their plan has learnt something."""
        self._traced[call] = [each for each in self._traced[call] if not each.trace.regions]

    def keep(self, call: TrainerCall, traced: Traced) -> None:
        others = [each for each in self._traced[call] if each is not traced]
        is_new = len(others) == len(self._traced[call])
        self._traced[call] = [*others, traced][-_MOST_KEPT:]
        if is_new:
            self._forget_unused_constants()
        if is_new and call is TrainerCall.STEP and traced.pipeline:
            placed = traced.pipeline.compiled.plan.placed
            for op in reversed(forward_ops(placed)):
                self.stages.update(
                    {name: op.stage or 0 for name in op.inputs if name in placed.state}
                )

    def with_gradients(self) -> set[str]:
        """`clear_grad` leaves zeros, so an optimizer goes on with all that has had a gradient."""
        learning = (each for each in self._trained() if not each.stop_gradient)
        return {self.weights.name_of(each) for each in learning if Share.has_gradient_for(each)}

    def _forget_unused_constants(self) -> None:
        traces = [each.trace for kept in self._traced.values() for each in kept]
        used = {name for each in traces for name in (*each.state, *each.read_by_python)}
        placed = {name for name, each in self.weights.tensors.items() if Share.is_trainers(each)}
        self.weights.forget_all_but(used | placed)

    def _trace(self, tracer: Tracer, batch: GlobalBatch, earlier: Sequence[Any]) -> Trace:
        """A size is fixed until it is seen to vary, and also if the model's code needs it fixed."""
        needed = batch.differing()
        free = self._free | batch.differing(earlier)
        sizes = Sizes(batch.shapes[0], arrays=batch.arrays, own=batch.own.arrays)
        # A trace for each size beats a region, until there are more sizes than are kept.
        is_thrashing = self._by_size >= _MOST_KEPT and tracer.plan.is_allowed
        is_last = batch.declared(free) == batch.declared(needed)
        try:
            trace = tracer.trace(
                batch.own, sizes, batch.few_rows(), batch.declared(free), is_last or is_thrashing
            )
            if trace.effects.follow_sizes and not is_last:
                raise TranspileError("what it keeps from one call for the next")
            self._free = free
        except TranspileError as error:
            if is_last:
                raise
            self._by_size += 1
            _LOG.info(f"The model is traced for each size of its inputs, because of {error}")
            trace = tracer.trace(batch.own, sizes, batch.few_rows(), batch.declared(needed), True)
        numbers = [each for each in trace.feed_guards if each.how != "__bool__"]
        if numbers and len(batch.shapes) > 1:
            raise FeedError(
                "This takes a number from the whole batch, but the replicas' batches differ in "
                "length. Pad them to the same size.",
                numbers[0].line,
            )
        for shapes in batch.shapes[1:]:
            if broken := trace.first_broken(tracer.sizes(batch.own, shapes, trace)):
                raise FeedError(
                    "This depends on a size that differs between the replicas, which must run one "
                    "program. Pad their batches to the same size.",
                    broken.source,
                )
        return trace

    def _trained(self) -> list[Any]:
        return [p for each in self.optimizers for p in optimizers.parameters_of(each)]

    def _tracer(self, call: TrainerCall, given: ModelBatch) -> Tracer:
        def result(batch: Any) -> Any:
            return self.model(*batch) if isinstance(batch, list | tuple) else self.model(**batch)

        def loss(batch: Any) -> Any:
            found = self.loss(self.model, batch) if self.loss else loss_in(result(batch))
            return checked_loss(found)

        compute = result if call is TrainerCall.PREDICT else loss
        roots = {"model": self.model, "loss": self.loss, "batch": given.nest}
        trained = set(map(id, self._trained()))
        trains, plan = call is TrainerCall.STEP, self.plans[call]
        if not trains and not self._counts[call]:
            plan.start_from(self.plans[TrainerCall.STEP])
        dtype = self.settings.amp_configs.dtype if self.settings.amp else None
        return Tracer(self.model, compute, roots, self.weights, trained, trains, plan, dtype)

    def _constants(self, call: TrainerCall, trace: Trace) -> Any:
        read = (self.weights.tensors[name] for name in sorted(trace.read_by_python))
        settings = [
            optimizers.learning_of(each) if each in self.own_steps else optimizers.settings_of(each)
            for each in self.optimizers
            if call is TrainerCall.STEP
        ]
        return self.weights.renamings, settings, [eager.fingerprint(tensor) for tensor in read]


def _holds(traced: Traced, tracer: Tracer, batch: GlobalBatch) -> bool:
    for shapes in batch.shapes:
        if shapes not in traced.shapes:
            if not traced.trace.takes(tracer.sizes(batch.own, shapes, traced.trace)):
                return False
            traced.shapes.append(shapes)
    for guard in traced.trace.feed_guards:
        is_known = all(name in batch.arrays for name in guard.inputs)
        is_valid = guard.how == "__bool__" or len(batch.shapes) == 1
        if not (is_known and is_valid and guard.holds(batch.arrays, batch.shapes[0])):
            return False
    return True


def _checked_paths(model: Any, given: Sequence[str] | bool) -> Sequence[str]:
    paths = dict(model.named_sublayers())
    for path in () if isinstance(given, bool) else given:
        if path not in paths:
            near = ", ".join(difflib.get_close_matches(path, paths, cutoff=0) or ["none"])
            raise TranspileError(
                f"eager has {path!r}, which is not the path of a sublayer. The nearest are: {near}."
            )
    return () if isinstance(given, bool) else given


def _key(traced: Traced) -> Any:
    result = traced.trace.result if traced.constants[1] else None  # which has a step's metrics
    numbers = {at: not pir.is_value(x) and x for at, x in nests.leaves(result).items()}
    return (
        traced.trace.digest,
        traced.trace.declared,
        traced.form[:2],
        traced.constants[1:],
        numbers,
    )
