"""Ties a compiled job to the user's main program."""

from __future__ import annotations

import functools
import gc
import hashlib
import re
import warnings
import weakref
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from passes.compile import Compiled, compile_evaluation, compile_training
from passes.doubts import doubts
from passes.errors import TranspileError, TranspileWarning
from transpiler.bindings import pir
from transpiler.cluster import session
from transpiler.frontend.program import ImportedProgram
from transpiler.runtime.state import RankState

_ATTRIBUTE = "_transpiler_pipeline"  # on the user's main program
_WORTH_COLLECTING = 64 << 20  # bytes of state
Names = frozenset[str]


class Variant(NamedTuple):
    """What a step's feed and fetches decide of the program that it runs."""

    batch_inputs: Names  # those that have rows
    fetched: Names = frozenset()  # for training, it need only have metrics
    trains: bool = True
    splits_rows: bool = True
    splits_tokens: bool = True


class Pipeline:
    """All but `here` is the same on every rank."""

    alive: ClassVar[weakref.WeakSet[Pipeline]] = weakref.WeakSet()

    def __init__(self, main: pir.Program, imported: ImportedProgram, compiled: Compiled) -> None:
        # A pipeline and its program refer to each other, so a dropped one waits for the collector.
        if sum(each._state_bytes for each in Pipeline.alive) > _WORTH_COLLECTING:
            gc.collect()
        self.main, self.imported, self.compiled = main, imported, compiled
        self.program, self.settings = compiled.program, compiled.plan.settings
        self.mesh, self.op_count = compiled.plan.layout.mesh, main.global_block().num_ops()
        self.here = RankState(self.program, self.mesh, session.current().membership.rank)
        self.evaluation: Any = None  # made by for_test
        self.layer: Any = None  # a trainer's, and the name of the weight under each of its keys
        self.keys: dict[str, str] = {}
        self.loaded_files: set[Path] = set()  # by `load_weights`
        self.companions: dict[Any, dict[Path, bytes]] = {}  # of the folder that a Layer loaded
        self.attach(main)
        self._variants: dict[Variant, Compiled] = {}
        self._variants[Variant(compiled.batch_inputs)] = compiled
        Pipeline.alive.add(self)

    @property
    def with_weights(self) -> Sequence[int]:
        """The ranks that have all the weights between them, and so evaluate together."""
        is_spread = self.compiled.plan.replicas_share_weights
        return self.here.world if is_spread else self.here.own_replica

    def attach(self, target: Any) -> None:
        """Makes a program or a trainer stand for this pipeline."""
        setattr(target, _ATTRIBUTE, self)

    def name_of(self, weight: Any) -> Any:
        """The name here of one of a Layer's weights."""
        return weight.name

    def with_gradients(self) -> list[str]:
        """The parameters that a Layer's optimizer updates even in a step that does not use them."""
        return []

    def resume(self, rates: Mapping[str, np.ndarray], with_gradients: Collection[str]) -> None:
        """Takes what a checkpoint has beside the scope's tensors. A program needs none of it."""

    @staticmethod
    def detach(clone: pir.Program) -> None:
        """Makes a clone of a main program a plain, forward-only program."""
        if Pipeline.find(clone):
            delattr(clone, _ATTRIBUTE)

    @staticmethod
    def find(program: Any) -> Pipeline | None:
        pipeline: Pipeline | None = getattr(program, _ATTRIBUTE, None)
        return pipeline

    @staticmethod
    def of(program: Any, call: str) -> Pipeline:
        pipeline = Pipeline.find(program)
        if pipeline is None:
            raise TranspileError(
                f"{call} needs a main program that a distributed optimizer has minimized, or a "
                "trainer from parallelize."
            )
        return pipeline

    @functools.cached_property
    def id(self) -> str:
        """Equal on ranks that built the same program. Initial weights may differ."""
        program = self.program
        ops = [
            (op.type, op.inputs, op.outputs, op.attrs, op.section_key, op.stage, sorted(op.traits))
            for op in program.ops
        ]
        # The optimizer's state, with its learning rate, is not broadcast, so it must start equal.
        own = {name for name, state in program.state.items() if state.kind == "optimizer"}
        fills = [op.attrs.get("value") for op in program.startup if own & {*op.outputs}]
        shardings = sorted(program.shardings.items())
        what = ops, fills, program.types, shardings, program.orders, self.compiled.plan.layout
        # Paddle gives every zero attribute the sign of the first that this process made.
        text = re.sub(r"-0\.0\b", "0.0", repr(what))
        return hashlib.blake2s(text.encode(), digest_size=8).hexdigest()

    @functools.cached_property
    def _state_bytes(self) -> int:
        types = (self.program.types[name] for name in self.program.state)
        return sum(type.size * type.item_bytes for type in types)

    def variant(self, key: Variant) -> Compiled:
        if key not in self._variants:
            plan, inputs, wanted = self.compiled.plan, key.batch_inputs, sorted(key.fetched)
            plan = plan if key.splits_tokens else plan.with_all_tokens()
            if key.trains:
                self._variants[key] = compile_training(plan, inputs, None, wanted, key.splits_rows)
            else:
                self._variants[key] = compile_evaluation(plan, wanted, inputs)
            said = set(doubts(self.compiled.phases))
            for doubt in doubts(self._variants[key].phases):
                if doubt not in said:
                    warnings.warn(doubt, TranspileWarning, stacklevel=2)
        return self._variants[key]
