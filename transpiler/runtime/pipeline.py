"""A transpiled program, and its life on this rank from startup on."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from passes.compile import Compiled, compile_training
from passes.errors import TranspileError
from passes.ir import Op, Program
from transpiler.bindings import pir, tensors
from transpiler.bindings.executor import Scope, ops_in_order
from transpiler.cluster import session
from transpiler.comm.channels import Channels
from transpiler.comm.group import Group
from transpiler.devices import accelerator
from transpiler.frontend.program import Prepared
from transpiler.lowering.lowering import Lowering
from transpiler.runtime import handshake as opening
from transpiler.runtime.feeds import read_feed
from transpiler.runtime.interpreter import Machine
from transpiler.runtime.runner import Runner, Step
from transpiler.runtime.units import units_of

_ATTRIBUTE = "_transpiler_pipeline"  # on the user's main program


class Pipeline:
    alive: ClassVar[weakref.WeakSet[Pipeline]] = weakref.WeakSet()

    def __init__(
        self, prepared: Prepared, compiled: Compiled, main: pir.Program, timeout: float | None
    ) -> None:
        self.prepared, self.compiled, self.main, self.timeout = prepared, compiled, main, timeout
        self.program, self.layout = compiled.program, compiled.plan.layout
        self.rank = session.current().membership.rank
        self.replica, self.position = divmod(self.rank, self.layout.ranks)
        self.world = range(self.layout.ranks * self.layout.replicas)
        self.own_replica = self.world[self.replica * self.layout.ranks :][: self.layout.ranks]
        self.steps = 0  # taken so far
        self.scope: Scope | None = None  # where the startup program ran
        self.last_runner: Runner | None = None
        self.last_seconds = 0.0
        self.evaluation: Any = None  # made by for_test
        self.runners: dict[Any, Runner] = {}  # bound to the scope's variables
        self._op_count = main.global_block().num_ops()
        self._variants = {compiled.batch_inputs: compiled}
        self._needed = self.inputs_used_here(self.program)
        setattr(main, _ATTRIBUTE, self)
        Pipeline.alive.add(self)

    @staticmethod
    def find(program: Any) -> Pipeline | None:
        pipeline: Pipeline | None = getattr(program, _ATTRIBUTE, None)
        return pipeline

    @staticmethod
    def detach(clone: pir.Program) -> None:
        """Makes a clone of a main program a plain, forward-only program."""
        if Pipeline.find(clone):
            delattr(clone, _ATTRIBUTE)

    @staticmethod
    def of(program: Any, call: str) -> Pipeline:
        pipeline = Pipeline.find(program)
        if pipeline is None:
            raise TranspileError(
                f"{call} needs a main program that a distributed optimizer has minimized."
            )
        return pipeline

    @property
    def channels(self) -> Channels:
        return session.current().channels

    @functools.cached_property
    def id(self) -> str:
        """Equal on ranks that built the same program. Initial weights may differ."""
        ops = [(op.type, op.inputs, op.outputs, op.attrs, op.stage) for op in self.program.ops]
        # The optimizer's state, with its learning rate, is not broadcast, so it must start equal.
        own = {name for name, state in self.program.state.items() if state.kind == "optimizer"}
        fills = [op.attrs.get("value") for op in self.program.startup if own & {*op.outputs}]
        what = ops, fills, self.program.types, self.program.orders, self.layout
        return hashlib.blake2s(repr(what).encode(), digest_size=8).hexdigest()

    def holds(self, name: str) -> bool:
        """Whether this rank's scope has a tensor of that name."""
        return self.position in self.program.holders.get(name, ()) and name not in self._elsewhere

    @functools.cached_property
    def _elsewhere(self) -> set[str]:
        """The sharded state, and parts of it, that this replica lacks."""
        shards = [shard for parts in self.program.shards.values() for shard in parts]
        own = {shard.name for shard in shards if shard.replica == self.replica}
        return {*self.program.shards, *(shard.name for shard in shards)} - own

    def started_scope(self, call: str) -> Scope:
        if self.scope is None:
            raise TranspileError(f"Run the startup program, after minimize, before {call}.")
        return self.scope

    def inputs_used_here(self, program: Program) -> set[str]:
        own = (op for op in program.ops if program.rank_of(op) == self.position)
        return {name for op in own for name in op.inputs}.intersection(program.feeds)

    def start(self, scope: Scope, ops: Sequence[Op] | None = None) -> None:
        """Meets the other ranks and runs this rank's startup ops, or just these of them."""
        if self.timeout is not None:
            self.channels.timeout = self.timeout
        self.channels.describe({rank: self._label(rank) for rank in self.world})
        ids = self.channels.exchange(self.world, "the startup program", self.id, "startup")
        opening.check_same_program(self.world, ids)
        groups = self.open_rings(self.program, self.world)
        own = [
            op for op in (self.program.startup if ops is None else ops) if op.rank == self.position
        ]
        own = [op for op in own if op.runs_on(self.replica)]
        key = ("startup", None, None)
        lowering = Lowering(self.prepared.originals, self.program.types)
        machine = Machine(
            {key: units_of(own)}, self.program.state, lowering, scope, groups, accelerator()
        )
        machine.host.now.task = "startup"
        with self.failing_together(), ops_in_order():
            machine.run(key, frozenset())
        self.scope, self.steps, self.last_runner = scope, 0, None
        self.runners.clear()

    def train(
        self, feed: Any, fetch_list: Sequence[Any], scope: Scope, clone: pir.Program | None = None
    ) -> list[np.ndarray | None]:
        start = time.perf_counter()
        self.started_scope("the main program")
        arrays: dict[str, np.ndarray] = {}
        refusal = None
        try:
            self._check_unchanged(scope, clone or self.main)
            wanted = [self.prepared.name_of(value, "fetch_list") for value in fetch_list]
            self._check_not_fused(wanted)
            arrays = read_feed(feed, self.program, self._needed, self.micro_batches)
        except TranspileError as error:
            refusal = error
        rate = None if self.prepared.scheduler is None else float(self.prepared.scheduler())
        batch = self.open_step(self.world, "a training step", arrays, refusal, rate)
        inputs = self.batch_inputs(batch)
        if inputs not in self._variants:
            self._variants[inputs] = compile_training(self.compiled.plan, inputs)
        if inputs not in self.runners:
            self.runners[inputs] = self.new_runner(self._variants[inputs], self.world)
        self.last_runner = self.runners[inputs]
        with self.failing_together():
            self._set_learning_rate(scope)
            fetched = self.last_runner.run(Step(arrays, batch, self.steps), wanted)
        self.steps += 1
        self.last_seconds = time.perf_counter() - start
        return [fetched.get(name) for name in wanted]

    @property
    def micro_batches(self) -> int:
        return self.compiled.plan.settings.micro_batches

    def open_step(
        self,
        ranks: Sequence[int],
        what: str,
        arrays: dict[str, np.ndarray],
        refusal: TranspileError | None,
        rate: float | None = None,
    ) -> opening.Batch:
        offer = opening.offer(self.id, arrays, refusal, rate, compare=self.layout.ranks > 1)
        offers = self.channels.exchange(ranks, what, offer, f"the opening of {what}")
        expected = self.compiled.batch_inputs
        return opening.agree(offers, ranks, self.rank, self.program, self.micro_batches, expected)

    def batch_inputs(self, batch: opening.Batch) -> frozenset[str]:
        """The feed settles which inputs have rows. A wrong guess means compiling again."""
        return (self.compiled.batch_inputs - batch.whole) | batch.split

    def new_runner(self, compiled: Compiled, ranks: range, test_mode: bool = False) -> Runner:
        groups = self.open_rings(compiled.program, ranks)
        lowering = Lowering(self.prepared.originals, compiled.program.types, test_mode)
        return Runner(compiled, lowering, self.rank, self.scope, groups, accelerator())

    def open_rings(self, program: Program, ranks: range) -> dict[int, Group]:
        """Opens the rings that carry something, among the whole world or one replica."""
        used = {op.attrs.get("ring_id") for op in (*program.startup, *program.ops)}
        rings = [
            (ring.id, tuple(ranks[index] for index in group), ring.pair)
            for ring in program.rings
            if ring.id in used
            for group in ring.groups(program.ranks, len(ranks) // program.ranks)
        ]
        return self.channels.open_among(ranks, rings)

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """Tells the peers of an error in the middle of a step, so that they do not wait."""
        try:
            yield
        except BaseException as error:
            self.channels.abort(f"{type(error).__name__}: {error}")
            raise

    def _check_not_fused(self, wanted: Sequence[str]) -> None:
        for name in wanted:
            if self.program.aliases.get(name) == ():
                raise TranspileError(
                    f"`{name}` cannot be fetched: it was fused with the bias that the same line "
                    "adds to it. Add the bias on a line of its own."
                )

    def _check_unchanged(self, scope: Scope, main: pir.Program) -> None:
        if scope.raw_address() != self.started_scope("the main program").raw_address():
            raise TranspileError(
                "Run the main program in the scope that the startup program ran in."
            )
        if main.global_block().num_ops() != self._op_count:
            raise TranspileError(
                "Ops were added to the main program after minimize, and the pipeline would not "
                "run them. Build metrics and all else first, and call minimize last."
            )

    def _set_learning_rate(self, scope: Scope) -> None:
        if self.prepared.scheduler is not None and self.holds(name := self.prepared.main.lr_name):
            rate = np.array(self.prepared.scheduler(), self.program.types[name].dtype)
            tensors.store(scope, name, tensors.from_array(rate, accelerator().place))

    def _label(self, rank: int) -> str:
        position = rank % self.layout.ranks
        stages = [str(s) for s, where in enumerate(self.program.placement) if where == position]
        return f"stage{'s' * (len(stages) > 1)} {', '.join(stages)}"
