"""The table of rules. An op that is not in it may mix rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from passes.ir import BACKWARD, Op
from passes.ops.dims import Dims, Types

Describe = Callable[[Op, Types], Dims | None]
Shapes = Mapping[str, tuple[int, ...]]
_Describe = TypeVar("_Describe", bound=Describe)
ALL = (range(2**31),)  # for `linear`: in all operands at once


@dataclass(frozen=True, kw_only=True)
class ValueTraits:
    """How an op's results come from its operands."""

    # Sets of operands in which it is linear, up to a constant, while the others are fixed.
    linear: tuple[Any, ...] = ()
    moves: bool = False  # each element of a result is one of its data's
    keeps_order: bool = False  # and they stay in their order, perhaps repeated or cast
    permutes: bool = False  # or it only changes the order of the dimensions
    joins: bool = False  # it puts its operands side by side
    arithmetic: str | None = None  # "+", "-", "*", "//", "%", "scale" or "prod", on sizes
    divides: bool = False  # its first operand by its second
    sums_operands: bool = False  # as autodiff does with the gradients of one value
    sums_elements: bool = False
    fills: bool = False  # all elements of its result are one number
    keeps_zeros: bool = False  # its result is zero wherever its first operand is
    reads_sizes: bool = False  # its result is its operand's shape, or number of elements
    effect: bool = False  # it prints or raises, so it runs even if nothing reads its results
    random: bool = False  # it always draws numbers; others do if they have a seed or a dropout rate
    repeatable: bool = False  # what it overwrites does not affect what it returns while training
    update: bool = False  # an optimizer's step
    divisible_gradient: bool = False  # the results of its gradient op can be computed apart


@dataclass(frozen=True, kw_only=True)
class ShapeTraits:
    """What its `Dims` do not say of its results' sizes."""

    sized_by: int | None = None  # the first of the operands that may make its results empty
    needs_rows: bool = False  # its kernel, or its gradient's, fails on a selection of none
    slides: bool = False  # a window or a grid makes its sizes from those of its first operand
    enlarges: bool = False  # by its strides, where others shrink
    puts_back: bool = False  # it writes into its first operand, and the result has that shape
    adds_back: bool = False  # it adds what it puts back, whatever its attributes


@dataclass(frozen=True, kw_only=True)
class ShardingTraits:
    normalises: bool = False  # by each channel's moments over the batch, which replicas can add up
    elementwise_update: bool = False  # so replicas may each update some rows
    addend: int | None = None  # the operand that it adds to a sum over the label that it loses
    vocabulary: int | None = None  # the operand whose table rows, or classes, ranks can share out
    halves: bool = False  # a lone operand has its two operands side by side, on the last dim
    grouped: bool = False  # several entries of one operand may share each entry of another


@dataclass(frozen=True, kw_only=True)
class PrecisionTraits:
    # "all" its operands are cast by default; only the "first" is, on request; or it "never" can be.
    amp: str | None = None
    # At level O2 it "follows" a 16-bit operand, or it computes in float32 and "stores" 16 bits.
    level_2: str | None = None
    uniform: bool = False  # its kernel takes all float operands in one type, gains and angles too
    unweighted: bool = False  # no weight's value or gradient passes through it


@dataclass(frozen=True, kw_only=True)
class CostTraits:
    """For the planner."""

    flops: Callable[[Op, Shapes], float] | None = None  # if they outweigh its memory traffic
    product: bool = False  # of two matrices
    attention: bool = False  # a fused kernel for it
    slowness: float = 1.0  # on a CPU, beside a copy of its operands and results
    gradient_slowness: float = 1.0
    overhead: float = 1.0  # on a CPU, a factor on all of its time, and on its gradient's
    device_slowness: tuple[float, float] = (1.0, 1.0)  # on an accelerator; then its gradient's
    unfolds: bool = False  # on a CPU, it copies its input out into patches for each product
    view: bool = False  # its result can share its operand's memory
    gradient_needs_only_shapes: bool = False  # of its float operands
    picks: bool = False  # it reads no more than it writes


@dataclass(frozen=True)
class OpRule(ValueTraits, ShapeTraits, ShardingTraits, PrecisionTraits, CostTraits):
    dims: Describe  # it may return None for a use of the op that it does not know


RULES: dict[str, OpRule] = {}
_UNKNOWN = OpRule(lambda op, types: None)


def rule(*types: str, **traits: Any) -> Callable[[_Describe], _Describe]:
    """Registers a function from an op and the program's types to the op's `Dims`.

    A string may have several op types, with spaces between. `traits` are fields of `OpRule`.
    """

    def register(dims: _Describe) -> _Describe:
        note(" ".join(types), dims=dims, **traits)
        return dims

    return register


def note(types: str, **traits: Any) -> None:
    """Sets fields of these ops' rules, and keeps the others."""
    for type in types.split():
        RULES[type] = replace(RULES.get(type, _UNKNOWN), **traits)


def types_with(**traits: Any) -> frozenset[str]:
    pairs = traits.items()
    return frozenset(t for t, own in RULES.items() if all(getattr(own, n) == v for n, v in pairs))


def has_rule(type: str) -> bool:
    return rule_of(type).dims is not _UNKNOWN.dims


def fixed(types: str, text: str, slots: dict[str, str] | None = None, **traits: Any) -> None:
    """Registers ops whose dimensions do not depend on their attributes."""
    dims = Dims.parse(text, **slots or {})
    rule(types, **traits)(lambda op, types: dims)


def rule_of(type: str) -> OpRule:
    """An op that works in place goes by the rule of the one that does not."""
    return RULES.get(type) or RULES.get(type.removesuffix("_"), _UNKNOWN)


def is_gradient(type: str) -> bool:
    return type.endswith("_grad")


def sums_gradients(op: Op) -> bool:
    """Whether autodiff has made it, to add up what several readers give one value."""
    return op.role == BACKWARD and op.forward is None and rule_of(op.type).sums_operands


def forward_rule_of(type: str) -> OpRule:
    """For a gradient op, the rule of the op that it differentiates."""
    return rule_of(type.removesuffix("_grad")) if is_gradient(type) else _UNKNOWN


def dims_of(op: Op, types: Types) -> Dims | None:
    """None if the op has no rule, or its rule lacks an attribute or does not fit its operands."""
    try:
        dims = rule_of(op.type).dims(op, types)
        return dims and dims.bind(op, types)
    except (LookupError, ValueError):
        return None
