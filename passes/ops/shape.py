"""Ops that make tensors, or move their elements about."""

from dataclasses import replace

from passes.ir import Op
from passes.ops import structures as s
from passes.ops.dims import Dims, Labels, Types, axes_of, labels_for, rank_of
from passes.ops.registry import ALL, fixed, rule

_MOVES = {"linear": ALL, "moves": True}
_OPAQUE = Dims.parse("* -> *")


def _without(labels: Labels, axes: tuple[int, ...]) -> Labels:
    return tuple(label for axis, label in enumerate(labels) if axis not in axes)


@rule("shape shape64 numel")
def _size(op: Op, types: Types) -> Dims:
    return replace(_OPAQUE, structure=s.SizeOf(total=op.type == "numel"), unread=(0,))


@rule("full full_with_tensor empty")
def _full(op: Op, types: Types) -> Dims:
    return replace(Dims.parse("-> ..."), structure=s.Sized())


@rule("linspace logspace")
def _linspace(op: Op, types: Types) -> Dims:
    return replace(Dims.parse("-> n!"), structure=s.Sized("number" if "lin" in op.type else "num"))


@rule("arange range_v2")
def _arange(op: Op, types: Types) -> Dims:
    return replace(Dims.parse("-> n"), structure=s.Range())


fixed("assign_value full_int_array eye tril_indices triu_indices read_file", "-> *")
# They work on memory, which tells nothing of dimensions.
fixed("as_strided set view_slice coalesce_tensor", "* -> *")
fixed("view_dtype", "... _ -> ... _")
fixed("is_empty", "* -> *")


@rule("full_batch_size_like uniform_random_batch_size_like")
def _batch_size_like(op: Op, types: Types) -> Dims:
    given, made = (" _" * op.attrs[name] for name in ("input_dim_idx", "output_dim_idx"))
    return replace(Dims.parse(f"{given} b * -> {made} b *"), unread=(0,))


@rule("expand", **_MOVES)
def _expand(op: Op, types: Types) -> Dims:
    return replace(Dims.parse("... -> ..."), structure=s.Sized())


@rule("expand_as", **_MOVES)
def _expand_as(op: Op, types: Types) -> Dims:
    return replace(Dims.elementwise(op, types), unread=(1,))


@rule("tile", **_MOVES)
def _tile(op: Op, types: Types) -> Dims:
    return replace(Dims.parse("... -> ..."), structure=s.Tile())


@rule("repeat_interleave repeat_interleave_with_tensor_index", linear=({0},), moves=True)
def _repeat_interleave(op: Op, types: Types) -> Dims:
    x = labels_for(rank_of(op, types))
    (axis,) = axes_of(op, len(x))
    return Dims((x, (x[axis],)), (x,), structure=s.Interleave(axis))


@rule("reshape", **_MOVES)
def _reshape(op: Op, types: Types) -> Dims:
    return replace(_OPAQUE, structure=s.Reshape())


@rule("view_shape", **_MOVES)
def _view(op: Op, types: Types) -> Dims:
    return replace(_OPAQUE, structure=s.Reshape("dims"))


@rule("flatten", **_MOVES)
def _flatten(op: Op, types: Types) -> Dims:
    (start,), (stop,) = (axes_of(op, rank_of(op, types), n) for n in ("start_axis", "stop_axis"))
    return replace(_OPAQUE, structure=s.Reshape(None, range(start, stop + 1)))


@rule("squeeze", **_MOVES)
def _squeeze(op: Op, types: Types) -> Dims:
    shape = types[op.inputs[0]].shape
    x, asked = labels_for(len(shape)), axes_of(op, len(shape)) or range(len(shape))
    return Dims((x,), (_without(x, tuple(axis for axis in asked if shape and shape[axis] == 1)),))


@rule("unsqueeze", **_MOVES)
def _unsqueeze(op: Op, types: Types) -> Dims:
    x = labels_for(rank_of(op, types))
    result = list(x)
    for axis in op.attrs["axis"]:
        result.insert(int(axis) % (len(result) + 1), None)
    return Dims((x,), (tuple(result),))


@rule("transpose", **_MOVES)
def _transpose(op: Op, types: Types) -> Dims:
    x = labels_for(rank_of(op, types))
    return Dims((x,), (tuple(x[axis] for axis in op.attrs["perm"]),))


@rule("transpose_grad", **_MOVES)
def _transpose_grad(op: Op, types: Types) -> Dims:
    forward = _transpose(op, types)
    return Dims(forward.outputs, forward.inputs)


