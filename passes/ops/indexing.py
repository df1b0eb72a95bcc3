"""Ops that read or write where an index or a mask says."""

from dataclasses import replace

from passes.ir import Op
from passes.ops.dims import Dims, Labels, Types, axes_of, labels_for, rank_of
from passes.ops.registry import fixed, note, rule
from passes.ops.structures import Index, Select, Unselect

_PICKS = {"linear": ({0},), "moves": True}


def _named(prefix: str, rank: int) -> Labels:
    return tuple(f"{prefix}{n}" for n in reversed(range(rank)))


def _around(op: Op, types: Types) -> tuple[Labels, Labels]:
    """The labels of the first operand's dimensions before its axis, and after it."""
    x = labels_for(rank_of(op, types))
    (axis,) = axes_of(op, len(x)) if "axis" in op.attrs or "axis" in op.slots else (0,)
    return x[:axis], x[axis + 1 :]


@rule("gather index_select", **_PICKS)
def _gather(op: Op, types: Types) -> Dims:
    before, after = _around(op, types)
    picked = ("i",) * min(rank_of(op, types, 1), 1)
    inputs = (*before, "n", *after), (*picked, "*")
    return Dims(inputs, ((*before, *picked, *after),), indexes=(Index("n", 1),))


@rule("scatter index_add")
def _scatter(op: Op, types: Types) -> Dims:
    before, after = _around(op, types)
    picked = ("i",) * min(rank_of(op, types, 1), 1)
    x, updates = (*before, "n", *after), (*before, *picked, *after)
    return Dims((x, (*picked, "*"), updates), (x,), indexes=(Index("n", 1),))


@rule("take_along_axis", **_PICKS)
def _take_along_axis(op: Op, types: Types) -> Dims:
    before, after = _around(op, types)
    x, index = (*before, "n", *after), (*before, "i", *after)
    # The kernel does not broadcast: a shorter index reaches only the first entries.
    sizes = zip(index, *(types[name].shape for name in op.inputs[:2]))
    partly = frozenset(str(n) for n, whole, part in sizes if n != "i" and part not in (whole, -1))
    return Dims((x, index), (index,), needed=partly, indexes=(Index("n", 1),))


@rule("put_along_axis")
def _put_along_axis(op: Op, types: Types) -> Dims:
    taking = _take_along_axis(op, types)
    x, index = taking.inputs
    return replace(taking, inputs=(x, index, ("~", *index)), outputs=(x,))


@rule("index_sample", **_PICKS)
def _index_sample(op: Op, types: Types) -> Dims:
    return replace(Dims.parse("b n, b i -> b i"), indexes=(Index("n", 1),))


@rule("embedding", linear=({1},), vocabulary=1)
@rule("embedding_with_scaled_gradient", linear=({1},))
def _embedding(op: Op, types: Types) -> Dims:
    # The scaled gradient is divided by how often each word occurs in the whole operand.
    words = "..." if op.type == "embedding" else "...!"
    return replace(Dims.parse(f"{words}, n d -> ... d"), indexes=(Index("n", 0),))


@rule("gather_nd", **_PICKS)
def _gather_nd(op: Op, types: Types) -> Dims | None:
    x, (*leading, count) = labels_for(rank_of(op, types)), types[op.inputs[1]].shape
    picked = _named("i", len(leading))
    indexes = tuple(Index(str(label), 1, column) for column, label in enumerate(x[:count]))
    result = *picked, *x[count:]
    return Dims((x, (*picked, None)), (result,), indexes=indexes) if count >= 0 else None


@rule("scatter_nd_add")
def _scatter_nd_add(op: Op, types: Types) -> Dims | None:
    taking = _gather_nd(op, types)
    return taking and replace(
        taking, inputs=(*taking.inputs, *taking.outputs), outputs=taking.inputs[:1]
    )


@rule("index_put")
def _index_put(op: Op, types: Types) -> Dims | None:
    x, given = labels_for(rank_of(op, types)), [types[name] for name in op.inputs[1:-1]]
    if [each.dtype for each in given] == ["bool"]:
        count = len(given[0].shape)
        return Dims((x, x[:count], ("~", "i", *x[count:])), (x,), structure=Unselect(1, "i"))
    if any(each.dtype == "bool" for each in given):
        return None
    picked = [_named("i", len(each.shape)) for each in given]
    values = "~", *max(picked, key=len), *x[len(given) :]
    indexes = tuple(Index(str(label), 1 + n) for n, label in enumerate(x[: len(given)]))
    return Dims((x, *picked, values), (x,), indexes=indexes)


@rule("masked_select", **_PICKS)
def _masked_select(op: Op, types: Types) -> Dims:
    return replace(Dims.parse("..., ... -> _"), structure=Select(1))


@rule("nonzero")
def _nonzero(op: Op, types: Types) -> Dims:
    return replace(Dims.parse("... -> _ _"), structure=Select(0, coordinates=True))


fixed("restrict_nonzero", "* -> *")  # it is told how many it will find in the whole operand


@rule("multiplex")
def _multiplex(op: Op, types: Types) -> Dims:
    return Dims.parse("-> b ...", inputs="b ...", index="b _")


@rule("searchsorted")
def _searchsorted(op: Op, types: Types) -> Dims:
    return Dims.parse("_, ... -> ..." if rank_of(op, types) == 1 else "... _, ... i -> ... i")


note("nonzero arange range_v2 nms if while pylayer", sized_by=0)
note("masked_select slice strided_slice split repeat_interleave_with_tensor_index", sized_by=1)
note("baddbmm full_batch_size_like lu_solve multiplex qr svdvals warpctc", needs_rows=True)
note("index_add scatter_nd_add", adds_back=True)
note(
    "scatter scatter_nd_add index_add index_put put_along_axis set_value_with_tensor",
    puts_back=True,
)
