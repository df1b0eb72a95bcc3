"""What `parallelize` returns."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from passes.errors import FeedError, PeerError, TranspileError, VerificationError
from passes.ir import Type
from transpiler.bindings import eager
from transpiler.cluster import interrupts, session
from transpiler.runtime import step
from transpiler.runtime.evaluation import for_test
from transpiler.runtime.pipeline import Pipeline
from transpiler.tracing import nests
from transpiler.training import pipelines, shapes
from transpiler.training.programs import LayerPrograms, Traced, TrainerCall
from transpiler.training.scope import LayerScope


class Trainer:
    """An eager Layer as a pipeline. It trains the Layer's own tensors, and its optimizer's.

    A batch is a tuple or list of the model's arguments, or a dict of its keywords.
    """

    def __init__(self, programs: LayerPrograms, example: Any, cuts: Sequence[str] | None) -> None:
        self._programs, self._axes = programs, dict(programs.settings.batch_axes or {})
        call = TrainerCall.STEP if programs.optimizers else TrainerCall.PREDICT
        batch = shapes.agree_on_example(example, self._axes)
        with pipelines.refusing_together("parallelize"):
            traced = programs.for_batch(call, batch)
            self._first = pipelines.first(programs, traced.trace, cuts)
        traced.compiled_as(self._first)
        programs.keep(call, traced)
        self._first.attach(self)
        self._scope = LayerScope(self._first, programs.weights, programs.optimizers)

    def step(self, batch: Any) -> float:
        """Trains on this replica's batch, and returns its loss. Every rank calls it."""
        (loss,) = self._train(batch, lambda traced: traced.fetches)
        assert loss is not None
        return float(loss.item())

    def evaluate(self, batch: Any) -> float:
        """The loss in evaluation mode. All ranks of a replica call it."""
        return float(self._forward(TrainerCall.EVALUATE, batch).item())

    def predict(self, batch: Any) -> Any:
        """The model's own result in evaluation mode, with arrays for its tensors."""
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
        here = self._first.here
        self._programs.weights.take_in(layer)
        return self._scope.at_home(call, here.own_replica if by_replica else here.world, expected)

    def _train(
        self, batch: Any, fetches: Callable[[Traced], Sequence[str]]
    ) -> list[np.ndarray | None]:
        if not self._programs.optimizers:
            raise TranspileError("This trainer has no optimizer. Give parallelize one to train.")
        traced, pipeline, feed = self._prepare(TrainerCall.STEP, batch, self._first.here.replicas)
        with interrupts.held_back(session.current().channels):
            with self._scope.training(pipeline) as scope, eager.static_mode():
                fetched = step.train(pipeline, feed, fetches(traced), scope, pipeline.main)
            traced.trace.effects.apply()
        return fetched

    def _forward(self, call: TrainerCall, batch: Any) -> Any:
        ranks = self._first.here.own_replica
        traced, pipeline, feed = self._prepare(call, batch, [ranks])
        with self._scope.lent_to(pipeline, f"trainer.{call}", ranks), eager.static_mode():
            arrays = for_test(pipeline.main)._run(feed, traced.fetches)
        return nests.with_values(traced.trace.result, arrays)

    def _prepare(
        self, call: TrainerCall, given: Any, replicas: Sequence[Sequence[int]]
    ) -> tuple[Traced, Pipeline, dict[str, np.ndarray]]:
        batch = shapes.agree(f"trainer.{call}", given, replicas, self._axes)
        try:
            traced = self._programs.for_batch(call, batch)
            if traced.pipeline is None:
                traced.compiled_as(
                    pipelines.further(self._programs, call, traced.trace, self._first)
                )
        except (FeedError, PeerError, VerificationError):
            raise
        except TranspileError as error:
            inputs = ", ".join(f"{n}: {a.dtype}{[*a.shape]}" for n, a in batch.own.arrays.items())
            refusal = FeedError(f"{error}\nThat is for trainer.{call} with {inputs}.")
            refusal.source = error.source
            raise refusal from error.__cause__
        self._programs.keep(call, traced)
        assert traced.pipeline is not None
        return traced, traced.pipeline, batch.own.arrays