@rule("concat stack", **_MOVES)
def _concat(op: Op, types: Types) -> Dims:
    result, new = labels_for(len(types[op.outputs[0]].shape)), op.type == "stack"
    (axis,) = axes_of(op, len(result))
    each = _without(result, (axis,) * new)
    return Dims((each,) * len(op.inputs), (result,), structure=s.Concat(axis, new))


@rule("split split_with_num unbind unstack", **_MOVES)
def _split(op: Op, types: Types) -> Dims:
    x = labels_for(rank_of(op, types))
    (axis,) = axes_of(op, len(x))
    each = _without(x, (axis,) * op.type.startswith("un"))
    structure = s.Divide(axis, "sections" if op.type == "split" else None)
    return Dims((x,), (each,) * len(op.outputs), structure=structure)


@rule("slice strided_slice", linear=({0},), moves=True)
def _slice(op: Op, types: Types) -> Dims:
    x = labels_for(rank_of(op, types))
    dropped = axes_of(op, len(x), "decrease_axis") if "decrease_axis" in op.attrs else ()
    return Dims((x,), (_without(x, dropped),), structure=s.Slice(axes_of(op, len(x), "axes")))


@rule("set_value set_value_with_tensor", linear=ALL)
def _set_value(op: Op, types: Types) -> Dims:
    x = labels_for(rank_of(op, types))
    axes, dropped = axes_of(op, len(x), "axes"), axes_of(op, len(x), "decrease_axes")
    part = list(_without(tuple(None if a in axes else label for a, label in enumerate(x)), dropped))
    for axis in op.attrs["none_axes"]:
        part.insert(axis, None)
    if op.type.startswith("set_value_with_tensor"):
        part = [None] * (rank_of(op, types, 1) - len(part)) + part
        return Dims((x, ("~", *part)), (x,)).whole(*axes)
    # An array of values is an attribute, and has its own sizes.
    sizes = zip(reversed(part), reversed(op.attrs["shape"]))
    fixed = frozenset(label for label, size in sizes if label and size != 1)
    return Dims((x,), (x,), needed=fixed).whole(*axes)


@rule("pad", linear=({0},))
def _pad(op: Op, types: Types) -> Dims:
    x, sides = labels_for(rank_of(op, types)), op.attrs["paddings"]
    kept = (None if any(sides[2 * axis : 2 * axis + 2]) else label for axis, label in enumerate(x))
    return Dims((x,), (tuple(kept),))


@rule("crop", linear=({0},), moves=True)
def _crop(op: Op, types: Types) -> Dims:
    x = labels_for(rank_of(op, types))
    bounds = zip(x, op.attrs.get("shape", [0] * len(x)), op.attrs.get("offsets", [1] * len(x)))
    return Dims((x,), (tuple(n if (size, at) == (-1, 0) else None for n, size, at in bounds),))


@rule("frame stft")
def _frame(op: Op, types: Types) -> Dims:
    return Dims.parse("_ ... -> _ _ ..." if op.attrs.get("axis") == 0 else "... _ -> ... _ _")


@rule("overlap_add", linear=ALL)
def _overlap_add(op: Op, types: Types) -> Dims:
    return Dims.parse("_ _ ... -> _ ..." if op.attrs["axis"] == 0 else "... _ _ -> ... _")


@rule("meshgrid", linear=ALL)
def _meshgrid(op: Op, types: Types) -> Dims:
    grid = labels_for(len(op.inputs))
    return Dims(tuple(("~", label) for label in grid), (grid,) * len(grid))


fixed("create_array create_array_like array_length", "* -> *")


@rule("array_write_ array_read slice_array_dense slice_array array_pop")
def _array_element(op: Op, types: Types) -> Dims:
    return Dims((), (), structure=s.TensorArray(int(op.type == "array_write_")))


@rule("array_to_tensor")
def _array_to_tensor(op: Op, types: Types) -> Dims:
    (axis,) = axes_of(op, len(types[op.outputs[0]].shape))
    stacks = op.attrs["use_stack"]
    return Dims((), (), structure=s.TensorArray(0, *((axis, None) if stacks else (None, axis))))


@rule("convert")
def _convert(op: Op, types: Types) -> Dims | None:
    """A pass's own cast, which may also reshape."""
    keeps_shape = types[op.inputs[0]].shape == types[op.outputs[0]].shape
    return Dims.elementwise(op, types) if keeps_shape else None
