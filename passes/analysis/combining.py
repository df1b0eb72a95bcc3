"""What becomes of sums and means over rows when an op combines them."""

from collections.abc import Mapping, Sequence

from passes.analysis.batch_facts import INEXACT, KNOWN, BatchFact, Kind
from passes.ir import Op, Type
from passes.ops.dims import Dims
from passes.ops.registry import ALL, rule_of

_OF_SUMS = (Kind.PARTIAL_COUNT, Kind.LINEAR, Kind.NONLINEAR)


def combine(
    op: Op, dims: Dims | None, inputs: Sequence[BatchFact], types: Mapping[str, Type]
) -> BatchFact:
    """The result of an op that reads statistics of the batch, but no rows."""
    read = {n: fact for n, fact in enumerate(inputs) if not dims or n not in dims.unread}
    unknown = {n: fact for n, fact in read.items() if fact.kind not in KNOWN}
    if not unknown:
        return BatchFact(Kind.BATCH_CONSTANT)
    rule, kinds = rule_of(op.type), {fact.kind for fact in unknown.values()}
    requires_grad = any(fact.requires_grad for fact in inputs)
    is_float = bool(op.outputs) and types[op.outputs[0]].is_float
    places = next((each for each in rule.linear if all(n in each for n in unknown)), None)
    # Nothing that is known is added, so it is in proportion to its unknown operands.
    proportional = places is not None and not op.attrs.get("bias") and not op.attrs.get("value")
    proportional = proportional and all(n in unknown for n in read if n in (places or ()))
    if kinds == {Kind.PARTIAL_COUNT} and proportional and rule.linear == ALL:
        return BatchFact(Kind.LINEAR if is_float else Kind.PARTIAL_COUNT)
    if kinds == {Kind.LINEAR} and is_float and places is not None:
        return BatchFact(Kind.LINEAR, requires_grad=requires_grad)
    if Kind.QUOTIENT in kinds:
        cause = next(fact.cause for fact in inputs if fact.kind is Kind.QUOTIENT)
        kind = Kind.QUOTIENT if len(unknown) == 1 and proportional else Kind.OPAQUE
        return BatchFact(kind, requires_grad=requires_grad, cause=cause)
    divides = (
        rule_of(op.type).divides and inputs[0].kind is Kind.LINEAR and inputs[1].kind in _OF_SUMS
    )
    if divides and not inputs[1].requires_grad and types[op.inputs[1]].is_scalar:
        return BatchFact(Kind.QUOTIENT, requires_grad=requires_grad, cause=op)
    earlier = (fact.cause for fact in inputs if fact.kind in INEXACT)
    kind = Kind.OPAQUE if Kind.OPAQUE in kinds else Kind.NONLINEAR
    return BatchFact(kind, requires_grad=requires_grad, cause=next(earlier, op))
