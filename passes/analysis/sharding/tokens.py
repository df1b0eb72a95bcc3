"""Decides which ops run on a share of each row's tokens.

Context ranks begin at the first op with a weight, and keep their tokens through all that treats
each token by itself. For attention they trade tokens for heads, so each has as much of the causal
work, and any mask holds as it is. An op that needs all tokens otherwise gets them gathered.

Tensor ranks do the same between their products, from each partial sum to the next split weight.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from passes.analysis.dataflow import forward_ops
from passes.analysis.shapes import infer_shapes
from passes.analysis.sharding.experts import ops_at_the_experts
from passes.analysis.sharding.gradients import Gradients
from passes.analysis.sharding.propagation import Propagation, Strategy, changes
from passes.analysis.sharding.search import TensorPlan, has_tensor_array
from passes.analysis.sizes import Extent, Size, Symbol, as_size, has_rows, over, product, times
from passes.ir import Op, Program
from passes.mesh import Mesh
from passes.ops.registry import dims_of, rule_of
from passes.sharding import PARTIAL, REPLICATED, Shard, length_name

Extents = Mapping[str, Sequence[Extent]]


@dataclass(frozen=True)
class TokenPlan:
    context: TensorPlan = field(default_factory=TensorPlan)
    sequence: TensorPlan = field(default_factory=TensorPlan)  # of tensor ranks, beside their own
    # Of each split that only a feed can measure, the inputs' dims that are taken to be as long.
    lengths: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    def suits(self, fed: Mapping[str, int]) -> bool:
        """Whether these lengths of the inputs are as assumed, and leave each rank a token."""
        found = [{fed[name] for name in alike if name in fed} for alike in self.lengths.values()]
        least = self.context.parts * self.sequence.parts
        return all(len(each) < 2 and min(each, default=least) >= least for each in found)

    def beside(self, tensors: TensorPlan) -> TensorPlan:
        """All that tensor ranks split."""
        if not (own := self.sequence).strategies:
            return tensors
        shards, strategies = (
            {**tensors.shards, **own.shards},
            {**tensors.strategies, **own.strategies},
        )
        return replace(tensors, shards=shards, strategies=strategies, extents=own.extents)


def find_token_splits(graph: Program, mesh: Mesh, tensors: TensorPlan) -> TokenPlan:
    ops = forward_ops(graph)
    if mesh.context * mesh.tensor == 1 or has_tensor_array(ops, graph.types):
        return TokenPlan(TensorPlan(mesh.context))
    extents, lengths = _with_alike_lengths(graph, tensors.extents or infer_shapes(graph).of)
    sweep = _Sweep(graph, extents, lengths, tensors, mesh)
    context = sweep.for_context() if mesh.context > 1 else TensorPlan()
    sequence = sweep.for_tensor_ranks(context) if mesh.tensor > 1 else TensorPlan()
    used = {each.length for plan in (context, sequence) for each in plan.shards.values()}
    return TokenPlan(context, sequence, {x[0]: x for x in lengths.values() if x[0] in used})


def _with_alike_lengths(
    graph: Program, extents: Extents
) -> tuple[Extents, dict[Symbol, tuple[str, ...]]]:
    """Inputs' dims that meet in an op get one symbol, as those of tokens and their labels do."""
    names = {
        symbol: [length_name(feed, dim)]
        for feed in graph.feeds
        for dim, size in enumerate(extents[feed])
        if not has_rows(size) and (symbol := _only_length(size))
    }
    same = {symbol: symbol for symbol in names}
    for op in forward_ops(graph) if len(names) > 1 else ():
        if not (dims := dims_of(op, graph.types)) or dims.structure:
            continue
        first: dict[str, Symbol] = {}
        for name, labels in zip(op.inputs, dims.inputs):
            for label, size in zip(labels, extents.get(name, ())):
                symbol = _only_length(size)
                if label is None or symbol not in same or changes(dims, label):
                    continue
                kept, merged = same[first.setdefault(label, symbol)], same[symbol]
                if kept is not merged:
                    names[kept] += names.pop(merged)
                    same = {each: kept if to is merged else to for each, to in same.items()}

    def renamed(size: Extent) -> Extent:
        if not isinstance(size, Size) or all(same.get(x, x) is x for x, _ in size.powers):
            return size
        factors = (times(1, Size.of(same.get(x, x)), power) for x, power in size.powers)
        return times(Size(size.coefficient, frozenset()), product(factors))

    unified = {name: tuple(map(renamed, shape)) for name, shape in extents.items()}
    return unified, {symbol: tuple(each) for symbol, each in names.items()}


def _only_length(size: Extent) -> Symbol | None:
    lengths = as_size(size).lengths
    return next(iter(lengths)) if list(lengths.values()) == [1] else None


