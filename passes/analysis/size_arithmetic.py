"""Follows the arithmetic that models do on shapes."""

from collections.abc import Sequence
from itertools import accumulate, chain, pairwise

from passes.analysis import sizes
from passes.analysis.sizes import Extent, has_rows
from passes.analysis.symbols import Symbols
from passes.ir import Op
from passes.ops import structures as s
from passes.ops.dims import Dims
from passes.ops.registry import rule_of

Contents = tuple[Extent, ...]  # the elements of a small tensor of whole numbers


def evaluate(
    op: Op, dims: Dims, given: Sequence[Contents], counts: Sequence[int], symbols: Symbols
) -> Sequence[Contents] | None:
    """The results of an op on `given`. They have `counts` elements."""
    rule, structure = rule_of(op.type), dims.structure
    if not given:
        values = op.attrs.get("values", op.attrs.get("value"))
        values = values if isinstance(values, tuple) else (values,) * counts[0]
        whole = all(isinstance(each, int | float) and abs(each) < 2**63 for each in values)
        return [tuple(map(int, values))] if whole and not op.random else None
    if rule.arithmetic:
        return _calculate(op, rule.arithmetic, given, counts[0], symbols)
    if isinstance(structure, s.Concat) and structure.axis == 0:
        return [tuple(chain.from_iterable(given))]
    if isinstance(structure, s.Divide) and len(dims.inputs[0]) == 1:
        return [given[0][a:b] for a, b in pairwise(accumulate(counts, initial=0))]
    if isinstance(structure, s.Slice) and len(given) == 1 == len(dims.inputs[0]):
        bounds = (op.attrs.get(name, [None])[0] for name in ("starts", "ends", "strides"))
        return [given[0][slice(*bounds)]]
    if rule.moves and dims.indexes and len(dims.inputs[0]) == 1:
        places = [n for n in given[1] if isinstance(n, int) and abs(n) < len(given[0])]
        return [tuple(given[0][n] for n in places)]
    if rule.moves and len(given[0]) in (1, counts[0]) and not rule.permutes:
        return [given[0] * (counts[0] // len(given[0]))]
    return None


def _calculate(
    op: Op, operator: str, given: Sequence[Contents], count: int, symbols: Symbols
) -> list[Contents] | None:
    if operator == "prod":
        return [(sizes.product(given[0]),)]
    columns = [each * (count // len(each)) for each in given]
    if operator == "scale":
        factor, bias = op.attrs.get("scale", 1), op.attrs["bias"]
        if factor % 1 or bias % 1 or (bias and not op.attrs.get("bias_after_scale", True)):
            return None
        scaled = (sizes.times(sizes.product(each), int(factor)) for each in zip(*columns))
        results = [symbols.add(each, int(bias)) for each in scaled]
    else:
        results = [_binary(operator, a, b, symbols) for a, b in zip(*columns)]
    known = tuple(each for each in results if each is not None)
    return [known] if len(known) == len(results) else None


def _binary(operator: str, a: Extent, b: Extent, symbols: Symbols) -> Extent | None:
    if operator == "%":
        return a % b if isinstance(a, int) and isinstance(b, int) and b else None
    if operator != "//":
        sign = 1 if operator == "+" else -1
        return sizes.times(a, b) if operator == "*" else symbols.add(a, b, sign)
    if isinstance(a, int) and isinstance(b, int):
        return a // b if b else None
    quotient = sizes.as_size(sizes.over(a, b))
    if not has_rows(a) and not has_rows(b):
        return sizes.over(a, b)
    rows = sizes.product(sizes.Size.of(symbol) for symbol in quotient.rows)
    return sizes.over(a, b) if sizes.may_be_whole(sizes.over(quotient, rows)) else None
