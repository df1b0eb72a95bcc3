"""Forward-only pipelines on the weights of a training pipeline."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from passes.analysis.dataflow import forward_ops
from passes.compile import Compiled, compile_evaluation
from passes.errors import TranspileError
from transpiler.runtime.feeds import read_feed
from transpiler.runtime.pipeline import Pipeline
from transpiler.runtime.runner import Step

_EVALUATION = "an evaluation"


class Evaluation:
    """What `for_test` returns. Give it to `Executor.run` in place of a program."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._runs = pipeline, 0
        self._compiled: dict[Any, Compiled] = {}
        graph = pipeline.compiled.plan.placed
        computed = (name for op in forward_ops(graph) for name in op.outputs)
        self._available = {*computed, *graph.feeds, *graph.state}

    def _run(self, feed: Any, fetch_list: Sequence[Any]) -> list[np.ndarray | None]:
        pipeline, ranks = self._pipeline, self._pipeline.own_replica
        pipeline.started_scope("a for_test program")
        wanted: list[str] = []
        arrays: dict[str, np.ndarray] = {}
        refusal = None
        try:
            wanted = [self._name_of(value) for value in fetch_list]
        except TranspileError as error:
            refusal = error
        lists = pipeline.channels.exchange(ranks, _EVALUATION, [pipeline.id, wanted], _EVALUATION)
        names = frozenset(n for program, each in lists if program == pipeline.id for n in each)
        inputs = pipeline.compiled.batch_inputs
        try:
            program = self._compile(names, inputs).program
            needed = pipeline.inputs_used_here(program)
            arrays = read_feed(feed, program, needed, pipeline.micro_batches)
        except TranspileError as error:
            refusal = refusal or error
        batch = pipeline.open_step(ranks, f"{_EVALUATION}'s inputs", arrays, refusal)
        key = names, pipeline.batch_inputs(batch)
        if key not in pipeline.runners:
            pipeline.runners[key] = pipeline.new_runner(self._compile(*key), ranks, test_mode=True)
        self._runs += 1
        with pipeline.failing_together():
            # Negative step numbers keep these draws apart from those of training.
            fetched = pipeline.runners[key].run(Step(arrays, batch, -self._runs), sorted(names))
            shares = pipeline.channels.gather_arrays(ranks, "its results", fetched, _EVALUATION)
        found = {name: array for share in reversed(shares) for name, array in share.items()}
        return [found.get(name) for name in wanted]

    def _name_of(self, value: Any) -> str:
        name = self._pipeline.prepared.name_of(value, "fetch_list")
        if name not in self._available:
            raise TranspileError(
                f"`{name}` is not a value of the forward pass. Fetch it from the main program."
            )
        return name

    def _compile(self, names: frozenset[str], inputs: frozenset[str]) -> Compiled:
        if (names, inputs) not in self._compiled:
            plan = self._pipeline.compiled.plan
            self._compiled[names, inputs] = compile_evaluation(plan, sorted(names), inputs)
        return self._compiled[names, inputs]


def for_test(main: Any) -> Evaluation:
    """A forward-only pipeline in test mode, on the weights of `main`.

    Its fetch list names values of `main`. It runs only what they need, and returns them on every
    rank of the replica. Replicas evaluate independently.
    """
    pipeline = Pipeline.of(main, "for_test")
    if pipeline.evaluation is None:
        pipeline.evaluation = Evaluation(pipeline)
    evaluation: Evaluation = pipeline.evaluation
    return evaluation
