"""What becomes of sums and means over rows when an op combines them."""

from collections.abc import Mapping, Sequence

from passes.analysis.batch_facts import BatchFact, Kind
from passes.ir import Op, Trait, Type

_MOVING = frozenset(
    "assign cast reshape squeeze unsqueeze flatten transpose share_data share_data_ memcpy".split()
)
# Linear in all inputs at once.
_ADDING = _MOVING | frozenset(
    "add subtract add_n sum mean mean_all stack concat slice split split_with_num unbind unstack "
    "expand tile cumsum trace diagonal".split()
)
# Linear in the inputs at these positions, while the others are known.
_LINEAR_IN = {
    "multiply": [{0}, {1}],
    "matmul": [{0}, {1}],
    "dot": [{0}, {1}],
    "divide": [{0}],
    "scale": [{0}],
    "gather": [{0}],
    "where": [{1, 2}],
}
_KNOWN = (Kind.INVARIANT, Kind.BATCH_CONSTANT)
_OF_SUMS = (Kind.PARTIAL_COUNT, Kind.LINEAR, Kind.NONLINEAR)


def combine(op: Op, inputs: Sequence[BatchFact], types: Mapping[str, Type]) -> BatchFact:
    """The result of an op that reads statistics of the batch, but no rows."""
    unknown = {i: fact for i, fact in enumerate(inputs) if fact.kind not in _KNOWN}
    if not unknown or op.type in ("shape", "shape64", "numel", "full_like"):
        return BatchFact(Kind.BATCH_CONSTANT)
    kinds = {fact.kind for fact in unknown.values()}
    requires_grad = any(fact.requires_grad for fact in inputs)
    result = types[op.outputs[0]]
    scaling = any(unknown.keys() <= places for places in _LINEAR_IN.get(op.type, ()))
    if kinds == {Kind.PARTIAL_COUNT} and len(unknown) == len(inputs) and op.type in _ADDING:
        return BatchFact(Kind.LINEAR if result.is_float else Kind.PARTIAL_COUNT)
    # A branch on a known condition is linear if both of its sides are.
    adding = op.type in _ADDING or (Trait.LINEAR in op.traits and 0 not in unknown)
    if kinds == {Kind.LINEAR} and result.is_float and (scaling or adding):
        return BatchFact(Kind.LINEAR, requires_grad=requires_grad)
    if Kind.QUOTIENT in kinds:
        cause = next(fact.cause for fact in inputs if fact.kind is Kind.QUOTIENT)
        in_proportion = (scaling and op.type != "where") or op.type in _MOVING | {"mean", "sum"}
        if len(unknown) == 1 and in_proportion and not op.attrs.get("bias"):
            return BatchFact(Kind.QUOTIENT, requires_grad=requires_grad, cause=cause)
        return BatchFact(Kind.OPAQUE, requires_grad=requires_grad, cause=cause)
    divides = op.type == "divide" and inputs[0].kind is Kind.LINEAR and inputs[1].kind in _OF_SUMS
    if divides and not inputs[1].requires_grad and types[op.inputs[1]].is_scalar:
        return BatchFact(Kind.QUOTIENT, requires_grad=requires_grad, cause=op)
    earlier = (f.cause for f in inputs if f.kind in (Kind.OPAQUE, Kind.NONLINEAR))
    kind = Kind.OPAQUE if Kind.OPAQUE in kinds else Kind.NONLINEAR
    return BatchFact(kind, requires_grad=requires_grad, cause=next(earlier, op))
