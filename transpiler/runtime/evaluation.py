"""Forward-only pipelines on the weights of a training pipeline."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from passes.analysis.dataflow import forward_ops
from passes.errors import TranspileError
from transpiler.cluster import session
from transpiler.cluster.all_gather import all_gather
from transpiler.runtime.eager_code import EagerCode
from transpiler.runtime.handshake import check_same_program
from transpiler.runtime.pipeline import Pipeline
from transpiler.runtime.rings import aborting_on_error
from transpiler.runtime.step import run_step
from transpiler.runtime.whole_steps import running

_TASK = "an evaluation"


class Evaluation:
    """What `for_test` returns. Give it to `Executor.run` in place of a program."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, graph = pipeline, pipeline.compiled.plan.placed
        computed = (name for op in forward_ops(graph) for name in op.outputs)
        # A replica evaluates on its own, and may have only a part of the optimizer's state.
        state = (
            n
            for n, each in graph.state.items()
            if each.kind != "optimizer" or not pipeline.program.sharding_of(n).is_sharded
        )
        self._available = {*computed, *graph.feeds, *state}

    @running(_TASK)
    def _run(
        self, feed: Any, fetch_list: Sequence[Any], eager: EagerCode | None = None
    ) -> list[np.ndarray | None]:
        """The ranks of a replica may fetch different values, so each computes for all."""
        pipeline, ranks = self._pipeline, self._pipeline.here.own_replica
        pipeline.here.started_scope("a for_test program")
        with all_gather(_TASK, ranks, blame="Rank {}: ", interruptible=True) as lists:
            wanted = [self._name_of(value) for value in fetch_list]
            lists.own = pipeline.id, wanted
        check_same_program(ranks, [program for program, _ in lists.all])
        names = sorted({name for _, each in lists.all for name in each})
        arrays = run_step(pipeline, feed, lambda: names, frozenset(names), eager)
        own = {name: array for name, array in zip(names, arrays) if array is not None}
        with aborting_on_error():
            shares = session.current().channels.gather_arrays(ranks, "its results", own, _TASK)
        found = {name: array for share in reversed(shares) for name, array in share.items()}
        return [found.get(name) for name in wanted]

    def _name_of(self, value: Any) -> str:
        name = self._pipeline.imported.name_of(value, "fetch_list")
        if name not in self._available:
            raise TranspileError(
                f"`{name}` is not a value of the forward pass. Fetch it from the main program."
            )
        return name


def for_test(main: Any) -> Evaluation:
    """A forward-only pipeline in test mode, on the weights of `main`.

    Its fetch list names values of `main`. It runs only what they need, and returns them on every
    rank of the replica. Replicas evaluate independently.
    """
    pipeline = Pipeline.of(main, "for_test")
    pipeline.evaluation = evaluation = pipeline.evaluation or Evaluation(pipeline)
    return evaluation
