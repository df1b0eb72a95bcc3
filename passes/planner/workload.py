"""What each segment of a program costs, in a form that prices any run of segments quickly."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import accumulate
from typing import NamedTuple

from passes.analysis.parameters import parameters_of
from passes.ir import BACKWARD, FORWARD, OPTIMIZE, Op, Program, Type
from passes.mesh import Mesh
from passes.ops.eager import REGION, regions_in, tape_elements
from passes.planner.kernels import Kernels
from passes.planner.network import Network
from passes.planner.prefix_sums import PrefixSums
from passes.planner.segments import Segments
from passes.planner.timings import Timings, joins_gradients, weight_gradients
from passes.planner.whole_batch import whole_costs
from passes.settings import Settings

Uses = defaultdict[str, set[int]]  # the segments that use each name


class Held(NamedTuple):
    """What a parameter or buffer costs each rank that holds it."""

    size: float  # with its gradient and its optimizer state
    gradient_size: float
    update_seconds: float


class Workload:
    """Lists of seconds are running totals: `forward[end] - forward[start]` is that of a stage."""

    def __init__(
        self,
        graph: Program,
        segments: Segments,
        kernels: Kernels,
        timings: Timings,
        settings: Settings,
        mesh: Mesh,
    ) -> None:
        self.segments, self.rates, self.settings = segments, settings.rates, settings
        self.count, self.network = segments.count, Network(settings, mesh)
        self.shards = mesh.data if settings.sharding else 1  # of each update and its state
        late = weight_gradients(kernels.graph)
        self.located = _locate(kernels.graph, segments, late)
        self.whole = whole_costs(graph, settings, self.network.replicas[-1], timings)
        once = [name for index in self.whole.seconds for name in graph.ops[index].outputs]
        self._add_up_seconds(graph, timings)
        tapes = {
            _tape_of(op): tape_elements(op, kernels.shapes) * Type("float32").item_bytes
            for op in regions_in(graph)
        }
        self._follow_values(kernels, {**kernels.sizes, **tapes, **dict.fromkeys(once, 0)}, late)
        self._hold_state(graph, kernels.sizes, timings)

    def _add_up_seconds(self, graph: Program, timings: Timings) -> None:
        forward, backward, weight = ([0.0] * self.count for _ in range(3))
        whole_seconds, whole_bytes = [0.0] * self.count, [0.0] * self.count
        for index, segment in self.located.items():
            if index in self.whole.seconds:
                whole_seconds[segment] += self.whole.seconds[index]
                whole_bytes[segment] += self.whole.bytes[index]
                continue
            seconds = timings.seconds[index]
            is_forward = graph.ops[index].role == FORWARD
            forward[segment] += seconds if is_forward else 0.0
            backward[segment] += seconds if self.settings.recompute or not is_forward else 0.0
            weight[segment] += timings.weight_seconds[index]
        self.forward, self.backward, self.weight, self.whole_seconds, self.whole_bytes = (
            list(accumulate(each, initial=0.0))
            for each in (forward, backward, weight, whole_seconds, whole_bytes)
        )
        self.passes = [sum(each) for each in zip(self.forward, self.backward, self.weight)]

    def _follow_values(self, kernels: Kernels, sizes: Mapping[str, int], late: set[str]) -> None:
        graph, storage = kernels.graph, kernels.storage
        values, gradients, kept, for_weights, self._state_uses = (Uses(set) for _ in range(5))
        stands_for: dict[str, tuple[str, ...]] = {}  # what copies of a value are made from
        self.scratch = [0.0] * self.count  # the most that one op needs while it runs
        made = set(graph.feeds)
        copied = iter(self.segments.copied)
        for index, segment in self.located.items():
            op = graph.ops[index]
            reads = op.inputs
            if not stands_for.keys().isdisjoint(reads):
                reads = tuple({s: None for name in reads for s in stands_for.get(name, (name,))})
            for name in reads:
                if name in graph.state:
                    self._state_uses[name].add(segment)
                elif name in values:
                    values[name].add(segment)
                elif name in gradients:
                    gradients[name].add(segment)
            fresh = [name for name in op.outputs if name and name not in graph.state]
            read = [storage.get(name, name) for name in kernels.read[index]]
            touched = {*read, *(storage.get(name, name) for name in fresh)}
            working = sum([sizes[name] for name in touched if name not in graph.state])
            self.scratch[segment] = max(self.scratch[segment], working)
            if op.role == FORWARD:
                made.update(fresh)
                if op.type == REGION:
                    kept[_tape_of(op)].add(segment)
                if next(copied):
                    stands_for.update(dict.fromkeys(fresh, reads))
                else:
                    values.update({name: {segment} for name in fresh})
                continue
            gradients.update({name: {segment} for name in fresh})
            for name in read:
                if name in made:
                    kept[name].add(segment)
                if name not in graph.state and not late.isdisjoint(fresh):
                    for_weights[name].add(segment)
        self.values, self.gradients, self.kept, self.for_weights = (
            PrefixSums(self.count, uses, sizes) for uses in (values, gradients, kept, for_weights)
        )
        if self.settings.recompute:
            self._keep_checkpoints(graph, sizes, kept)

    def _keep_checkpoints(self, graph: Program, sizes: Mapping[str, int], kept: Uses) -> None:
        """Between two checkpoints, all values exist again at once during the backward pass."""
        checkpoints, feeds = set(self.settings.checkpoints), set(graph.feeds)
        saved, runs = Uses(set), [0.0]
        runs_of: list[set[int]] = [set() for _ in range(self.count)]
        for index, segment in self.located.items():
            op = graph.ops[index]
            if op.role == FORWARD:
                runs[-1] += sum(sizes[name] for name in op.outputs if name in kept)
                runs_of[segment].add(len(runs) - 1)
                if op.type == REGION:  # which is never run again
                    saved[_tape_of(op)].add(segment)
                for name in (*op.inputs, *op.outputs):
                    if name in feeds or (name in checkpoints and name in op.outputs):
                        saved[name].add(segment)
                if not checkpoints.isdisjoint(op.outputs):
                    runs.append(0.0)
        self._saved = PrefixSums(self.count, saved, sizes)
        self._remade = [max((runs[run] for run in each), default=0.0) for each in runs_of]

    def _hold_state(self, graph: Program, sizes: Mapping[str, int], timings: Timings) -> None:
        updates = {index: op for index, op in enumerate(graph.ops) if op.role == OPTIMIZE}
        parameter_of = parameters_of(list(updates.values()), graph)
        seconds: dict[str | None, float] = defaultdict(float)
        optimizer_state: dict[str | None, float] = defaultdict(float)
        self.updates_meet = False  # as for a global norm: no rank updates before all have ended
        for index, op in updates.items():
            about = {parameter_of[name] for name in op.inputs if name in parameter_of}
            self.updates_meet |= len(about) > 1
            seconds[about.pop() if len(about) == 1 else None] += timings.seconds[index]
        for name, state in graph.state.items():
            if state.kind == "optimizer":
                optimizer_state[parameter_of.get(name)] += sizes[name]
        self.optimizer_bytes = sum(optimizer_state.values())
        self.common = Held(optimizer_state[None], 0.0, seconds[None])
        self.held: dict[str, Held] = {}
        for name, state in graph.state.items():
            if state.kind != "optimizer":
                is_narrow = graph.types[name].is_narrow
                summed = 2 * sizes[name] if is_narrow else sizes[name]
                gradient = summed if name in graph.gradients else 0
                size = sizes[name] + gradient + optimizer_state[name] / self.shards
                if self.settings.amp and state.kind == "parameter" and not is_narrow:
                    size += sizes[name] / 2  # its 16-bit copy
                self.held[name] = Held(size, gradient, seconds[name] / self.shards)
        self.state_uses = uses = {name: self._state_uses.get(name, {0}) for name in self.held}
        self.state, self.gradient_bytes, self.update = (
            PrefixSums(self.count, uses, {name: each[field] for name, each in self.held.items()})
            for field in range(3)
        )

    def activations(self, start: int, end: int) -> float:
        """The bytes that a stage keeps for each micro-batch between its two passes."""
        if not self.settings.recompute:
            return self.kept.within(start, end)
        received = sum([link.size for link in self.values.entering(start, end)])
        return self._saved.within(start, end) + received

    def transient(self, start: int, end: int) -> float:
        """The bytes that a stage needs only while one of its tasks runs."""
        size = max(self.scratch[start:end])
        if self.settings.recompute:
            size += min(max(self._remade[start:end]), self.kept.within(start, end))
        return size


def _tape_of(region: Op) -> str:
    return f"{region.outputs[0]}@TAPE"


def _locate(graph: Program, segments: Segments, late: set[str]) -> dict[int, int]:
    """The segment of each forward and backward op, by its index, as `PlaceStages` will have it."""
    ops, last = graph.ops, segments.count - 1
    located = dict(zip((i for i, op in enumerate(ops) if op.role == FORWARD), segments.segment))
    by_key = {ops[index].key: segment for index, segment in located.items()}
    used_on: dict[str, int] = {}
    backward: list[tuple[int, int]] = []
    for index in reversed(range(len(ops))):
        op = ops[index]
        if op.role == BACKWARD and not joins_gradients(op, late):
            users = (used_on[name] for name in op.outputs if name in used_on)
            segment = max(users, default=last) if op.forward is None else by_key[op.forward]
            for name in op.inputs:
                used_on[name] = max(segment, used_on.get(name, 0))
            backward.append((index, segment))
    located.update(reversed(backward))
    return located
