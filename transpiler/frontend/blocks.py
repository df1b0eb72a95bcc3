"""Sums up the blocks of a control-flow op."""

from dataclasses import dataclass

from passes.ir import Trait
from passes.ops.registry import rule_of
from transpiler.bindings import pir
from transpiler.frontend.attributes import is_random, source_line


@dataclass(frozen=True)
class Inside:
    overwritten: list[int]  # the identities of the values that its ops change in place
    random: bool
    source: str | None  # the op itself has no line, but those in it do
    traits: frozenset[Trait]


def look_inside(op: pir.Operation) -> Inside:
    ops = [(inner, inner.attrs()) for inner in pir.nested_ops(op)]
    writes = [(inner, i) for inner, _ in ops for i in pir.overwritten_operands(inner).values()]
    writers = {inner.name().removeprefix("pd_op.") for inner, _ in writes}
    # Running it again then gives the same results.
    repeatable = bool(writers) and all(rule_of(type).repeatable for type in writers)
    lines = (source_line(attrs.get("op_callstack", ())) for _, attrs in ops)
    return Inside(
        [pir.identity(inner.operand_source(index)) for inner, index in writes],
        any(is_random(inner.name().removeprefix("pd_op."), attrs) for inner, attrs in ops),
        next(filter(None, lines), None),
        frozenset([Trait.ONLY_STATISTICS] if repeatable else []),
    )
