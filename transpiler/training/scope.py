"""The scope that a trainer's pipelines share."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import paddle

from passes.errors import TranspileError, TranspileWarning
from transpiler.bindings import eager, tensors
from transpiler.bindings.executor import Scope
from transpiler.bindings.tensors import Tensor
from transpiler.checkpoint.holdings import MASTER, holdings
from transpiler.checkpoint.refusals import some
from transpiler.checkpoint.regions import Region, region_of
from transpiler.checkpoint.weights import checked_array, masters_of, share_of
from transpiler.cluster import session
from transpiler.cluster.all_gather import all_gather
from transpiler.devices import accelerator
from transpiler.runtime import startup
from transpiler.runtime.pipeline import Pipeline
from transpiler.tracing import optimizers
from transpiler.tracing.weights import AGAIN, LayerWeights
from transpiler.training.draws import drawn_region


class LayerScope:
    """Starts from the Layer's and the optimizers' values, of which a rank copies only its share."""

    def __init__(self, first: Pipeline, weights: LayerWeights, eager_optimizers: Sequence[Any]):
        self._first, self._weights, self._optimizers = first, weights, eager_optimizers
        self._scope, self._last = paddle.static.Scope(), first
        self._rates = [optimizers.learning_rate(each) for each in eager_optimizers]
        self._loaded = [optimizers.loaded_state(each) for each in eager_optimizers]
        self._contents: dict[str, Any] = {}  # of the constants, as they were copied
        self._needs: dict[str, tuple[list[str], list[str]]] = {}
        held = filter(first.here.holds, weights.keyed)
        self._glimpses = {name: eager.glimpse(weights.tensors[name]) for name in held}
        with all_gather("parallelize", blame="Rank {}: ") as seeds:
            seeds.own = accelerator().initial_seed()
        self._seed = seeds.all[0]
        with all_gather("parallelize", blame="Rank {}: "):
            for name in filter(first.here.holds, sorted(first.program.given)):
                self._copy(name)
            resumed = self._optimizer_state()
        with eager.static_mode():
            startup.start(first, self._scope)
        state = holdings(first)
        # The broadcast may have changed a 16-bit weight after its float32 copy was made.
        halves = [name for name in first.program.given if name + MASTER in state]
        own = {name: first.here.read(name) for name in halves if first.here.holds(name)}
        first.here.write(masters_of(own, state, first.here.rank) | resumed)

    @contextlib.contextmanager
    def lent_to(self, pipeline: Pipeline, trains: bool) -> Iterator[Scope]:
        own, here = self._first.here, pipeline.here
        if trains:
            self._follow_rates()
            if pipeline is not self._last:
                self._last.here.free_gradients()
                self._last = pipeline
        self._warn_of_changes()
        constants, elsewhere = self._needed_by(pipeline)
        for name in constants:
            if self._contents.get(name) != eager.fingerprint(self._weights.tensors[name]):
                self._copy(name)
        self._fetch(elsewhere, pipeline)
        here.take_over(own)
        try:
            yield self._scope
        finally:
            own.take_over(here)

    def _copy(self, name: str) -> None:
        first_value = self._first_value(name)
        if tensors.find(self._scope, name) is None:
            tensors.store(self._scope, name, first_value)
        else:
            self._first.here.write({name: tensors.to_array(first_value)})
        if name not in self._weights.keyed:
            self._contents[name] = eager.fingerprint(self._weights.tensors[name])

    def _first_value(self, name: str) -> Tensor:
        """This rank's part of it."""
        tensor, type = self._weights.tensors[name], self._weights.type_of(name)
        region = self._region(name)
        is_lazy = eager.is_parameter(tensor) and not eager.has_data(tensor)
        array = drawn_region(tensor, type, region, self._seed, name) if is_lazy else None
        if array is None:
            whole = self._weights.first_value(name, self._seed)
            if not region.part:
                return whole
            array = region.of(tensors.to_array(whole))
        return tensors.from_array(np.ascontiguousarray(array), accelerator().place)

    def _region(self, name: str) -> Region:
        split, shape = self._first.program.splits.get(name), self._weights.type_of(name).shape
        return region_of(split, self._first.here.at.tensor, shape)

    def _needed_by(self, pipeline: Pipeline) -> tuple[list[str], list[str]]:
        """This rank's constants, and the weights that some rank reads but does not hold."""
        if pipeline.id not in self._needs:
            program, held = pipeline.program, self._first.program.holders
            read = sorted(program.given.intersection(n for op in program.ops for n in op.inputs))
            ops = (*self._first.program.ops, *program.ops)
            weights = {name for op in ops for name in op.overwrites}.union(self._weights.keyed)
            self._needs[pipeline.id] = (
                [n for n in read if n not in weights and pipeline.here.holds(n)],
                [
                    n
                    for n in read
                    if n in weights and not {*program.holders[n]} <= {*held.get(n, ())}
                ],
            )
        return self._needs[pipeline.id]

    def _fetch(self, names: Sequence[str], pipeline: Pipeline) -> None:
        """Such as a weight that only evaluation uses, and that training left on the first rank."""
        here, holders = self._first.here, self._first.program.holders
        for name in names:
            if name not in holders:
                if tensors.find(self._scope, name) is None:
                    self._copy(name)
                continue
            own = {name: here.read(name)} if holders[name][0] == here.at.pipeline else {}
            ranks = self._first.mesh.along(here.rank, "pipeline")
            shares = session.current().channels.gather_arrays(ranks, name, own, name)
            if pipeline.here.holds(name) and not here.holds(name):
                here.write(shares[holders[name][0]])

    def _warn_of_changes(self) -> None:
        """Unless the script has only copied the trainer's weights back to the Layer."""
        ignored = []
        for name, then in self._glimpses.items():
            if (now := eager.glimpse(tensor := self._weights.tensors[name])) != then:
                self._glimpses[name] = now
                if eager.has_data(tensor) and not np.array_equal(
                    self._region(name).of(np.asarray(tensor)), self._first.here.read(name)
                ):
                    ignored.append(name)
        for index, now in enumerate(map(optimizers.loaded_state, self._optimizers)):
            if now and now is not self._loaded[index]:
                self._loaded[index] = now
                warnings.warn(
                    "The optimizer was given a state after parallelize, but the trainer has its "
                    "own. Give it before parallelize, or use transpiler.load_checkpoint.",
                    TranspileWarning,
                    stacklevel=5,
                )
        if ignored:
            warnings.warn(
                f"The Layer's {some(ignored)} changed after parallelize, but the trainer has its "
                "own weights. Change those with transpiler.set_state_dict(trainer, weights, "
                "strict=False).",
                TranspileWarning,
                stacklevel=5,
            )

    def _follow_rates(self) -> None:
        """A step reads a scheduler itself, but not a rate that `set_lr` has changed."""
        for index, optimizer in enumerate(self._optimizers):
            now, then = optimizers.learning_rate(optimizer), self._rates[index]
            if now == then:
                continue
            if not (isinstance(now, float) and isinstance(then, float)):
                raise TranspileError(f"The optimizer's scheduler has been replaced. {AGAIN}")
            name, self._rates[index] = f"learning_rate_{index}", now
            if self._first.here.holds(name):
                self._first.here.write({name: np.array(now, self._first.program.types[name].dtype)})

    def _optimizer_state(self) -> dict[str, np.ndarray]:
        state, rank, arrays = holdings(self._first), self._first.here.rank, {}
        for optimizer in self._optimizers:
            for key, tensor in optimizers.state_of(optimizer, self._weights):
                if key in state:
                    if state[key].parts_on(rank):
                        arrays[key] = checked_array(key, tensor, state[key].type)
                elif any(key.startswith(f"{name}_") for name in self._first.program.gradients):
                    raise TranspileError(
                        f"The optimizer has the state `{key}`, for which its update in a graph has "
                        "no place. Give parallelize a new optimizer."
                    )
        return share_of(arrays, state, rank)
