"""One rank's part in a pipeline: where it stands, what it holds, and how far it has come."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from passes.errors import CheckpointError, TranspileError
from passes.ir import Program, Type
from passes.mesh import WITHIN_REPLICA, Mesh
from passes.sharding import Sharding
from transpiler.bindings import tensors
from transpiler.bindings.arrays import array_dtype
from transpiler.bindings.executor import Scope
from transpiler.cluster import session
from transpiler.devices import accelerator
from transpiler.runtime import freshness
from transpiler.runtime.regions import joined
from transpiler.runtime.runner import Runner


class RankState:
    def __init__(self, program: Program, mesh: Mesh, rank: int) -> None:
        self.rank, self.at, self._program = rank, mesh.coordinates(rank), program
        self._mesh, self.world = mesh, mesh.ranks()
        self.replicas = [mesh.ranks(data=[replica]) for replica in range(mesh.data)]
        self.own_replica = self.replicas[self.at.data]
        self.leader = mesh.along(rank, *WITHIN_REPLICA)[0]  # of the ranks that run its stages
        self.types = program.types_on(self.at)  # of what this rank has
        self.offloaded = frozenset(name for name, each in program.state.items() if each.on_host)
        self.scope: Scope | None = None  # where the startup program ran
        self.steps = self.evaluations = 0  # taken so far
        self.was_fed = False  # for training
        self.is_torn = False  # some of the state has changed since step `steps`, and some not yet
        self.runners: dict[Any, Runner] = {}  # bound to the scope's variables
        self.last_runner: Runner | None = None  # of the latest training step
        self.last_seconds = 0.0
        self.metrics: Callable[..., dict[str, float]] | None = None  # a trainer's, of that step
        weights = {name for name, state in program.state.items() if state.kind != "optimizer"}
        self.held = frozenset(filter(self.holds, weights))
        changed = weights.intersection(name for op in program.ops for name in op.overwrites)
        self.changed_elsewhere = changed - self.held
        self.loaded: set[str] = set()  # by `write`, since the startup program ran

    def holds(self, name: str) -> bool:
        """Whether this rank's scope has a tensor of that name."""
        sharding = self._program.sharding_of(name)
        return self.at.pipeline in sharding.pipeline and sharding.reaches(self.at)

    def holds_whole(self, name: str) -> bool:
        return self.holds(name) and not self._program.sharding_of(name).is_sharded

    def gathered(
        self,
        part: np.ndarray | None,
        sharding: Sharding,
        type: Type,
        task: str,
        lengths: Mapping[str, int] | None = None,
    ) -> np.ndarray:
        """The whole array, on the host. All the ranks that it is spread over call this."""
        ranks = self._mesh.along(self.rank, *sharding.spread_over)
        own = {} if part is None else {"": part}
        found = session.current().channels.gather_arrays(ranks, "their parts", own, task)
        parts = {rank: arrays[""] for rank, arrays in zip(ranks, found) if arrays}
        return joined(parts, sharding, self._mesh, type.shape, lengths)

    def tear(self) -> None:
        self.is_torn = True

    def reach(self, steps: int) -> None:
        """The state is now that of a whole number of steps."""
        self.steps = steps
        self.is_torn = False

    def is_blank(self, placeholders: Collection[str]) -> bool:
        """Whether there are placeholders, and nothing has replaced those that this rank holds."""
        if not placeholders or self.steps or self.loaded:
            return False
        return freshness.all_zero(self.scope, filter(self.holds, placeholders))

    def started_scope(self, call: str) -> Scope:
        if self.scope is None:
            raise TranspileError(f"Run the startup program, after minimize, before {call}.")
        return self.scope

    def take_over(self, other: "RankState") -> None:
        """Goes on from where another pipeline on the same weights has come to."""
        self.scope, self.steps, self.evaluations = other.scope, other.steps, other.evaluations
        self.was_fed, self.is_torn = other.was_fed, other.is_torn
        self.last_runner, self.last_seconds = other.last_runner, other.last_seconds
        self.metrics = other.metrics

    def free_gradients(self) -> None:
        """For when another program is to train the same weights. A step makes them anew."""
        for runner in self.runners.values():
            runner.interpreter.values.clear()
            runner.interpreter.host.buckets.clear()

    def read(self, name: str) -> np.ndarray:
        """A copy, on the host, of a tensor that this rank holds."""
        type = self.types[name]
        if type.size == 0:  # a placeholder, such as the one for a GPU's LSTM's scratch data
            return np.zeros(type.shape, array_dtype(type.dtype))
        tensor = tensors.find(self.scope, name)
        if tensor is None:
            raise CheckpointError(
                f"`{name}` has no value. Run the startup program, or load it, first."
            )
        array = tensors.to_array(tensor)
        if array.shape != type.shape or array.dtype != array_dtype(type.dtype):
            raise CheckpointError(
                f"`{name}` is declared as {type}, but the scope has {array.dtype}"
                f"{list(array.shape)}. Change weights with set_state_dict, which checks them."
            )
        return array

    def memory(self, name: str) -> np.ndarray | None:
        """A held tensor itself, with no copy, if it is on the host and as it was declared."""
        type, tensor = self.types[name], tensors.find(self.scope, name)
        if tensor is None or not tensor._place().is_cpu_place():
            return None
        found = tensors.DTYPE_NAMES[tensor._dtype()], tuple(tensor.shape())
        is_as_declared = found == (type.dtype, type.shape)
        return tensors.memory_of(tensor, array_dtype(type.dtype)) if is_as_declared else None

    def write(self, arrays: Mapping[str, np.ndarray], filled: Collection[str] = ()) -> None:
        """Overwrites tensors in place, so that views of their memory stay valid.

        The arrays of those that are `filled` are their own `memory`, and need no copy.
        """
        scope, device = self.started_scope("loading weights"), accelerator()
        was_torn, self.is_torn = self.is_torn, True
        self.loaded.update(arrays)
        freshness.mark_fresh(scope, arrays)
        for name, array in arrays.items():
            if array.size and name not in filled:
                place = device.host_place if name in self.offloaded else device.place
                scope.var(name).get_tensor().set(np.asarray(array, order="C"), place)
        self.is_torn = was_torn
