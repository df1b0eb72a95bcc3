"""Ops that work along some axes."""

from dataclasses import replace

from passes.ir import Op
from passes.ops.dims import Dims, Types, axes_of, labels_for, rank_of
from passes.ops.registry import ALL, fixed, rule


def _axes(op: Op, types: Types) -> tuple[int, ...]:
    rank = rank_of(op, types)
    everything = any(op.attrs.get(name) for name in ("asvector", "flatten", "reduce_all"))
    return tuple(range(rank)) if everything else axes_of(op, rank) or tuple(range(rank))


@rule("sum", linear=ALL)
@rule("nansum")
def _sum(op: Op, types: Types) -> Dims:
    return Dims.reduction(op, types, _axes(op, types), summed=True)


@rule("mean", linear=ALL)
def _mean(op: Op, types: Types) -> Dims:
    return replace(_sum(op, types), mean=True)


@rule("mean_all", linear=ALL)
def _mean_all(op: Op, types: Types) -> Dims:
    return replace(Dims.parse("...+ -> *"), mean=True)


fixed("squared_l2_norm l1_norm count_nonzero count_elements", "...+ -> *")


@rule("max min amax amin all any logsumexp argmax argmin frobenius_norm median nanmedian var std")
@rule("kthvalue mode")
@rule("prod", arithmetic="prod")
def _reduction(op: Op, types: Types) -> Dims:
    return Dims.reduction(op, types, _axes(op, types))


@rule("p_norm")
def _norm(op: Op, types: Types) -> Dims:
    return Dims.reduction(op, types, _axes(op, types), summed=op.attrs["porder"] in (0, 1))


@rule("softmax log_softmax gumbel_softmax cummax cummin argsort")
@rule("flip", linear=ALL)
def _along(op: Op, types: Types) -> Dims:
    return Dims.elementwise(op, types).whole(*axes_of(op, rank_of(op, types)))


@rule("cumsum roll", linear=({0},))
@rule("logcumsumexp")
def _along_or_flat(op: Op, types: Types) -> Dims:
    x, result = labels_for(rank_of(op, types)), types[op.outputs[0]].shape
    return Dims((x,), (x if len(x) == len(result) else (None,),)).whole(*_axes(op, types))


@rule("cumprod")
def _cumprod(op: Op, types: Types) -> Dims:
    return Dims.elementwise(op, types).whole(op.attrs["dim"])


@rule("topk")
def _topk(op: Op, types: Types) -> Dims:
    return Dims.reduction(op, types, axes_of(op, rank_of(op, types)))


@rule("fft_c2c fft_r2c fft_c2r")
def _fft(op: Op, types: Types) -> Dims:
    return Dims.reduction(op, types, axes_of(op, rank_of(op, types), "axes"))


fixed("unique unique_consecutive bincount histogram auc allclose equal_all", "* -> *")


@rule("accuracy")
def _accuracy(op: Op, types: Types) -> Dims:
    return replace(Dims.parse("n+ *, n *, n * -> *"), mean=True)
