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
    kept = [label for label, is_vector in zip("mn", vectors) if not is_vector]
    return Dims.parse(f"{x}, {y} -> ... {' '.join(kept)}")


@rule("linear_v2 linear", addend=2)
def _linear(op: Op, types: Types) -> Dims:
    weight = "n k" if op.attrs.get("transpose_weight") else "k n"
    return Dims.parse(f"... k, {weight}, ~ n -> ... n")


fixed("bmm", "b m k+, b k+ n -> b m n", linear=_BILINEAR)
fixed("mv", "m k+, k+ -> m", linear=_BILINEAR)
fixed("dot", "... k+, ... k+ -> ...", linear=_BILINEAR)
fixed("addmm", "~ m n, m k, k n -> m n", addend=0)
fixed("bilinear", "b i, b j, n i j, _ n -> b n")
fixed("triu tril", "... m! n! -> ... m n", linear=ALL)
fixed("baddbmm", "~ b m n, b m k, b k n -> b m n", addend=0)
fixed("weight_only_linear llm_int8_linear", "... _ -> ... _")
fixed("apply_per_channel_scale", "... k, k -> ... k")
fixed("spectral_norm weight_quantize weight_dequantize", "* -> *")

# Functions of each matrix in a stack.
fixed("cholesky inverse matrix_power", "... m! n! -> ... m n")
fixed("det matrix_rank", "... _ _ -> ...")
fixed("matrix_rank_tol", "... _ _, ... -> ...")
fixed("matrix_rank_atol_rtol", "... _ _, ... -> ...", {"rtol": "..."})
fixed("slogdet_v2", "... _ _ -> ..., ...")
fixed("eigvals svdvals", "... _ _ -> ... _")
fixed("eig", "... _ _ -> ... _, ... _ _")
fixed("eigh eigvalsh", "* -> *")  # Paddle's gradient for one matrix depends on the whole stack
fixed("svd", "... _ _ -> ... _ _, ... _, ... _ _")
fixed("lu", "... _ _ -> ... _ _, ... _, ...")
fixed("lu_unpack", "... _ _, ... _ -> ... _ _, ... _ _, ... _ _")
fixed("lu_solve", "... m! k, ... _ _, ... _ -> ... m k", linear=({0},))
fixed("cholesky_solve", "... m! k, ... _ _ -> ... m k", linear=({0},))
fixed("triangular_solve", "... _ _, ... m! k -> ... m k", linear=({1},))
fixed("lstsq", "* -> *")  # its kernel drops the axis of a stack of one


@rule("slogdet")
def _slogdet(op: Op, types: Types) -> Dims:
    """Paddle declares the wrong rank for its result, and later ops are built on that."""
    is_right = len(types[op.outputs[0]].shape) == rank_of(op, types) - 1
    return Dims.parse("... _ _ -> _ ..." if is_right else "* -> *")


@rule("qr")
def _qr(op: Op, types: Types) -> Dims:
    return Dims.parse(
        "... _ _ -> *, ... _ _" if op.attrs["mode"] == "r" else "... _ _ -> ... _ _, ... _ _"
    )


@rule("solve", linear=({1},))
def _solve(op: Op, types: Types) -> Dims:
    matrices, sides = rank_of(op, types), rank_of(op, types, 1)
    if sides == 1:
        return Dims.parse("... _ _, m! -> ... m")
    # With one dimension less, the sizes at run time decide between vectors and a matrix.
    return Dims.parse("* -> *" if sides == matrices - 1 else "... _ _, ... m! k -> ... m k")


@rule("fused_gemm_epilogue fp8_fp8_half_gemm_fused")
def _fused_product(op: Op, types: Types) -> Dims:
    turned = op.attrs.get("trans_x") or op.attrs.get("transpose_x")
    return Dims.parse("... _ m -> ... m _" if turned else "... _ -> ... _")


@rule("kron", linear=_BILINEAR)
def _kron(op: Op, types: Types) -> Dims:
    """A dimension of one operand is kept where the other has a single entry."""
    result = labels_for(len(types[op.outputs[0]].shape))
    shapes = [(1,) * (len(result) - len(types[n].shape)) + types[n].shape for n in op.inputs]
    kept = tuple(label if 1 in sizes else None for label, *sizes in zip(result, *shapes))
    return Dims((("~", *kept),) * 2, (kept,))


@rule("cross", linear=_BILINEAR)
def _cross(op: Op, types: Types) -> Dims:
    """Without an axis it takes the first of size 3, which an unknown size may turn out to be."""
    shape, axis = types[op.inputs[0]].shape, op.attrs["axis"]
    axes = (
        [axis]
        if axis < len(shape)
        else [n for n in range(shape.index(3) + 1) if shape[n] in (3, -1)]
    )
    return Dims.elementwise(op, types).whole(*axes)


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


@rule("diag_embed", linear=ALL)
def _diag_embed(op: Op, types: Types) -> Dims:
    *leading, _ = labels_for(rank := rank_of(op, types))
    result = list(leading)
    for axis in sorted(op.attrs[name] % (rank + 1) for name in ("dim1", "dim2")):
        result.insert(axis, None)
    return Dims(((*leading, None),), (tuple(result),))


@rule("fill_diagonal_tensor", linear=ALL)
def _fill_diagonal_tensor(op: Op, types: Types) -> Dims:
    x, axes = labels_for(rank_of(op, types)), (op.attrs["dim1"], op.attrs["dim2"])
    rest = [label for label in x if label not in (x[axes[0]], x[axes[1]])]
    return Dims((x, (*rest, "*")), (x,)).whole(*axes)


fixed("diag", "* -> *", linear=ALL)
fixed("fill_diagonal", "...! -> ...", linear=ALL)
