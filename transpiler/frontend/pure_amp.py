"""Level O2: gives the imported graph's activations, and their gradients, a 16-bit type.

Before: h: float32 = matmul(x, w)     y: float32 = gelu(h)     z: float32 = matmul(y, v)
After:  h: bfloat16 = matmul(x, w)    y: bfloat16 = gelu(h)    z: bfloat16 = matmul(y, v)

No op is added. Lowering casts each operand to the type that the op's kernel takes.

The model was built in float32, so its own casts to float32, which guard what is delicate, have left
no trace. Three kinds of value stay float32 in their place: those that no weight matrix leads to
(positions and angles), those before a softmax (masks), and those after the last product (the loss).
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from passes.analysis.dataflow import forward_ops
from passes.ir import BACKWARD, Op, Program, Trait, Type
from passes.ops.registry import forward_rule_of, rule_of
from transpiler.bindings import pir, precision
from transpiler.frontend.amp_lists import AmpLists, lacks_kernel
from transpiler.frontend.originals import Original

WIDE = "float32"


def in_16_bits(
    graph: Program, originals: Sequence[Original], lists: AmpLists, excluded: Collection[str]
) -> Program:
    """Also tells the originals of their casts. Ops on the `excluded` values stay float32."""
    choice = _Choice(graph, originals, lists, excluded)
    types = {name: Type(lists.dtype, graph.types[name].shape) for name in choice.narrow}
    ops = []
    for op in graph.ops:
        if op.key is not None:
            rounded = choice.rounded.get(op.key, set())
            _plan_casts(op, originals[op.key], rounded, choice.narrow, lists.dtype)
            op = replace(op, traits=op.traits | {Trait.AMP}) if rounded else op
        ops.append(op)
    return graph.with_ops(ops, types)


class _Choice:
    def __init__(
        self,
        graph: Program,
        originals: Sequence[Original],
        lists: AmpLists,
        excluded: Collection[str],
    ) -> None:
        self.graph, self.originals, self.lists = graph, originals, lists
        self.narrow: set[str] = set()  # the values that are stored in 16 bits
        self.rounded: dict[int, set[str]] = {}  # by key: those that an op's kernel has in 16 bits
        self._spared: dict[int | None, set[str]] = {}  # and those that it has in float32
        # An op without an original has nothing to cast for it.
        self._pinned = {n for op in graph.ops if op.key is None for n in op.inputs}
        self._pinned.update(graph.state, filter(None, [graph.loss]))
        forward = [op for op in forward_ops(graph) if op.key is not None]
        allowed = {
            op.key
            for op in forward
            if not lists.forbids(op.type) and not any(n in excluded for n in _names(op))
        }
        leaders = self._leaders(forward) & allowed
        wanted = _leading_to(leaders, forward)
        for op in forward:
            if op.key in allowed:
                self._visit(op, op.key in leaders, wanted)
        self.narrow.update(
            gradient
            for gradient, value in graph.primals.items()
            if value in self.narrow and self._floats([gradient]) and gradient not in self._pinned
        )
        for op in graph.ops:
            if op.role == BACKWARD and op.key is not None:
                self._visit_gradient(op)

    def _floats(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if name and self.graph.types[name].dtype == WIDE]

    def _leaders(self, forward: Sequence[Op]) -> set[int | None]:
        """The keys of the ops that work in 16 bits whatever their operands' types."""
        types, found = self.graph.types, set()
        weighted = {name for name in self.graph.state if len(types[name].shape) > 1}
        for op in forward:
            is_fill = rule_of(op.type).amp == "never" and op.type != "cast"
            if not is_fill and not weighted.isdisjoint(op.inputs):
                weighted.update(name for name in op.outputs if name and types[name].is_float)
                if self.lists.asks_for(op.type):
                    found.add(op.key)
        return found

    def _visit(self, op: Op, leads: bool, wanted: set[str]) -> None:
        rule, results = rule_of(op.type), self._floats(op.outputs)
        is_wanted = not results or not wanted.isdisjoint(results)
        has_narrow = not self.narrow.isdisjoint(op.inputs)
        if op.type == "cast":
            stores = self.graph.types[op.inputs[0]].dtype == self.lists.dtype and is_wanted
        elif leads or (rule.level_2 == "follows" and has_narrow and is_wanted):
            results = results if rule.level_2 == "follows" and rule.amp is None else results[:1]
            self._round(op, {*self._data_operands(op), *results})
            stores = True
        else:
            stores, results = rule.level_2 == "stores" and is_wanted, results[:1]
        if stores:
            self.narrow.update(set(results) - self._pinned)

    def _data_operands(self, op: Op) -> list[str]:
        """Unlike a norm's gain, a dropout rate or a scale factor."""
        assert op.key is not None
        if kind := rule_of(op.type).amp:
            return self._floats(op.inputs[:1] if kind == "first" else op.inputs)
        original = self.originals[op.key]
        sources = map(original.op.operand_source, precision.differentiable_operands(original.op))
        data = set(map(pir.identity, sources))
        listed = {
            n for value, places in original.lists if pir.identity(value) in data for n in places
        }
        pairs = enumerate(zip(op.inputs, original.inputs))
        found = [name for n, (name, value) in pairs if n in listed or pir.identity(value) in data]
        return self._floats(found if any(self._floats(op.outputs)) else op.inputs)

    def _round(self, op: Op, names: set[str]) -> None:
        assert op.key is not None
        self.rounded[op.key] = names
        self._spared[op.key] = set(self._floats(_names(op))) - names

    def _visit_gradient(self, op: Op) -> None:
        if op.forward is None:  # a sum of gradients
            follows = op.type == "add_n" and self.narrow.issuperset(_names(op))
        else:
            is_known = op.type.endswith("_grad") or rule_of(op.type).level_2 == "follows"
            follows = is_known and op.forward in self._spared
            follows &= forward_rule_of(op.type).amp != "never"
        if follows:
            spared, primals = self._spared.get(op.forward, set()), self.graph.primals
            names = self._floats(_names(op))
            self._round(op, {n for n in names if spared.isdisjoint((n, primals.get(n)))})


def _names(op: Op) -> tuple[str, ...]:
    return (*op.inputs, *op.outputs)


def _leading_to(leaders: set[int | None], forward: Sequence[Op]) -> set[str]:
    """The values that reach one of those ops by another way than through a softmax."""
    found: set[str] = set()
    for op in reversed(forward):
        passes_on = not found.isdisjoint(op.outputs) and rule_of(op.type).level_2 != "stores"
        if op.key in leaders or passes_on:
            found.update(op.inputs)
    return found


def _plan_casts(
    op: Op, original: Original, rounded: set[str], narrow: set[str], dtype: str
) -> None:
    in_kernel = WIDE if rounded and lacks_kernel(op.type, dtype) else dtype
    for position, name in enumerate(op.inputs):
        if name in rounded and (name not in narrow or in_kernel == WIDE):
            original.casts[position] = dtype, in_kernel
        elif name in narrow and name not in rounded:
            original.casts[position] = (WIDE,)
    for position, name in enumerate(op.outputs):
        if name in rounded or name in narrow:
            original.computed[position] = in_kernel if name in rounded else WIDE
