"""What the weights and the optimizer's state cost the ranks that hold them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from passes.analysis.parameters import parameters_of
from passes.ir import OPTIMIZE, Program
from passes.planner.network import HOST_BYTES_PER_SECOND, Network
from passes.planner.timings import Timings


class Held(NamedTuple):
    """What a parameter or buffer costs each rank that holds it."""

    size: float  # with its gradient and its optimizer state
    gradient_size: float  # before replicas share it out
    update_seconds: float


class Whole(NamedTuple):
    """The same where no replicas share it out."""

    weight: float = 0.0  # with any 16-bit copy
    read: float = 0.0  # the one of those two that kernels read
    gradient: float = 0.0
    optimizer: float = 0.0
    update_seconds: float = 0.0

    def shared_out(self, network: Network, is_gathered: bool = False) -> Held:
        updates, gradients, weights = network.parts(1), network.parts(2), network.weight_parts
        is_gathered |= weights > network.parts(3)
        size = self.weight / weights + self.gradient / gradients + is_gathered * self.read
        state, seconds = self._of_optimizer(network)
        return Held(size + state / updates, self.gradient, seconds / updates)

    def dealt(self, network: Network) -> Held:
        """For an expert's, on the average replica. Its gradient is summed apart from the others."""
        (state, seconds), degree = self._of_optimizer(network), network.expert_degree
        return Held((self.weight + self.gradient + state) / degree, 0.0, seconds / degree)

    def _of_optimizer(self, network: Network) -> tuple[float, float]:
        """Its bytes on the device, and its seconds."""
        if network.offloads:
            return 0.0, self.update_seconds + self.optimizer / HOST_BYTES_PER_SECOND
        return self.optimizer, self.update_seconds


class Unshared:
    def __init__(
        self, graph: Program, sizes: Mapping[str, int], timings: Timings, is_mixed: bool
    ) -> None:
        updates = {index: op for index, op in enumerate(graph.ops) if op.role == OPTIMIZE}
        parameter_of = parameters_of(list(updates.values()), graph)
        seconds: dict[str | None, float] = defaultdict(float)
        optimizer: dict[str | None, float] = defaultdict(float)
        self.updates_meet = False  # as for a global norm: no rank updates before all have ended
        for index, op in updates.items():
            about = {parameter_of[name] for name in op.inputs if name in parameter_of}
            self.updates_meet |= len(about) > 1
            seconds[about.pop() if len(about) == 1 else None] += timings.seconds[index]
        for name, state in graph.state.items():
            if state.kind == "optimizer":
                optimizer[parameter_of.get(name)] += sizes[name]
        self.common = Held(optimizer[None], 0.0, seconds[None])
        self.parameters: dict[str, Whole] = {}
        self.buffers: dict[str, Held] = {}
        for name, state in graph.state.items():
            size, is_narrow = sizes[name], graph.types[name].is_narrow
            if state.kind == "parameter":
                gradient = (1 + is_narrow) * size if name in graph.gradients else 0
                copy = size / 2 if is_mixed and not is_narrow else 0
                rest = gradient, optimizer[name], seconds[name]
                self.parameters[name] = Whole(size + copy, copy or size, *rest)
            elif state.kind != "optimizer":
                self.buffers[name] = Held(size, 0.0, seconds[name])

    def total(self, names: Iterable[str]) -> Whole:
        return Whole(*map(sum, zip(*map(self.parameters.__getitem__, names))))
