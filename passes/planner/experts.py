"""What dealing out the experts changes in the time of a task."""

from collections import defaultdict
from collections.abc import Iterator

from passes.analysis.dataflow import forward_ops
from passes.analysis.flops import flops_of, products_in
from passes.analysis.sharding.experts import dealt_weights, ops_at_the_experts
from passes.hardware import Hardware
from passes.ir import FORWARD, Op, Program
from passes.ops.experts import BY_EXPERT, weights_of
from passes.planner.kernels import Kernels
from passes.planner.network import Network
from passes.planner.timings import Timings


class ExpertCosts:
    """By the op's index. Routing is taken to be even: a replica gets as many rows as it sends."""

    def __init__(self, graph: Program, kernels: Kernels, timings: Timings, rates: Hardware) -> None:
        self.weights = dealt_weights(graph, 1)
        self._timings = timings
        self._for_rows: dict[int, float] = {}  # the share of its time that its weights do not cause
        self.sent: dict[int, list[int]] = defaultdict(list)  # the bytes of each all-to-all
        if not self.weights:
            return
        forward = {op.key: op for op in forward_ops(graph)}
        sent = defaultdict[int | None, list[str]](list)
        for key, name in _crossings(graph):
            sent[key].append(name)
        learning = set(graph.primals.values())
        for index, op in enumerate(graph.ops):
            is_forward = op.role == FORWARD
            for name in sent.get(op.key if is_forward else op.forward, ()):
                if is_forward or name in learning:
                    self.sent[index].append(kernels.sizes[name])
            if op.type in BY_EXPERT:
                total = timings.seconds[index] + timings.weight_seconds[index]
                own = op if is_forward else forward[op.forward]
                least = _seconds_for_rows(own, kernels, rates) * (is_forward or products_in(op))
                self._for_rows[index] = min(least / total, 1.0) if total else 1.0

    def added(self, network: Network) -> Iterator[tuple[int, float, float]]:
        """For each op, what is added to the two parts of its `Timings`. It may be negative."""
        if (degree := network.expert_degree) == 1:
            return
        for index, sizes in self.sent.items():
            yield index, sum(map(network.exchange_rows, sizes)), 0.0
        for index, share in self._for_rows.items():
            saved = (1 - share) * (1 - 1 / degree)
            seconds = self._timings.seconds[index], self._timings.weight_seconds[index]
            yield index, -saved * seconds[0], -saved * seconds[1]


def _seconds_for_rows(op: Op, kernels: Kernels, rates: Hardware) -> float:
    rows = {*op.inputs, *op.outputs}.difference(weights_of(op))
    moving = sum(kernels.sizes[name] for name in rows) / rates.memory_bytes_per_second
    flops = flops_of(op, kernels.shapes)
    computing = flops and flops / rates.flops_per_second.of(kernels.dtype_of(op))
    return max(moving, computing) if rates.is_accelerator else moving + computing


def _crossings(graph: Program) -> Iterator[tuple[int | None, str]]:
    """Each value that goes to the experts or comes back, with the key of its first reader.

    The experts' numbers stand for the counts that go ahead.
    """
    mixtures, ops = ops_at_the_experts(graph), forward_ops(graph)
    there = {name for op in ops if op.key in mixtures for name in op.outputs}
    crossed: set[str] = set()
    for op in ops:
        for name in op.inputs:
            has_rows = not graph.types[name].is_static and name not in crossed
            if has_rows and (op.key in mixtures) != (name in there):
                crossed.add(name)
                yield op.key, name
