"""The table of rules. An op that is not in it may mix rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from passes.ir import Op
from passes.ops.dims import Dims, Types

Describe = Callable[[Op, Types], Dims | None]
_Describe = TypeVar("_Describe", bound=Describe)
ALL = (range(2**31),)  # for `linear`: in all operands at once


@dataclass(frozen=True)
class OpRule:
    dims: Describe  # it may return None for a use of the op that it does not know
    # Sets of operands in which it is linear, up to a constant, while the others are fixed.
    linear: tuple[Any, ...] = ()
    moves: bool = False  # each element of a result is one of its data's
    arithmetic: str | None = None  # "+", "-", "*", "//", "scale" or "prod", for sums on sizes
    effect: bool = False  # it prints or raises, so it runs even if nothing reads its results


RULES: dict[str, OpRule] = {}
_UNKNOWN = OpRule(lambda op, types: None)


def rule(*types: str, **traits: Any) -> Callable[[_Describe], _Describe]:
    """Registers a function from an op and the program's types to the op's `Dims`.

    A string may have several op types, with spaces between. `traits` are fields of `OpRule`.
    """

    def register(dims: _Describe) -> _Describe:
        RULES.update(dict.fromkeys(" ".join(types).split(), OpRule(dims, **traits)))
        return dims

    return register


def fixed(types: str, text: str, slots: dict[str, str] | None = None, **traits: Any) -> None:
    """Registers ops whose dimensions do not depend on their attributes."""
    dims = Dims.parse(text, **slots or {})
    rule(types, **traits)(lambda op, types: dims)


def rule_of(type: str) -> OpRule:
    """An op that works in place goes by the rule of the one that does not."""
    return RULES.get(type) or RULES.get(type.removesuffix("_"), _UNKNOWN)


def dims_of(op: Op, types: Types) -> Dims | None:
    """None if the op has no rule, or its rule lacks an attribute or does not fit its operands."""
    try:
        dims = rule_of(op.type).dims(op, types)
        return dims and dims.bind(op, types)
    except (LookupError, ValueError):
        return None
