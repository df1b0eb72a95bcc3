"""What becomes of sums and means over rows when an op combines them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from passes.analysis.dependence import Fact, Kind
from passes.ir import Op, Type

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
_KNOWN = (Kind.FIXED, Kind.TOTAL)
_OF_SUMS = (Kind.TALLY, Kind.LINEAR, Kind.NONLINEAR)


def combine(op: Op, inputs: Sequence[Fact], types: Mapping[str, Type]) -> Fact:
    """The result of an op that reads statistics of the batch, but no rows."""
    unknown = {i: fact for i, fact in enumerate(inputs) if fact.kind not in _KNOWN}
    if not unknown or op.type in ("shape", "shape64", "numel", "full_like"):
        return Fact(Kind.TOTAL)
    kinds = {fact.kind for fact in unknown.values()}
    learns = any(fact.learns for fact in inputs)
    result = types[op.outputs[0]]
    scaling = any(unknown.keys() <= places for places in _LINEAR_IN.get(op.type, ()))
    if kinds == {Kind.TALLY} and len(unknown) == len(inputs) and op.type in _ADDING:
        return Fact(Kind.LINEAR if result.is_float else Kind.TALLY)
    # A branch on a known condition is linear if both of its sides are.
    adding = op.type in _ADDING or (op.attrs.get("linear") and 0 not in unknown)
    if kinds == {Kind.LINEAR} and result.is_float and (scaling or adding):
        return Fact(Kind.LINEAR, learns=learns)
    if Kind.QUOTIENT in kinds:
        cause = next(fact.cause for fact in inputs if fact.kind is Kind.QUOTIENT)
        in_proportion = (scaling and op.type != "where") or op.type in _MOVING | {"mean", "sum"}
        if len(unknown) == 1 and in_proportion and not op.attrs.get("bias"):
            return Fact(Kind.QUOTIENT, learns=learns, cause=cause)
        return Fact(Kind.OPAQUE, learns=learns, cause=cause)
    divides = op.type == "divide" and inputs[0].kind is Kind.LINEAR and inputs[1].kind in _OF_SUMS
    if divides and not inputs[1].learns and types[op.inputs[1]].is_scalar:
        return Fact(Kind.QUOTIENT, learns=learns, cause=op)
    earlier = (f.cause for f in inputs if f.kind in (Kind.OPAQUE, Kind.NONLINEAR))
    kind = Kind.OPAQUE if Kind.OPAQUE in kinds else Kind.NONLINEAR
    return Fact(kind, learns=learns, cause=next(earlier, op))
