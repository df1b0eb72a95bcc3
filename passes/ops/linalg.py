"""Products, and functions of matrices."""

from passes.ir import Op
from passes.ops.dims import Dims, Types, labels_for, rank_of
from passes.ops.registry import ALL, fixed, rule

_BILINEAR = ({0}, {1})


@rule("matmul", linear=_BILINEAR)
def _matmul(op: Op, types: Types) -> Dims:
    vectors = rank_of(op, types, 0) == 1, rank_of(op, types, 1) == 1
    x = "k+" if vectors[0] else "... k+ m" if op.attrs.get("transpose_x") else "... m k+"
    y = "k+" if vectors[1] else "... n k+" if op.attrs.get("transpose_y") else "... k+ n"
    return Dims.parse(f"{x}, {y} -> ...{' m' * (not vectors[0])}{' n' * (not vectors[1])}")


fixed("bmm", "b m k+, b k+ n -> b m n", linear=_BILINEAR)
fixed("mv", "m k+, k+ -> m", linear=_BILINEAR)
fixed("dot", "... k+, ... k+ -> ...", linear=_BILINEAR)
fixed("linear_v2", "... k, k n, ~ n -> ... n")
fixed("addmm", "~ m n, m k, k n -> m n")
fixed("bilinear", "b i, b j, n i j, _ n -> b n")
fixed("triu tril", "... m! n! -> ... m n", linear=ALL)
fixed("svd", "... _ _ -> ... _ _, ... _, ... _ _")
fixed("spectral_norm", "* -> *")


@rule("multi_dot")
def _multi_dot(op: Op, types: Types) -> Dims:
    count = len(op.inputs)
    inputs = [(str(n), str(n + 1)) for n in range(count)]
    first, last = (inputs[0][-rank_of(op, types, 0) :], inputs[-1][: rank_of(op, types, -1)])
    result, inner = (*first[:-1], *last[1:]) or ("*",), frozenset(map(str, range(1, count)))
    return Dims((first, *inputs[1:-1], last), (result,), inner)


@rule("einsum")
def _einsum(op: Op, types: Types) -> Dims | None:
    operands, result = str(op.attrs["equation"]).split("->")
    inputs = tuple(map(tuple, operands.split(",")))
    if "." in operands:
        return None
    diagonals = {letter for each in inputs for letter in each if each.count(letter) > 1}
    summed = frozenset(operands) - {",", *result, *diagonals}
    return Dims(inputs, (tuple(result),), summed, frozenset(diagonals))


@rule("trace diagonal", linear=ALL)
def _diagonal(op: Op, types: Types) -> Dims:
    x = labels_for(rank_of(op, types))
    rest = [label for label in x if label not in (x[op.attrs["axis1"]], x[op.attrs["axis2"]])]
    return Dims((x,), ((*rest, "*"),))
