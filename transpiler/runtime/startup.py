"""Runs a startup program that belongs to one or more pipelines."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from passes.analysis.dataflow import needed_for
from passes.ir import COMMUNICATION, SYNCS
from transpiler.bindings import pir, tensors
from transpiler.bindings.executor import Scope, ops_in_order
from transpiler.runtime.pipeline import Pipeline

_ATTRIBUTE = "_transpiler_startup"  # on the user's startup program


@dataclass
class Startup:
    op_count: int  # at the first minimize
    pipelines: list[Pipeline] = field(default_factory=list)

    @staticmethod
    def find(program: Any) -> Startup | None:
        startup: Startup | None = getattr(program, _ATTRIBUTE, None)
        return startup

    @staticmethod
    def register(program: pir.Program, pipeline: Pipeline) -> None:
        startup = Startup.find(program) or Startup(program.global_block().num_ops())
        startup.pipelines.append(pipeline)
        setattr(program, _ATTRIBUTE, startup)

    def run(self, program: pir.Program, scope: Scope, run_plainly: Callable[[], Any]) -> None:
        is_alone = len(self.pipelines) == 1 and not self.pipelines[0].prepared.shares_startup
        if is_alone and program.global_block().num_ops() == self.op_count:
            self.pipelines[0].start(scope)
            return
        # It initialises more than one pipeline knows of, so run it all and free the excess.
        with ops_in_order():
            run_plainly()
        for pipeline in self.pipelines:
            own = [op for op in pipeline.program.startup if op.rank == pipeline.position]
            added = [n for n, state in pipeline.program.state.items() if state.kind == "optimizer"]
            transfers = [op for op in own if op.type in (*COMMUNICATION, *SYNCS)]
            pipeline.start(
                scope, [*needed_for([op for op in own if op not in transfers], added), *transfers]
            )
        placed = {name for pipeline in self.pipelines for name in pipeline.program.holders}
        for name in placed:
            if not any(pipeline.holds(name) for pipeline in self.pipelines):
                tensors.release(scope, name)
