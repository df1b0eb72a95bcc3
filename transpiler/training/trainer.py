"""What `parallelize` returns."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np

from passes.errors import FeedError, PeerError, TranspileError, VerificationError
from passes.ir import Type
from transpiler.bindings import eager
from transpiler.bindings.precision import without_auto_cast
from transpiler.cluster import interrupts, session
from transpiler.cluster.all_gather import in_lockstep
from transpiler.runtime import step
from transpiler.runtime.evaluation import for_test
from transpiler.runtime.pipeline import Pipeline
from transpiler.tracing import nests
from transpiler.tracing.decisions import NeedsInputs
from transpiler.tracing.own_updates import UntraceableUpdate
from transpiler.tracing.tracer import Trace
from transpiler.tracing.untraceable import Untraceable
from transpiler.training import auto_cast, pipelines
from transpiler.training.own_steps import OwnStep
from transpiler.training.programs import LayerPrograms, Traced, TrainerCall
from transpiler.training.region_runner import RegionRunner
from transpiler.training.region_steps import RegionStep, agree_on_signatures
from transpiler.training.scope import LayerScope
from transpiler.training.shapes import Batches, GlobalBatch

_MOST_ATTEMPTS = 32


class Trainer:
    """An eager Layer as a pipeline. It trains the Layer's own tensors, and its optimizer's.

    A batch is a tuple or list of the model's arguments, or a dict of its keywords.
    """

    def __init__(self, programs: LayerPrograms, example: Any, cuts: Sequence[str] | None) -> None:
        self._programs, self._batches = programs, Batches(programs.settings.batch_axes or {})
        call = TrainerCall.STEP if programs.optimizers else TrainerCall.PREDICT

        def agree() -> GlobalBatch:
            batch = self._batches.agree_on_example(example)
            programs.settings = replace(programs.settings, example_rows=batch.rows)
            return batch

        traced, _ = self._traced(
            call,
            "parallelize",
            session.current().live_ranks,
            agree,
            lambda trace: pipelines.first(programs, trace, cuts),
            lambda _: pipelines.refusing_together("parallelize"),
        )
        assert traced.pipeline is not None
        self._first = traced.pipeline
        programs.keep(call, traced)
        self._first.attach(self)
        self._own_steps = [
            OwnStep(each, f"optimizer{programs.optimizers.index(each)}", programs.weights)
            for each in programs.own_steps
        ]
        in_graph = [each for each in programs.optimizers if each not in programs.own_steps]
        self._scope = LayerScope(self._first, programs.weights, in_graph, self._own_steps)
        for each in self._own_steps:
            each.lay_out_for(self._first)

    def step(self, batch: Any) -> float:
        """Trains on this replica's batch, and returns its loss. Every rank calls it."""
        with self._in_own_precision(TrainerCall.STEP):
            loss, *_ = self._train(batch, _loss_and_sums)
        assert loss is not None
        return float(loss.item())

    def evaluate(self, batch: Any, *, metrics: bool = False) -> float | dict[str, float]:
        """The loss in evaluation mode, or a dict of it and the metrics.

        All ranks of a replica call it.
        """
        with self._in_own_precision(TrainerCall.EVALUATE):
            result = self._forward(TrainerCall.EVALUATE, batch)
        loss, others = result if isinstance(result, tuple) else (result, {})
        found = {name: float(np.asarray(x).item()) for name, x in {"loss": loss, **others}.items()}
        return found if metrics else found["loss"]

    def predict(self, batch: Any) -> Any:
        """The model's own result in evaluation mode, with arrays for its tensors."""
        with self._in_own_precision(TrainerCall.PREDICT):
            return self._forward(TrainerCall.PREDICT, batch)

    def gathered(self, *, optimizer: bool = True) -> AbstractContextManager[None]:
        """Makes the Layer whole on every rank, for a block that every rank enters.

        Changes are kept at its end. With `optimizer=False`, the optimizer's state stays split.
        """
        return self._scope.gathered(optimizer)

    def _lend(
        self, call: str, layer: Any, by_replica: bool, expected: Mapping[str, Type]
    ) -> AbstractContextManager[Pipeline]:
        """For `checkpoint.borrowing`."""
        self._programs.weights.take_in(layer)
        ranks = self._first.with_weights if by_replica else self._first.here.world
        return self._scope.at_home(call, ranks, expected, saves=call.endswith("_checkpoint"))

    @contextlib.contextmanager
    def _in_own_precision(self, call: TrainerCall) -> Iterator[None]:
        auto_cast.check_matches(self._first.settings, f"trainer.{call}")
        with without_auto_cast():
            yield

    def _train(
        self, batch: Any, fetches: Callable[[Traced], Sequence[str]]
    ) -> list[np.ndarray | None]:
        if not self._programs.optimizers:
            raise TranspileError("This trainer has no optimizer. Give parallelize one to train.")
        call, here = TrainerCall.STEP, self._first.here
        for traced, pipeline, feed, regions in self._attempts(call, batch, here.replicas):
            with interrupts.held_back(session.current().channels):
                with (
                    self._scope.training(pipeline) as scope,
                    _attempt(regions),
                    eager.static_mode(),
                ):
                    fetched = step.train(
                        pipeline, feed, fetches(traced), scope, pipeline.main, regions
                    )
                    pipeline.here.metrics = traced.metrics.of_step if traced.metrics else None
                if not (regions and regions.is_void):
                    unused = regions.unused if regions else set()
                    self._scope.note_gradients(pipeline, unused)
                    for each in (
                        self._own_steps if self._own_steps and step.has_updated(pipeline) else ()
                    ):
                        each.step(pipeline, unused, lambda: self.gathered(optimizer=False))
                    traced.trace.effects.apply()
        return fetched

    def _forward(self, call: TrainerCall, batch: Any) -> Any:
        name, ranks, own = f"trainer.{call}", self._first.with_weights, self._first.here.own_replica
        attempts = self._attempts(call, batch, [own])
        for traced, pipeline, feed, regions in (
            attempts if ranks == own else in_lockstep(attempts, name)
        ):
            with self._scope.lent_to(pipeline, name, ranks), _attempt(regions), eager.static_mode():
                arrays = for_test(pipeline.main)._run(feed, traced.fetches, regions)
                result = nests.with_values(traced.trace.result, arrays)
        return result

    def _attempts(
        self, call: TrainerCall, given: Any, replicas: Sequence[Sequence[int]]
    ) -> Iterator[tuple[Traced, Pipeline, dict[str, np.ndarray], RegionStep | None]]:
        """One, unless a region shows that the graph has assumed too much of it."""
        programs, name = self._programs, f"trainer.{call}"
        ranks, trains = [rank for each in replicas for rank in each], call is TrainerCall.STEP
        for _ in range(_MOST_ATTEMPTS):
            traced, batch = self._traced(
                call,
                name,
                ranks,
                lambda: self._batches.agree(name, given, replicas),
                lambda trace: pipelines.further(programs, call, trace, self._first),
                lambda batch: _refusing_the_batch(call, batch),
            )
            pipeline = traced.pipeline
            assert pipeline is not None
            pipelines.check_joined(pipeline, batch.joined)
            programs.keep(call, traced)
            regions, may_spare = None, trains and bool(traced.trace.regions or traced.signs)
            learning = pipeline.program.gradients.keys()
            new = learning - programs.with_gradients() if may_spare else set()
            signs = {key: each for key, each in traced.signs.items() if key in new}
            if traced.trace.regions or signs:
                runner = RegionRunner(
                    traced.trace.regions, programs.weights, programs.model, trains
                )
                regions = RegionStep(
                    name, ranks, runner, pipeline, programs.plans[call], new, signs
                )
            yield traced, pipeline, batch.own.arrays, regions
            if not (regions and regions.is_void):
                return
            programs.forget_regions(call)
        raise FeedError(
            f"{name} has run the model {_MOST_ATTEMPTS} times, and its result keeps changing its "
            "form. Return the same nest of tensors for every batch."
        )

    def _traced(
        self,
        call: TrainerCall,
        name: str,
        ranks: Sequence[int],
        agree: Callable[[], GlobalBatch],
        compile: Callable[[Trace], Pipeline],
        refusing: Callable[[GlobalBatch], AbstractContextManager[None]],
    ) -> tuple[Traced, GlobalBatch]:
        """A compiled trace that holds for the batch. All the ranks go round alike."""
        programs, plan, batch = self._programs, self._programs.plans[call], agree()
        while True:
            with refusing(batch):
                try:
                    traced = programs.for_batch(call, batch)
                except NeedsInputs as needed:
                    self._batches.decisive.update(needed.names)
                    traced = None
            if traced is None:
                batch = agree()
                continue
            regions = traced.trace.regions
            if regions and len(ranks) > 1 and agree_on_signatures(name, ranks, regions, plan):
                programs.forget_regions(call)
                continue
            if traced.pipeline is None:
                with refusing(batch):
                    try:
                        traced.compiled_as(compile(traced.trace))
                    except Untraceable as error:
                        if not plan.mend(error):
                            raise
                    except UntraceableUpdate as error:
                        if name != "parallelize" or not plan.is_allowed:  # its state has a place
                            raise
                        programs.leave_to_itself(error.optimizer)
            if traced.pipeline:
                return traced, batch


def _loss_and_sums(traced: Traced) -> list[str]:
    return [traced.fetches[0], *(traced.metrics.fetches if traced.metrics else ())]


def _attempt(regions: RegionStep | None) -> AbstractContextManager[None]:
    return regions.attempt() if regions else contextlib.nullcontext()


@contextlib.contextmanager
def _refusing_the_batch(call: TrainerCall, batch: GlobalBatch) -> Iterator[None]:
    try:
        yield
    except (FeedError, PeerError, VerificationError):
        raise
    except TranspileError as error:
        inputs = ", ".join(f"{n}: {a.dtype}{[*a.shape]}" for n, a in batch.own.arrays.items())
        refusal = FeedError(f"{error}\nThat is for trainer.{call} with {inputs}.")
        refusal.source = error.source
        raise refusal from error.__cause__
