"""Decides what the tensor ranks split.

It sweeps from the loss to the inputs. A product with a weight whose result is wanted whole offers
to sum over parts, and so wants its operands split; so does a cross entropy, by its classes. An op
whose readers all want the same split propagates that constraint to its operands, and a product
with a weight ends it. What that joins is a region: an MLP, or an attention, with one allreduce
each way.

A region that gains too little is dropped, and the sweep is made again. Its product is then split by
columns on its own, and its result gathered.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import networkx as nx

from passes.analysis.dataflow import forward_ops, needed_for
from passes.analysis.shapes import infer_shapes
from passes.analysis.sharding.gradients import Gradients
from passes.analysis.sharding.propagation import Propagation, Strategy
from passes.analysis.sizes import Extent
from passes.ir import OPAQUE, Op, Program, Type
from passes.ops import structures as s
from passes.ops.registry import rule_of
from passes.sharding import REPLICATED, Placement, Shard

_SMALL = 16  # a matrix this many times smaller than the model's usual one is not worth a collective


@dataclass(frozen=True)
class TensorPlan:
    parts: int = 1
    shards: Mapping[str, Shard] = field(default_factory=dict)  # of parameters and forward values
    strategies: Mapping[int | None, Strategy] = field(default_factory=dict)  # by a forward op's key
    extents: Mapping[str, Sequence[Extent]] = field(default_factory=dict)
    # Why a matrix is whole, or why it is split but the result of its product is gathered.
    reasons: Mapping[str, str] = field(default_factory=dict)


class SliceConstraint(NamedTuple):
    """A reader wants this shard of a slice."""

    start: int
    stop: int
    shard: Shard


def find_splits(graph: Program, parts: int, held: Mapping[str, Shard] | None = None) -> TensorPlan:
    """With `held`, the parameters are split so already, and the others are whole."""
    return _Search(graph, parts, held).run() if parts > 1 else TensorPlan()


def has_tensor_array(ops: Sequence[Op], types: Mapping[str, Type]) -> Op | None:
    """The first op that makes one which another reads."""
    read = {name for op in ops for name in op.inputs if types[name].dtype == OPAQUE}
    return next((op for op in ops if not read.isdisjoint(op.outputs)), None)


class _Search:
    def __init__(self, graph: Program, parts: int, held: Mapping[str, Shard] | None) -> None:
        self.graph, self.types, self.parts, self.held = graph, graph.types, parts, held
        forward = forward_ops(graph)
        # Metrics have no say: they take what they need from the parts.
        self.ops = needed_for(forward, [graph.loss]) if graph.loss else forward
        self.extents = infer_shapes(graph).of
        self.rules, self.gradients = Propagation(graph, self.types, self.extents), Gradients(graph)
        written = {name for op in forward for name in op.overwrites}
        self.parameters = {
            name
            for name, state in graph.state.items()
            if state.kind == "parameter" and name not in written
        }
        self.fed, self.learned = set(graph.feeds), {name: name for name in self.parameters}
        for op in self.ops:
            dims = self.rules.dims(op)
            read = [x for n, x in enumerate(op.inputs) if not dims or n not in dims.unread]
            if not self.fed.isdisjoint(read):
                self.fed.update(op.outputs)
            if source := next((self.learned[x] for x in read if x in self.learned), None):
                self.learned.update(dict.fromkeys(op.outputs, source))
        self.weights = {op.key: n for op in self.ops if (n := self._weight_of(op)) is not None}
        by_size = sorted(filter(self._is_product, self.ops), key=self._size)
        self.largest = {name: self._size(op) for op in by_size for name in op.inputs}
        sizes = [*map(self._size, by_size)]
        self.least = sizes[-2:][0] / _SMALL if sizes else 0  # the largest may be a vocabulary's
        self.dropped: dict[int | None, str] = {}  # the ops that may not start a region, and why

    def run(self) -> TensorPlan:
        if array := has_tensor_array(self.ops, self.types):
            reason = f"the tensor array at {array.origin} could not last across a collective"
            held = {n: shard for n, shard in (self.held or {}).items() if n in self.graph.state}
            return TensorPlan(self.parts, held, {}, self.extents, self._reasons(held, reason))
        self._sweep()
        while poor := dict(self._poor_regions()):
            self.dropped.update(poor)
            self._sweep()
        reasons = self._reasons(self.shards)
        return TensorPlan(self.parts, self.shards, self.strategies, self.extents, reasons)

    def _weight_of(self, op: Op) -> int | None:
        """The operand that is the table of a lookup, or the weight of a product."""
        rule = rule_of(op.type)
        if (rule.flops or rule.vocabulary) and not self.fed.isdisjoint(op.inputs):
            for position, name in enumerate(op.inputs):
                type = self.types[name]
                is_matrix = type.is_static and len(type.shape) > 1
                if is_matrix and name in self.learned and name not in self.fed:
                    return position
        return None

    def _is_product(self, op: Op) -> bool:
        return op.key in self.weights and rule_of(op.type).vocabulary is None

    def _size(self, op: Op) -> int:
        *_, rows, columns = self.types[op.inputs[self.weights[op.key]]].shape
        return rows * columns

    def _is_small(self, op: Op) -> bool:
        """In the model, or beside another product of its operand, as a single key head is."""
        beside = max(self.largest[name] for name in op.inputs if name in self.fed)
        return self._size(op) < self.least or 2 * self._size(op) <= beside

    def _sweep(self) -> None:
        self.shards: dict[str, Shard] = {}
        self.strategies: dict[int | None, Strategy] = {}
        self.starts: list[Op] = []
        self.stops: dict[str, Op] = {}  # for a value that is wanted split, the op that cannot be
        self.wanted: dict[str, list[Placement | SliceConstraint]] = defaultdict(list)
        large = [op for op in self.ops if self._is_product(op) and self._size(op) >= self.least]
        self.summed = {x for op in large if op.key not in self.dropped for x in op.inputs}
        cutting = [op for op in reversed(self.ops) if self._visit(op)]
        for name in self.graph.state:
            agreed = self._agreed(name) if name in self.parameters else None
            shard = agreed if self.held is None else self.held.get(name)
            if shard:
                self.shards[name] = shard
        for op in reversed(cutting):
            if (shard := self.shards.get(op.inputs[0])) and (found := self._around(op, 0, shard)):
                self._adopt(op, found)

    def _visit(self, op: Op) -> bool:
        """Returns whether it wants pieces of its operand, and so waits for the other readers."""
        constraints = {
            n: shard for n, name in enumerate(op.outputs) if (shard := self._agreed(name))
        }
        found = None
        if op.key in self.weights and not self._is_product(op) and self._start(op):
            constraints = {}  # a table goes by its rows, as a head that is tied to it does
        for number, shard in list(constraints.items())[:1]:
            if pieces := self._pieces(op, constraints):
                self.wanted[op.inputs[0]] += pieces
                return True
            found = self._around(op, len(op.inputs) + number, shard)
            if not found:
                self.stops[op.outputs[number]] = op
        if not found and (found := self._start(op)):
            self.starts.append(op)
        found = found or self._alone(op)
        if found:
            self._adopt(op, found)
        dims = self.rules.dims(op)
        for position, placement in enumerate((found or Strategy.all(op)).inputs):
            if isinstance(placement, Shard):
                self.wanted[op.inputs[position]].append(placement)
            elif not dims or position not in dims.unread:
                self.wanted[op.inputs[position]].append(REPLICATED)
        return bool(dims and isinstance(dims.structure, s.SizeOf))

    def _adopt(self, op: Op, strategy: Strategy) -> None:
        self.strategies[op.key] = strategy
        results = zip(op.outputs, strategy.outputs)
        self.shards.update((name, each) for name, each in results if isinstance(each, Shard))

    def _around(self, op: Op, position: int, shard: Shard) -> Strategy | None:
        found = None if op.overwrites else self.rules.around(op, position, shard)
        return found if found and self.gradients.can_follow(op) else None

    def _agreed(self, name: str) -> Shard | None:
        """The shard that all readers want."""
        constraints = set(self.wanted.get(name, ()))
        pieces = sorted(
            (each for each in constraints if isinstance(each, SliceConstraint)), key=lambda p: p[:2]
        )
        if pieces:
            size = self.types[name].shape[pieces[0].shard.dim]
            constraints = constraints.difference(pieces) | {_joined(pieces, size)}
        only = constraints.pop() if len(constraints) == 1 else None
        return only if isinstance(only, Shard) else None

    def _pieces(self, op: Op, constraints: dict[int, Shard]) -> list[SliceConstraint]:
        axis = next(iter(constraints.values())).dim
        ranks = {len(self.types[name].shape) for name in (*op.inputs[:1], *op.outputs)}
        bounds = self.rules.pieces(op, axis) if op.inputs and len(ranks) == 1 else None
        read = {n for n, name in enumerate(op.outputs) if self.wanted.get(name)}
        if (
            not bounds
            or read != constraints.keys()
            or any(w.dim != axis for w in constraints.values())
        ):
            return []
        return [SliceConstraint(*bounds[number], shard) for number, shard in constraints.items()]

    def _start(self, op: Op) -> Strategy | None:
        """By the rows of a weight or of a table, or by the classes of a cross entropy."""
        dims, rule = self.rules.dims(op), rule_of(op.type)
        position = self.weights.get(op.key, rule.vocabulary)
        if not dims or position is None or op.key in self.dropped:
            return None
        if op.key in self.weights and self._size(op) < self.least:
            # An adapter beside a large product goes along with it.
            if self.summed.isdisjoint(self.fed.intersection(op.inputs)):
                return None
        elif rule.vocabulary and op.key not in self.weights:
            return None
        kept = {*dims.outputs[-1 if rule.vocabulary == 0 else 0]}
        return self._first(op, position, [label not in kept for label in dims.inputs[position]])

    def _alone(self, op: Op) -> Strategy | None:
        """By the columns of a weight."""
        dims = self.rules.dims(op)
        if not dims or not self._is_product(op):
            return None
        position = self.weights[op.key]
        is_held = self.learned[op.inputs[position]] in (self.held or ())
        if not is_held and (self.held is not None or self._is_small(op)):
            return None
        others = {x for n, name in enumerate(op.inputs) if name in self.fed for x in dims.inputs[n]}
        own = [label in dims.outputs[0] and label not in others for label in dims.inputs[position]]
        return self._first(op, position, own)

    def _first(self, op: Op, position: int, allowed: list[bool]) -> Strategy | None:
        sizes = enumerate(self.types[op.inputs[position]].shape)
        shards = (Shard(axis, (n,), self.parts) for axis, n in sizes if allowed[axis] and n > 0)
        return next(filter(None, (self._around(op, position, shard) for shard in shards)), None)

    def _poor_regions(self) -> Iterator[tuple[int | None, str]]:
        """The key of each op that starts one, and what is wrong with it."""
        graph, ops = nx.Graph(), {op.key: op for op in self.ops if op.key in self.strategies}
        graph.add_nodes_from(ops)
        for key, op in ops.items():
            linked = (n for n in (*op.inputs, *op.outputs) if n not in self.graph.state)
            graph.add_edges_from((key, name) for name in linked if name in self.shards)
        starts = {op.key for op in self.starts}
        for nodes in nx.connected_components(graph):
            region = [ops[key] for key in sorted(nodes & ops.keys())]
            if not starts.isdisjoint(nodes) and (fault := self._fault(region, starts)):
                yield from ((key, fault) for key in starts & nodes)

    def _fault(self, region: list[Op], starts: set[int | None]) -> str | None:
        cause = "its operand does not come from a product that could be split with it"
        for op in region:
            for name, placement in zip(op.inputs, self.strategies[op.key].inputs):
                if not isinstance(placement, Shard) or self.shards.get(name) == placement:
                    continue
                if self.held is not None and name in self.parameters:
                    return f"`{name}` is held in another way"
                is_shared = (
                    REPLICATED in self.wanted[name] and name in self.fed and name in self.learned
                )
                if is_shared and rule_of(op.type).arithmetic == "+":
                    return f"the sum at {op.origin} joins a value that must be whole"
                if (stop := self.stops.get(name)) and name in self.fed:
                    shapes = " and ".join(str(self.types[n]) for n in (*stop.inputs[:1], name))
                    cause = f"`{stop.type}` at {stop.origin} cannot keep the split, with {shapes}"
        is_lookup = any(rule_of(op.type).vocabulary and op.key in starts for op in region)
        gains = any(rule_of(op.type).flops and op.key not in starts for op in region)
        return None if gains or is_lookup else cause

    def _reasons(self, shards: Mapping[str, Shard], common: str = "") -> dict[str, str]:
        found = {}
        readers = {name: op for op in reversed(self.ops) for name in op.inputs}
        users = {
            self.learned[op.inputs[self.weights[op.key]]]: op
            for op in self.ops
            if op.key in self.weights
        }
        for name, state in self.graph.state.items():
            op = users.get(name) or readers.get(name)
            if state.kind != "parameter" or len(self.types[name].shape) < 2:
                continue
            if name not in shards:
                found[name] = common or self._why_whole(name, op)
            elif op and op.key in self.dropped and not self._agreed(op.outputs[0]):
                found[name] = f"its result is gathered, since {self.dropped[op.key]}"
        return found

    def _why_whole(self, name: str, op: Op | None) -> str:
        if op is None:
            return "the loss does not use it"
        if name not in self.parameters:
            return "the forward pass changes it"
        if any(each is not REPLICATED for each in self.wanted[name]):
            return "its readers need it in different ways"
        if self._is_product(op) and rule_of(op.type).product and self._is_small(op):
            return "it is too small to be worth a collective"
        if rule_of(op.type).vocabulary:
            return "it is too small to be worth a collective, or its indices are not from the batch"
        return f"`{op.type}` at {op.origin} cannot work on a part of it"


def _joined(pieces: list[SliceConstraint], size: int) -> Placement:
    """A shard that gives every reader its piece. What none of them reads is a segment too."""
    axis, parts = pieces[0].shard.dim, pieces[0].shard.parts
    segments, end = list[int](), 0
    for start, stop, shard in pieces:
        if start < end or shard.dim != axis:
            return REPLICATED
        if start > end:
            segments.append(start - end)
        segments += shard.segments * ((stop - start) // shard.period)
        end = stop
    if size > end:
        segments.append(size - end)
    found = Shard.of(axis, segments, parts)
    return found if found.is_even else REPLICATED
