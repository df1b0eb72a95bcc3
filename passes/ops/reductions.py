"""Ops that work along some axes."""

from dataclasses import replace

from passes.ir import Op
from passes.ops.dims import Dims, Types, axes_of, labels_for, rank_of
from passes.ops.registry import ALL, fixed, rule
from passes.ops.structures import Sort


def _axes(op: Op, types: Types) -> tuple[int, ...]:
    rank = rank_of(op, types)
    everything = any(op.attrs.get(name) for name in ("asvector", "flatten", "reduce_all"))
    name = "dim" if "dim" in op.attrs else "axis"
    return tuple(range(rank)) if everything else axes_of(op, rank, name) or tuple(range(rank))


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


@rule("max min amax amin all any logsumexp argmax argmin frobenius_norm var std")
@rule("kthvalue mode max_with_index min_with_index")
@rule("prod", arithmetic="prod")
def _reduction(op: Op, types: Types) -> Dims:
    return Dims.reduction(op, types, _axes(op, types))


@rule("median nanmedian")
def _median(op: Op, types: Types) -> Dims:
    dims = _reduction(op, types)
    return replace(dims, outputs=dims.outputs[:1]) if op.attrs["mode"] == "avg" else dims


@rule("p_norm")
def _norm(op: Op, types: Types) -> Dims:
    return Dims.reduction(op, types, _axes(op, types), summed=op.attrs["porder"] in (0, 1))


@rule("softmax log_softmax gumbel_softmax cummax cummin")
@rule("flip reverse", linear=ALL)
def _along(op: Op, types: Types) -> Dims:
    return Dims.elementwise(op, types).whole(*axes_of(op, rank_of(op, types)))


@rule("argsort")
def _argsort(op: Op, types: Types) -> Dims:
    x = types[op.inputs[0]]
    is_of_keys = len(x.shape) == 1 and not x.is_float and not op.attrs["descending"]
    return replace(_along(op, types), structure=Sort() if is_of_keys else None)


@rule("cumsum roll", linear=({0},))
@rule("logcumsumexp")
def _along_or_flat(op: Op, types: Types) -> Dims:
    x, result = labels_for(rank_of(op, types)), types[op.outputs[0]].shape
    return Dims((x,), (x if len(x) == len(result) else (None,),)).whole(*_axes(op, types))


@rule("norm")
def _normalize(op: Op, types: Types) -> Dims:
    x, axes = labels_for(rank_of(op, types)), axes_of(op, rank_of(op, types))
    norms = tuple(None if axis in axes else label for axis, label in enumerate(x))
    return Dims(
        (x,), (x, norms if len(op.outputs) > 1 and not op.attrs["is_test"] else ("*",))
    ).whole(*axes)


@rule("renorm")
def _renorm(op: Op, types: Types) -> Dims:
    rank = rank_of(op, types)
    return Dims.elementwise(op, types).whole(*set(range(rank)) - {*axes_of(op, rank)})


@rule("dist")
def _dist(op: Op, types: Types) -> Dims:
    return Dims.parse("...+, ... -> *" if op.attrs["p"] in (0, 1) else "..., ... -> *")


@rule("reduce_as", linear=({0},))
def _reduce_as(op: Op, types: Types) -> Dims:
    x, target = labels_for(rank_of(op, types)), types[op.inputs[1]].shape
    kept = tuple(
        None if size == 1 else label for label, size in zip(labels_for(len(target)), target)
    )
    return Dims((x, kept), (kept,), frozenset(filter(None, x)) - {*kept}, unread=(1,))


fixed("clip_by_norm", "...! -> ...")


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
