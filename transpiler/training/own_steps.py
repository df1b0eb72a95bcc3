"""Calls the `step` of an optimizer that has its own, once the graph has made the gradients.

Where that is seen to give the same, each rank steps only the parameters that it holds. Otherwise
the ranks gather the whole model, and all step all of it.
"""

import contextlib
import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from passes.ir import Type
from transpiler.bindings import eager_access, eager_memory, tensors
from transpiler.cluster import session
from transpiler.cluster.all_gather import all_gather
from transpiler.devices import accelerator
from transpiler.runtime.pipeline import Pipeline
from transpiler.tracing.optimizers import parameters_of
from transpiler.tracing.weights import LayerWeights
from transpiler.training import independence
from transpiler.training.own_state import OwnState, as_array
from transpiler.training.shares import Share

_LOG = logging.getLogger("transpiler")
_TASK = "the optimizer's own step"
Holders = dict[str, tuple[int, ...]]  # the pipeline ranks of each parameter


class OwnStep:
    def __init__(self, optimizer: Any, label: str, weights: LayerWeights) -> None:
        self.optimizer, self._label, self._weights = optimizer, label, weights
        self._settings = {k: x.value for k, x in self.state.entries().items() if not x.parameter}
        self._pipeline: Pipeline | None = None  # that the state is laid out for
        self._holders: Holders | None = None  # None while every rank has all the state

    @property
    def state(self) -> OwnState:
        return OwnState(self.optimizer, self._label, self._names())

    def step(
        self,
        pipeline: Pipeline,
        unused: Collection[str],
        gathered: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """Every rank calls it. `unused` are the parameters that have no gradient."""
        self.lay_out_for(pipeline)
        here, runner = pipeline.here, pipeline.here.last_runner
        assert runner is not None
        own = {name: self._weights.tensors[name] for name in self._names().values()}
        names = sorted(runner.program.gradients.keys() & own.keys() - {*unused})
        values = {
            name: runner.interpreter.values[runner.program.gradients[name]]
            for name in filter(here.holds, names)
        }
        with contextlib.ExitStack() as stack:
            if is_together := self._holders is None and len(here.own_replica) > 1:
                values = _whole_gradients(values, pipeline)
                stack.enter_context(gathered())
            else:
                stack.enter_context(_as_the_trainers(own.values()))
            stack.enter_context(_with_gradients(own, values))
            if is_together or len(here.own_replica) == 1:
                self.optimizer.step()
            else:
                independence.step_with_norm(self.optimizer, self._squares(own, pipeline))

    def lay_out_for(self, pipeline: Pipeline) -> None:
        if pipeline is self._pipeline:
            return
        names, program = self._names(), pipeline.program
        holders: Holders | None = {n: program.holders.get(n, (0,)) for n in names.values()}
        assert holders is not None
        groups = [{n for n in holders if rank in holders[n]} for rank in range(program.ranks)]
        is_split = any(program.sharding_of(name).is_sharded for name in holders)
        if len(pipeline.here.own_replica) == 1:
            holders = None
        elif is_split or not independence.steps_apart(self.optimizer, names, groups):
            holders = None
            if self._pipeline is None and pipeline.here.rank == 0:
                _LOG.warning(
                    f"{type(self.optimizer).__name__}'s own `step` needs more than a rank's part "
                    "of the model, so every rank gathers all weights and gradients for it."
                )
        if holders != self._holders:
            self._share_out()
        self._pipeline, self._holders = pipeline, holders

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        added = self._share_out()
        try:
            yield
        finally:
            state = self.state
            for key in added:
                state.put(key, None)

    def saved(self, expected: Mapping[str, Type]) -> tuple[dict[str, Type], dict[str, np.ndarray]]:
        """The types of all its state, with what is to be loaded, and this rank's part of it."""
        own, state = {key: as_array(value) for key, value in self._held().items()}, self.state
        with all_gather(_TASK) as found:
            found.own = {key: (each.dtype.name, each.shape) for key, each in own.items()}
        types = {
            key: Type(dtype.replace("uint16", "bfloat16"), tuple(shape))
            for each in found.all
            for key, (dtype, shape) in each.items()
        }
        return {key: each for key, each in expected.items() if state.is_own(key)} | types, own

    def is_everywhere(self, key: str) -> bool:
        return self._holders is None or self.state.parameter_of(key) is None

    def load(self, arrays: Mapping[str, np.ndarray]) -> None:
        state = self.state
        for key, array in arrays.items():
            state.put(key, array)
            self._settings.pop(key, None)

    def _names(self) -> dict[int, str]:
        return {id(each): self._weights.name_of(each) for each in parameters_of(self.optimizer)}

    def _held(self) -> dict[str, Any]:
        """What is up to date on this rank. A number that no step has changed is a setting."""
        rank = self._pipeline.here.at.pipeline if self._pipeline else 0
        return {
            key: value
            for key, (parameter, _, value) in self.state.entries().items()
            if not (parameter and self._holders) or rank in self._holders[parameter]
            if not isinstance(value, int | float) or self._settings.get(key) != value
            if isinstance(value, int | float | np.ndarray | np.number)
            or eager_memory.has_data(value)
        }

    def _share_out(self) -> list[str]:
        """Gives each rank the others' state. Returns the keys that are new to this one."""
        if self._holders is None or self._pipeline is None:
            return []
        held, before = self._held(), self.state.entries().keys()
        own = {key: as_array(value) for key, value in held.items()}
        ranks = self._pipeline.here.own_replica
        found = session.current().channels.gather_arrays(ranks, "its state", own, _TASK)
        others = {key: x for each in found for key, x in each.items() if key not in held}
        self.load(others)
        return [key for key in others if key not in before]

    def _squares(self, own: Mapping[str, Any], pipeline: Pipeline) -> float:
        if independence.global_clip_of(self.optimizer) is None:
            return 0.0
        here, holders = pipeline.here, self._holders or {}
        first = (name for name in own if holders[name][0] == here.at.pipeline)
        with all_gather(_TASK, here.own_replica) as found:
            found.own = sum(independence.squares_of(own[name]) for name in first)
        return float(sum(found.all))


def _whole_gradients(own: Mapping[str, tensors.Tensor], pipeline: Pipeline) -> dict[str, Any]:
    here, program, arrays = pipeline.here, pipeline.program, {}
    for name, dense in own.items():
        array, sharding = tensors.to_array(dense), program.sharding_of(name)
        if sharding.is_sharded:
            array = here.gathered(array, sharding, program.types[name], _TASK)
        if here.rank == here.leader:
            arrays[name] = array
    found = session.current().channels.gather_arrays(here.own_replica, "gradients", arrays, _TASK)
    place = accelerator().place
    return {name: tensors.from_array(x, place) for each in found for name, x in each.items()}


@contextlib.contextmanager
def _with_gradients(parameters: Mapping[str, Any], gradients: Mapping[str, Any]) -> Iterator[None]:
    """The script's own are put back."""
    kept = {name: x.grad.clone() for name, x in parameters.items() if x.grad is not None}
    for name, parameter in parameters.items():
        if name in gradients:
            parameter.grad = eager_memory.viewing(gradients[name]).astype(parameter.dtype).clone()
        elif name in kept:
            parameter.grad = None
    try:
        yield
    finally:
        for name in {*gradients, *kept}:
            parameters[name].grad = kept.get(name)


@contextlib.contextmanager
def _as_the_trainers(parameters: Collection[Any]) -> Iterator[None]:
    """The writes are not the script's, which the ranks would have to compare."""
    try:
        with eager_access.overlooking_writes():
            yield
    finally:
        Share.overlook_changes(parameters)
