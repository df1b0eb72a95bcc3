"""The traces of a Layer. A call gets one that holds for its batch and for the model as it is."""

from __future__ import annotations

import logging
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from passes.errors import FeedError, TranspileError, TranspileWarning
from passes.sections import StrEnum
from passes.settings import Settings
from transpiler.bindings import eager, pir
from transpiler.checkpoint.refusals import some
from transpiler.runtime.pipeline import Pipeline
from transpiler.tracing import nests, optimizers
from transpiler.tracing.batches import ModelBatch
from transpiler.tracing.importing import is_loss, loss_in
from transpiler.tracing.python_state import same
from transpiler.tracing.tracer import Trace, Tracer
from transpiler.tracing.weights import AGAIN, LayerWeights
from transpiler.training.shapes import Free, GlobalBatch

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

    def compiled_as(self, pipeline: Pipeline) -> None:
        values = nests.values_in(self.trace.result)
        self.pipeline = pipeline
        self.fetches = [pipeline.imported.name_of(value, "The result") for value in values]


class LayerPrograms:
    def __init__(
        self,
        model: Any,
        eager_optimizers: Sequence[Any],
        loss: Callable[[Any, Any], Any] | None,
        settings: Settings,
    ) -> None:
        self.model, self.optimizers, self.loss = model, eager_optimizers, loss
        self.settings = settings
        self.weights = LayerWeights(model, self._trained())
        self.weights.check(on_cpu=settings.cpu_speedups)
        self._traced: dict[TrainerCall, list[Traced]] = defaultdict(list)
        self._free: Free = set()
        self._counts: Counter[TrainerCall] = Counter()

    def for_batch(self, call: TrainerCall, batch: GlobalBatch) -> Traced:
        """Its pipeline is None unless an equal trace has been compiled."""
        tracer = self._tracer(call, batch.own)
        known, cause = self._traced[call], "its batch is new"
        for traced in reversed(known):
            if not same(traced.form, batch.own.form):
                continue
            if changed := traced.trace.python.change_that_matters():
                cause = f"`{changed}` has changed"
            elif traced.constants != self._constants(call, traced.trace):
                cause = "a setting of the optimizer, or a tensor that Python reads, has changed"
            elif _holds(traced, tracer, batch):
                return traced
        if call is TrainerCall.STEP:
            self.weights.check_trained(self._trained())
        if replaced := self.weights.replaced_in(self.model):
            warnings.warn(
                f"The Layer's {some(replaced)} came after parallelize. The trainer computes with "
                f"the new, but would save the old. {AGAIN}",
                TranspileWarning,
                stacklevel=4,
            )
        trace = self._trace(tracer, batch, [each.shapes[0] for each in known])
        new = Traced(trace, batch.own.form, self._constants(call, trace), list(batch.shapes))
        if equal := next((each for each in known if _key(each) == _key(new)), None):
            new.pipeline, new.fetches = equal.pipeline, equal.fetches
        self._counts[call] += 1
        if self._counts[call] == _MOST_KEPT:
            _LOG.warning(
                f"trainer.{call} has traced the model {_MOST_KEPT} times, this time because "
                f"{cause}. That is right, but slow. Pass what changes in with the batch."
            )
        return new

    def keep(self, call: TrainerCall, traced: Traced) -> None:
        others = [each for each in self._traced[call] if each is not traced]
        self._traced[call] = [*others, traced][-_MOST_KEPT:]

    def _trace(self, tracer: Tracer, batch: GlobalBatch, earlier: Sequence[Any]) -> Trace:
        """A size is fixed until it is seen to vary, and also if the model's code needs it fixed."""
        needed = batch.differing()
        free = self._free | batch.differing(earlier)
        try:
            trace = tracer.trace(batch.own, batch.shapes[0], batch.declared(free))
            self._free = free
        except TranspileError as error:
            if batch.declared(free) == batch.declared(needed):
                raise
            _LOG.info(f"The model is traced for each size of its inputs, because of {error}")
            trace = tracer.trace(batch.own, batch.shapes[0], batch.declared(needed))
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
            if not is_loss(found):
                shown = pir.type_of(found) if pir.is_value(found) else f"a {type(found).__name__}"
                raise TranspileError(
                    f"The loss is {shown}, but must be one float. Give the model its labels, or "
                    "give parallelize a function loss(model, batch)."
                )
            return found

        compute = result if call is TrainerCall.PREDICT else loss
        roots = {"model": self.model, "loss": self.loss, "batch": given.nest}
        trained = set(map(id, self._trained()))
        return Tracer(self.model, compute, roots, self.weights, trained, call is TrainerCall.STEP)

    def _constants(self, call: TrainerCall, trace: Trace) -> Any:
        read = (self.weights.tensors[name] for name in sorted(trace.read_by_python))
        settings = [
            optimizers.settings_of(each) for each in self.optimizers if call is TrainerCall.STEP
        ]
        return settings, [eager.fingerprint(tensor) for tensor in read]


def _holds(traced: Traced, tracer: Tracer, batch: GlobalBatch) -> bool:
    for shapes in batch.shapes:
        if shapes not in traced.shapes:
            if not traced.trace.takes(tracer.sizes(batch.own, shapes, traced.trace)):
                return False
            traced.shapes.append(shapes)
    return True


def _key(traced: Traced) -> Any:
    return traced.trace.digest, traced.trace.declared, traced.form[0], traced.constants