class _Sweep:
    def __init__(
        self,
        graph: Program,
        extents: Extents,
        lengths: Mapping[Symbol, tuple[str, ...]],
        tensors: TensorPlan,
        mesh: Mesh,
    ) -> None:
        self.graph, self.extents, self.lengths = graph, extents, lengths
        self.tensors, self.mesh = tensors, mesh
        self.rules, self.gradients = Propagation(graph, graph.types, extents), Gradients(graph)
        routed = ops_at_the_experts(graph)  # whose rows are in no order of tokens
        plain = (op for op in forward_ops(graph) if not op.overwrites and op.key not in routed)
        self.ops = list(filter(self.gradients.can_follow, plain))
        self.written = {name for op in graph.ops for name in op.overwrites}
        self.fed, self.learned = set(graph.feeds), set(graph.state)
        for op in forward_ops(graph):
            dims = self.rules.dims(op)
            read = [x for n, x in enumerate(op.inputs) if not dims or n not in dims.unread]
            for marked in (self.fed, self.learned):
                marked.update(() if marked.isdisjoint(read) else op.outputs)

    def for_context(self) -> TensorPlan:
        shards: dict[str, Shard] = {}
        strategies = {}
        for op in self.ops:
            options = self._options(op, shards)
            if found := next(filter(None, (self._around(op, *each) for each in options)), None):
                strategies[op.key] = found
                shards |= {n: x for n, x in zip(op.outputs, found.outputs) if isinstance(x, Shard)}
        return TensorPlan(self.mesh.context, shards, strategies, self.extents)

    def for_tensor_ranks(self, context: TensorPlan) -> TensorPlan:
        """They share out a context rank's tokens, and so only where it has its own."""
        parts, shards, summed, strategies = (
            self.mesh.tensor,
            dict[str, Shard](),
            dict[str, Shard](),
            {},
        )
        for op in self.ops:
            if planned := self.tensors.strategies.get(op.key):
                tokens = context.shards.get(op.outputs[0]) or self._tokens_of(op.outputs[0], parts)
                if planned.outputs[0] is PARTIAL and tokens and tokens.length:
                    summed[op.outputs[0]] = replace(tokens, parts=parts)
                continue
            split = [(n, shards.get(x) or summed.get(x)) for n, x in enumerate(op.inputs)]
            found = next(filter(None, (self._around(op, n, x) for n, x in split if x)), None)
            if found and self._is_by_tokens_alone(op, found, context):
                strategies[op.key] = found
                shards |= {n: x for n, x in zip(op.outputs, found.outputs) if isinstance(x, Shard)}
        return TensorPlan(parts, shards, strategies, self.extents)

    def _is_by_tokens_alone(self, op: Op, found: Strategy, context: TensorPlan) -> bool:
        for name, placement in zip(op.inputs, found.inputs):
            is_activation = name in self.fed and name in self.learned
            if name in self.tensors.shards or (is_activation and placement is REPLICATED):
                return False
        if context.parts == 1:
            return True
        outer = context.strategies.get(op.key, Strategy.all(op)).placements
        return found.placements == tuple(
            replace(each, parts=self.mesh.tensor) if isinstance(each, Shard) else each
            for each in outer
        )

    def _around(self, op: Op, position: int, shard: Shard) -> Strategy | None:
        if shard.length and 0 < shard.period < self.mesh.context * self.mesh.tensor:
            return None
        found = self.rules.around(op, position, shard)
        is_plain = found and PARTIAL not in found.placements and self.written.isdisjoint(op.outputs)
        return found if is_plain else None

    def _options(self, op: Op, shards: Mapping[str, Shard]) -> Iterator[tuple[int, Shard]]:
        rule, parts = rule_of(op.type), self.mesh.context
        split = [(n, shards[name]) for n, name in enumerate(op.inputs) if name in shards]
        if split and rule.grouped and (heads := self._heads_of(op)):
            yield 0, heads
        for position, shard in split:
            if tokens := shard if shard.length else self._tokens_of(op.inputs[position], parts):
                yield position, tokens
        has_weight = any(name in self.learned and name not in self.fed for name in op.inputs)
        begins = has_weight and not split and (rule.flops or rule.vocabulary)
        if begins and (tokens := self._tokens_of(op.outputs[0], parts, is_plain=True)):
            yield len(op.inputs), tokens

    def _heads_of(self, op: Op) -> Shard | None:
        """The split of attention's first operand by heads, if they divide on each tensor rank."""
        dims, parts = self.rules.dims(op), self.mesh.context
        if not dims or "h" not in dims.inputs[0]:
            return None
        dim = dims.inputs[0].index("h")
        if not isinstance(count := self.rules.shape(op.inputs[0])[dim], int) or count < 0:
            return None
        found = self.rules.around(op, 0, heads := Shard(dim, (count,), parts))
        outer = self.mesh.tensor if op.key in self.tensors.strategies else 1
        counts = (x.period for x in (found.inputs if found else ()) if isinstance(x, Shard))
        return heads if found and not any(n % (parts * outer) for n in counts) else None

    def _tokens_of(self, name: str, parts: int, is_plain: bool = False) -> Shard | None:
        """Any choice would be right. Tokens are taken to follow the rows, before the features."""
        shape = self.rules.shape(name) if name in self.extents else ()
        if len(shape) < 2 or (is_plain and len(shape) > 3):
            return None
        if len(shape) == 2 and has_rows(shape[0]):  # perhaps the tokens of all rows, end to end
            dim, length = 0, over(shape[0], product(map(Size.of, as_size(shape[0]).rows)))
        elif len(shape) > 2 and has_rows(shape[0]) != has_rows(shape[1]):
            dim, length = (1, shape[1]) if has_rows(shape[0]) else (0, shape[0])
        else:
            return None
        if isinstance(length, int):
            return Shard(dim, (length,), parts, str(length)) if length > 1 else None
        alike = self.lengths.get(symbol) if (symbol := _only_length(length)) else None
        return Shard(dim, (-1,), parts, alike[0]) if alike else None
