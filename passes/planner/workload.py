"""What each segment of a program costs, in a form that prices any run of segments quickly."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Collection, Mapping
from itertools import accumulate, pairwise
from operator import sub

from passes.analysis.dataflow import forward_ops
from passes.analysis.recomputed import Recomputed
from passes.ir import BACKWARD, FORWARD, Op, Program, Type
from passes.mesh import Mesh
from passes.ops.eager import REGION, regions_in, tape_elements
from passes.planner.experts import ExpertCosts
from passes.planner.held import Unshared, Whole
from passes.planner.kernels import Kernels
from passes.planner.network import HOST_BYTES_PER_SECOND, Network
from passes.planner.prefix_sums import PrefixSums
from passes.planner.remade import Remade
from passes.planner.segments import Segments
from passes.planner.timings import Timings, joins_gradients, weight_gradients
from passes.planner.whole_batch import WholeBatch
from passes.rewrites.graph.fuse_attention import runs_of_heads
from passes.rewrites.graph.heads import chunk_of
from passes.settings import Settings

Uses = defaultdict[str, set[int]]  # the segments that use each name
_SCORES_AT_ONCE = 2  # with their mask or their gradient. The other kernels work in place.
_CHUNKS_AT_ONCE = 2  # of a head: an op's operand and result. Mixed precision adds 16-bit copies.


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
        whole_batch: WholeBatch,
    ) -> None:
        self.segments, self.rates, self.settings = segments, settings.rates, settings
        self.count, self.network = segments.count, Network(settings, mesh)
        self._kernels, self._timings = kernels, timings
        late = weight_gradients(kernels.graph)
        self.located = _locate(kernels.graph, segments, late)
        self.whole = whole_batch.costs(settings, self.network.replicas[-1], timings)
        once = [name for index in self.whole.seconds for name in graph.ops[index].outputs]
        self._tapes = {
            _tape_of(op): tape_elements(op, kernels.shapes) * Type("float32").item_bytes
            for op in regions_in(graph)
        }
        self._sizes = {**kernels.sizes, **self._tapes, **dict.fromkeys(once, 0)}
        self._logits = {name for head in kernels.heads for name in head.inner}
        self._follow_values(kernels, self._sizes, late)
        self.unshared = Unshared(graph, kernels.sizes, timings, settings.amp)
        self.common, self.updates_meet = self.unshared.common, self.unshared.updates_meet
        self.experts = ExpertCosts(graph, kernels, timings, self.rates)
        parameters = self.unshared.parameters.keys()
        self._of_experts = parameters & self.experts.weights.keys()
        groups = parameters, parameters - self._of_experts, self._of_experts
        self._totals = [self.unshared.total(sorted(names)) for names in groups]
        self.recomputed, self.gathered = Recomputed(), frozenset[str]()
        made = {name for op in forward_ops(graph) for name in op.outputs}
        self._drop(made.difference(settings.checkpoints) if settings.recompute is True else ())
        self._hold_state()
        self._add_up()

    def dropping(self, recomputed: Recomputed) -> Workload:
        other = copy.copy(self)
        other.recomputed = recomputed
        other._drop(recomputed.values)
        other._add_up()
        return other

    def holding(self, network: Network, gathered: frozenset[str] = frozenset()) -> Workload:
        """With the state shared out among its groups, and some weights whole throughout a step."""
        other = copy.copy(self)
        other.network, other.gathered = network, gathered
        other._hold_state()
        other._add_up()
        return other

    def totals(self, network: Network) -> tuple[Whole, Whole]:
        """Of the parameters that are on all replicas but for sharding, and of those dealt out."""
        everything, rest, experts = self._totals
        return (everything, Whole()) if network.expert_degree == 1 else (rest, experts)

    def _add_up(self) -> None:
        ops, timings = self._kernels.graph.ops, self._timings
        added = defaultdict[int, float](float)
        forward, backward, weight = ([0.0] * self.count for _ in range(3))
        whole_seconds, whole_bytes = [0.0] * self.count, [0.0] * self.count
        products = {head.attrs["product"] for head in self._kernels.heads}
        self.dispatched = [0.0] * self.count  # the bytes that go to experts and back
        for index, seconds, weight_seconds in self.experts.added(self.network):
            added[index] += seconds
            weight[self.located[index]] += weight_seconds
        for index, sizes in self.experts.sent.items():
            leaving = sum(sizes) * (1 - 1 / self.network.expert_degree)
            self.dispatched[self.located[index]] += leaving * (1 + (index in self.repeated))
        for index, segment in self.located.items():
            if index in self.whole.seconds:
                whole_seconds[segment] += self.whole.seconds[index]
                whole_bytes[segment] += self.whole.bytes[index]
                continue
            seconds = timings.seconds[index] + added.get(index, 0.0)
            is_forward = ops[index].role == FORWARD
            is_repeated = index in self.repeated or ops[index].key in products
            forward[segment] += seconds if is_forward else 0.0
            backward[segment] += seconds if is_repeated or not is_forward else 0.0
            weight[segment] += timings.weight_seconds[index]
        gathers, scatters = self._traffic()
        both = [a + b for a, b in zip(gathers, scatters)]
        copies = [(b - a) / HOST_BYTES_PER_SECOND for a, b in pairwise(self.on_host.before)]
        for tasks, between_ranks, beside in (
            (forward, gathers, 0.0),
            (backward, both, sum(weight)),
        ):
            work = sum(tasks) + beside
            for traffic in (between_ranks, copies):
                share = self.network.exposed(sum(traffic), work)
                tasks[:] = [own + share * added for own, added in zip(tasks, traffic)]
        self.forward, self.backward, self.weight, self.whole_seconds, self.whole_bytes = (
            list(accumulate(each, initial=0.0))
            for each in (forward, backward, weight, whole_seconds, whole_bytes)
        )
        self._working_sets = [a + b for a, b in zip(self.scratch, self._in_transit)]
        parts = zip(self._working_sets, self._remade, self._saved.before[1:])
        self._peaks = [sum(each) for each in parts]  # by segment, with all that is kept up to it
        self.passes = [sum(each) for each in zip(self.forward, self.backward, self.weight)]

    def _traffic(self) -> tuple[list[float], list[float]]:
        """By segment: the seconds of gathering its weights once, and of scattering gradients."""
        weights, gradients = [0.0] * self.count, [0.0] * self.count
        for name, whole in self.sharded.items():
            for segment in self.state_uses[name]:
                weights[segment] += 0.0 if name in self.gathered else whole.read
                gradients[segment] += whole.gradient
        gather, scatter = self.network.gather_weights, self.network.scatter_gradients
        return _spread(gather(sum(weights)), weights), _spread(scatter(sum(gradients)), gradients)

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
            self.scratch[segment] = max(
                self.scratch[segment], self._working(touched) + _scores(op, kernels)
            )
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
            for name in (each for each in read if each not in self._logits):
                if name in made:
                    kept[name].add(segment)
                if name not in graph.state and not late.isdisjoint(fresh):
                    for_weights[name].add(segment)
        self.values, self.gradients, self.kept, self.for_weights = (
            PrefixSums(self.count, uses, sizes) for uses in (values, gradients, kept, for_weights)
        )
        self._needed = kept

    def _working(self, touched: set[str]) -> float:
        """The bytes that exist while an op runs, apart from the state."""
        state, size = self._kernels.graph.state, 0.0
        for name in touched.intersection(self._logits):
            words = self._kernels.shapes[name][-1]
            chunks = _CHUNKS_AT_ONCE + self.settings.amp
            size = max(size, chunks * self._sizes[name] * min(chunk_of(words) / words, 1))
        return size + sum([self._sizes[n] for n in touched - self._logits if n not in state])

    def _drop(self, dropped: Collection[str]) -> None:
        self.repeated: Collection[int] = ()
        self._remade = [0.0] * self.count
        self.recomputes, saved = bool(dropped), dict(self._needed)
        if dropped:
            # A region is never run again.
            results = {name for op in regions_in(self._kernels.graph) for name in op.outputs}
            remade = Remade(self._kernels, self.located, self._needed, set(dropped) - results)
            saved = remade.saved | {name: self._needed[name] for name in self._tapes}
            self.repeated, self._remade = remade.ops, remade.live(self._sizes, self.count)
        self._offloaded = self._results_of(self.recomputed)
        by_block = defaultdict[int, float](float)
        on_host = {name: saved.pop(name) for name in self._offloaded if name in saved}
        for name in on_host:
            by_block[self._offloaded[name]] += self._sizes[name]
        self._on_their_way = 2 * max(by_block.values(), default=0.0)
        self.on_host = PrefixSums(self.count, on_host, self._sizes)
        is_plain = not (dropped or on_host)
        self._saved = self.kept if is_plain else PrefixSums(self.count, saved, self._sizes)

    def offloaded_bytes(self, recomputed: Recomputed) -> float:
        """Of a micro-batch, at most."""
        return sum(self._sizes[name] for name in self._results_of(recomputed))

    def _results_of(self, recomputed: Recomputed) -> dict[str, int]:
        """What it offloads, with the block of each."""
        ops = (op for op in forward_ops(self._kernels.graph) if op.key in recomputed.offloaded)
        storage, blocks = self._kernels.storage, recomputed.blocks
        return {storage.get(n, n): blocks[op.key] for op in ops for n in op.outputs if n}

    def _hold_state(self) -> None:
        parameters, network = self.unshared.parameters, self.network
        dealt = self._of_experts if network.expert_degree > 1 else ()
        self.sharded = {name: whole for name, whole in parameters.items() if name not in dealt}
        self.held = self.unshared.buffers | {
            name: whole.dealt(network)
            if name in dealt
            else whole.shared_out(network, name in self.gathered)
            for name, whole in parameters.items()
        }
        names = sorted(self.gathered)  # they travel once a step, which is as often as an update
        sizes = [self.unshared.parameters[name].read for name in names]
        for name, seconds in zip(names, _spread(self.network.gather_weights(sum(sizes)), sizes)):
            seconds += self.held[name].update_seconds
            self.held[name] = self.held[name]._replace(update_seconds=seconds)
        self.state_uses = uses = {name: self._state_uses.get(name, {0}) for name in self.held}
        self._in_transit = [0.0] * self.count  # a whole weight, and its whole gradient
        has_weights, has_gradients = (self.network.parts(stage) > 1 for stage in (3, 2))
        self.expert_gradients = [0.0] * self.count
        for name in sorted(dealt):
            share = parameters[name].gradient / network.expert_degree
            self.expert_gradients[min(uses[name])] += share
        for name, whole in self.sharded.items():
            size = has_weights * whole.read + has_gradients * whole.gradient
            for segment in uses[name]:
                self._in_transit[segment] = max(self._in_transit[segment], size)
        self.state, self.gradient_bytes, self.update = (
            PrefixSums(self.count, uses, {name: each[field] for name, each in self.held.items()})
            for field in range(3)
        )

    def activations(self, start: int, end: int) -> float:
        """The bytes that a stage keeps for each micro-batch between its two passes."""
        received = self.values.entering(start, end)
        if self.recomputes:
            stay = [link.size for link in received if link.name not in self._offloaded]
            return self._saved.within(start, end) + sum(stay)
        # A head that a cut parts is not chunked.
        logits = sum([link.size for link in received if link.name in self._logits])
        return self._saved.within(start, end) + logits

    def transient(self, start: int, end: int, split: bool = False) -> float:
        """The bytes that a stage needs only while one of its tasks runs.

        What its later segments keep is not there then, unless a `split` backward pass holds it.
        """
        peaks, kept = self._peaks, self._saved.before
        if split:
            size = max(map(sub, peaks[start:end], kept[start + 1 : end + 1]))
        else:
            size = max(max(peaks[start:end]) - kept[end], 0.0)
        if self.recomputes:  # which stops at the stage's inputs
            size = min(size, max(self._working_sets[start:end]) + self.kept.within(start, end))
        if self._on_their_way:
            size += min(self._on_their_way, self.on_host.within(start, end))
        return size


def _scores(op: Op, kernels: Kernels) -> float:
    """The bytes that attention works in, where no flash kernel runs."""
    if "keeps_scores" not in op.attrs or op.type.startswith("flash"):
        return 0.0
    (rows, queries, heads, _), (_, keys, key_heads, _) = (kernels.shapes[n] for n in op.inputs[:2])
    runs = 1 if op.attrs["keeps_scores"] else runs_of_heads(key_heads)
    return _SCORES_AT_ONCE * rows * heads * queries * keys * Type("float32").item_bytes / runs


def _spread(total: float, shares: list[float]) -> list[float]:
    rate = total and total / sum(shares)
    return [rate * each for each in shares]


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
