"""Runs a startup program that belongs to one or more pipelines."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from passes import progress
from passes.analysis.dataflow import needed_for
from passes.analysis.sharding.experts import ops_at
from passes.errors import TranspileError
from passes.ir import Op, Program
from passes.ops.inserted import COMMUNICATION, SYNCS
from passes.sections import Section, SectionKey, name_stages
from transpiler.bindings import heap, pir, tensors
from transpiler.bindings.executor import Scope, ops_in_order
from transpiler.cluster import session
from transpiler.devices import accelerator
from transpiler.lowering.lowering import Lowering
from transpiler.runtime import freshness
from transpiler.runtime.handshake import check_same_program
from transpiler.runtime.interpreter import Backend, Interpreter
from transpiler.runtime.pipeline import Pipeline
from transpiler.runtime.regions import Region
from transpiler.runtime.rings import aborting_on_error, open_rings
from transpiler.runtime.units import units_of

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
        is_alone = len(self.pipelines) == 1 and not self.pipelines[0].imported.shares_startup
        if is_alone and program.global_block().num_ops() == self.op_count:
            start(self.pipelines[0], scope)
            return
        # It initialises more than one pipeline knows of, so run it all and free the excess.
        with ops_in_order():
            run_plainly()
        self._keep_parts(scope)
        for pipeline in self.pipelines:
            own = _own_ops(pipeline)
            added = [n for n, state in pipeline.program.state.items() if state.kind == "optimizer"]
            making, weights = [op for op in own if not _is_transfer(op)], pipeline.program.state
            needed = set(map(id, needed_for(making, added, given=weights.keys() - added)))
            _start(pipeline, scope, [op for op in own if _is_transfer(op) or id(op) in needed])
        placed = {name for pipeline in self.pipelines for name in pipeline.program.holders}
        for name in placed:
            if not any(pipeline.here.holds(name) for pipeline in self.pipelines):
                tensors.release(scope, name)

    def _keep_parts(self, scope: Scope) -> None:
        regions: dict[str, Region] = {}
        for pipeline in self.pipelines:
            program = pipeline.program
            for name in (n for n, state in program.state.items() if state.kind != "optimizer"):
                sharding, shape = program.sharding_of(name), program.types[name].shape
                region = Region.held(sharding, pipeline.here.at, shape)
                if regions.setdefault(name, region) != region:
                    raise TranspileError(
                        f"Two programs share `{name}`, but split it over tensor ranks in different "
                        "ways. Train them as one program, with a list of optimizers, or leave "
                        "tensor_degree out."
                    )
        for name, region in regions.items():
            if region.cuts and (whole := tensors.find(scope, name)) is not None:
                array = region.of(tensors.to_array(whole)).copy()
                tensors.store(scope, name, tensors.from_array(array, accelerator().place))


def start(pipeline: Pipeline, scope: Scope, given: Collection[str] = ()) -> None:
    """The `given` state is in the scope already, and keeps its values."""
    ops = [
        op
        for op in _own_ops(pipeline)
        if _is_transfer(op) or not any(name in given for name in op.outputs)
    ]
    _start(pipeline, scope, ops)


def initialise(pipeline: Pipeline, scope: Scope, names: Collection[str]) -> None:
    """Gives some state its first values, in a scope that has been started. It needs no peer."""
    if ops := needed_for([op for op in _own_ops(pipeline) if not _is_transfer(op)], names):
        lowering = Lowering.of(pipeline.program, pipeline.imported, pipeline.here.at)
        run_once(ops, pipeline.program, Backend(lowering, scope, {}, accelerator()))


def _is_transfer(op: Op) -> bool:
    return op.type in (*COMMUNICATION, *SYNCS)


@progress.doing("giving the state its first values")
def run_once(ops: Iterable[Op], program: Program, backend: Backend) -> None:
    """Runs ops of the startup program."""
    key = SectionKey(Section.STARTUP)
    interpreter = Interpreter({key: units_of(ops)}, program.state, backend)
    interpreter.host.context.task = "startup"
    with ops_in_order(), heap.tensors_apart():
        interpreter.run(key, frozenset())
    interpreter.host.drain()
    interpreter.drop_executables()


def _own_ops(pipeline: Pipeline) -> list[Op]:
    program, at = pipeline.program, pipeline.here.at
    return list(ops_at((op for op in program.startup if op.rank == at.pipeline), program, at))


def _start(pipeline: Pipeline, scope: Scope, ops: Sequence[Op]) -> None:
    """Meets the other ranks, and runs the ops."""
    here, program, channels = pipeline.here, pipeline.program, session.current().channels
    channels.timeout = pipeline.settings.timeout or channels.timeout
    for pipeline_rank in range(program.ranks):
        label = name_stages(program.stages_on(pipeline_rank))
        channels.describe(dict.fromkeys(pipeline.mesh.ranks(pipeline=[pipeline_rank]), label))
    ids = channels.exchange(here.world, "the startup program", pipeline.id, "startup")
    check_same_program(here.world, ids)
    groups = open_rings(pipeline.compiled, here.world)
    lowering = Lowering.of(program, pipeline.imported, here.at)
    with aborting_on_error():
        run_once(ops, program, Backend(lowering, scope, groups, accelerator()))
    here.scope, here.last_runner, here.runners = scope, None, {}
    here.reach(0)
    here.loaded.clear()
    freshness.mark_fresh(scope, program.given.union(*(op.outputs for op in program.startup)))
