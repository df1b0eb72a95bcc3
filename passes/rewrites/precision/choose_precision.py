from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from passes.analysis.dataflow import forward_ops
from passes.errors import TranspileError
from passes.ir import BACKWARD, OPTIMIZE, Op, Program, Trait, Type
from passes.ops.registry import forward_rule_of, is_gradient, rule_of
from passes.settings import AmpConfigs

WIDE = "float32"


@dataclass(frozen=True)
class ChoosePrecision:
    """Decides which ops compute in 16 bits, and which values are stored so. It adds no op.

    At level O1, products and the ops of the white list compute in 16 bits, and all values stay
    float32. At level O2 their results stay in 16 bits, and the ops between them follow.

    Before: h: float32 = matmul(x, w)     y: float32 = gelu(h)     z: float32 = matmul(y, v)
    At O2:  h: bfloat16 = matmul(x, w)    y: bfloat16 = gelu(h)    z: bfloat16 = matmul(y, v)

    The model was built in float32, so its own casts to float32, which guard what is delicate, have
    left no trace. Three kinds of value stay float32 in their place: those that no weight matrix
    leads to (positions and angles), those before a softmax (masks), and those after the last
    product (the loss).
    """

    amp: AmpConfigs  # with the IR's names for ops and values
    stored: Collection[str] = ()  # the state that is kept in 16 bits, whatever the graph says
    is_implied: bool = False  # by those weights, so only products that need it are added

    def __call__(self, program: Program) -> Program:
        _check_parameters(program)
        choice, dtype = _Choice(program, self), self.amp.dtype
        types = {name: Type(dtype, program.types[name].shape) for name in choice.narrow}
        return program.with_ops(map(choice.applied_to, program.ops), types)


def _check_parameters(program: Program) -> None:
    for name in program.gradients:
        if (dtype := program.types[name].widened.dtype) != WIDE:
            raise TranspileError(
                f"amp trains float32 and 16-bit parameters, but `{name}` is {dtype}. "
                "Build the model in float32, or turn amp off."
            )


def _check_unwritten(forward: Sequence[Op], narrowed: set[str], dtype: str) -> None:
    for op in forward:
        if written := narrowed.intersection(op.outputs):
            raise TranspileError(
                f"This changes `{min(written)}`, which is {dtype}, and the device has no kernels "
                "for that type. Keep that tensor in float32.",
                op.source,
            )


class _Choice:
    def __init__(self, graph: Program, settings: ChoosePrecision) -> None:
        self.graph, self.amp, self._is_implied = graph, settings.amp, settings.is_implied
        self.narrow = set(self._floats([*settings.stored]))  # what becomes 16-bit
        self._rounded: dict[int | None, set[str]] = {}  # by key: what its kernel has in 16 bits
        self._spared: dict[int | None, set[str]] = {}  # and what it has in float32
        # What a pass has made takes its operands as they are.
        self._pinned = {n for op in graph.ops if op.key is None for n in op.inputs}
        self._pinned.update(graph.state, filter(None, [graph.loss]))
        forward = [op for op in forward_ops(graph) if op.key is not None]
        _check_unwritten(forward_ops(graph), self.narrow, self.amp.dtype)
        if self.amp.use_pure_fp16:
            self._choose_at_level_2(forward)
        else:
            for op in filter(self._is_allowed, filter(self._is_asked_for, forward)):
                self._round_forward(op)
        for op in graph.ops:
            if op.role == BACKWARD and op.key is not None:
                self._visit_gradient(op)

    def applied_to(self, op: Op) -> Op:
        if op.role == OPTIMIZE:
            return op  # it reads masters, and the gradients' float32 sums
        rounded = self._rounded.get(op.key, set())
        casts = tuple(self._cast_of(name, name in rounded) for name in _names(op))
        if op.key is not None and any(casts):
            op = replace(op, casts=casts)
        return replace(op, traits=op.traits | {Trait.AMP}) if rounded else op

    def _cast_of(self, name: str, is_rounded: bool) -> str:
        if is_rounded == (name in self.narrow):
            return ""
        return self.amp.dtype if is_rounded else WIDE

    def _is_asked_for(self, op: Op) -> bool:
        is_listed = _is_among(op, self.amp.custom_white_list)
        if is_listed and rule_of(op.type).amp == "never":
            raise TranspileError(
                f"custom_white_list has `{op.type}`, but an op that sets a type cannot be cast. "
                "Leave it out.",
                op.source,
            )
        return is_listed or rule_of(op.type).amp == "all"

    def _is_allowed(self, op: Op) -> bool:
        if _is_among(op, self.amp.custom_black_list):
            return False
        return not any(name in self.amp.custom_black_varnames for name in _names(op))

    def _floats(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if name and self.graph.types[name].dtype == WIDE]

    def _choose_at_level_2(self, forward: Sequence[Op]) -> None:
        allowed = list(filter(self._is_allowed, forward))
        leaders = self._weighted_products(forward) & {op.key for op in allowed}
        wanted = _leading_to(leaders, forward)
        for op in allowed:
            rule, results = rule_of(op.type), self._floats(op.outputs)
            is_wanted = not results or not wanted.isdisjoint(results)
            follows = rule.level_2 == "follows" and not self.narrow.isdisjoint(op.inputs)
            if op.key in leaders or (follows and is_wanted):
                self.narrow.update(set(self._round_forward(op)) - self._pinned)
            elif rule.level_2 == "stores" and is_wanted:
                self.narrow.update(set(results[:1]) - self._pinned)
        self.narrow.update(
            gradient
            for gradient, value in self.graph.primals.items()
            if value in self.narrow and self._floats([gradient]) and gradient not in self._pinned
        )

    def _weighted_products(self, forward: Sequence[Op]) -> set[int | None]:
        """The keys of the ops that work in 16 bits whatever their operands' types."""
        types, found = self.graph.types, set()
        weights = self.narrow if self._is_implied else self.graph.state
        weighted = {name for name in weights if len(types[name].shape) > 1}
        for op in forward:
            is_narrow = any(types[name].is_narrow for name in op.inputs)
            if self._is_asked_for(op) and (is_narrow or not weighted.isdisjoint(op.inputs)):
                found.add(op.key)
            if rule_of(op.type).unweighted or weighted.isdisjoint(op.inputs):
                continue
            weighted.update(name for name in op.outputs if name and types[name].is_float)
        return found

    def _round_forward(self, op: Op) -> list[str]:
        """Returns the results that its kernel gives in 16 bits."""
        rule, results = rule_of(op.type), self._floats(op.outputs)
        if rule.uniform:
            rank = len(self.graph.types[op.inputs[0]].shape)
            results = [name for name in results if len(self.graph.types[name].shape) == rank]
        elif rule.amp or rule.level_2 != "follows":  # its other results are statistics
            results = self._floats(op.outputs[:1])
        operands = self._floats(_data_operands(op) if results else op.inputs)
        if not operands or any(name in operands for name in op.overwrites):
            return []
        self._round(op, {*operands, *results})
        return results

    def _round(self, op: Op, names: set[str]) -> None:
        self._rounded[op.key] = names
        self._spared[op.key] = set(self._floats(_names(op))) - names

    def _visit_gradient(self, op: Op) -> None:
        if op.forward is None:
            follows = rule_of(op.type).sums_operands and self.narrow.issuperset(_names(op))
        else:
            is_known = is_gradient(op.type) or rule_of(op.type).level_2 == "follows"
            follows = is_known and op.forward in self._spared
            follows &= forward_rule_of(op.type).amp != "never"
        if follows:
            spared, primals = self._spared.get(op.forward, set()), self.graph.primals
            names = self._floats(_names(op))
            self._round(op, {n for n in names if spared.isdisjoint((n, primals.get(n)))})


def _names(op: Op) -> tuple[str, ...]:
    return (*op.inputs, *op.outputs)


def _is_among(op: Op, types: Sequence[str]) -> bool:
    return op.type in types or op.type.rstrip("_") in types


def _data_operands(op: Op) -> Sequence[str]:
    """Unlike a norm's gain, a mask, a dropout rate or a scale factor."""
    if rule_of(op.type).amp == "first":
        return op.inputs[:1]
    if rule_of(op.type).uniform:
        return op.inputs
    return [name for position, name in enumerate(op.inputs) if position not in op.no_gradient]


def _leading_to(leaders: set[int | None], forward: Sequence[Op]) -> set[str]:
    """The values that reach one of those ops by another way than through a softmax."""
    found: set[str] = set()
    for op in reversed(forward):
        if op.key in leaders:
            found.update(_data_operands(op))
        elif not found.isdisjoint(op.outputs) and rule_of(op.type).level_2 != "stores":
            found.update(op.inputs)
    return found
