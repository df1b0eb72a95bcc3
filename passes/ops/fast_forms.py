"""When one of Paddle's ops has an equal form that is made of faster CPU kernels.

`fast-forms` marks such ops, the verifier holds each mark to these conditions, and lowering
builds the forms.
"""

from collections.abc import Callable, Mapping, Sequence

from passes.ir import Op, Trait, Type
from passes.ops.dims import Types
from passes.sections import TASKS, Section

Makers = Mapping[str, Op]  # the op that defines each name
_MOST_AXES = 6  # that `expand` takes
_FOR_ANY_ROWS = ("conv2d_grad", "log_softmax", "log_softmax_grad")


def has_fast_form(op: Op, types: Types, makers: Makers) -> bool:
    # Outside the tasks, a value may have more rows than it declares.
    is_placed = op.section in TASKS or (op.section == Section.WHOLE and op.type in _FOR_ANY_ROWS)
    is_usual = op.key is not None and is_placed and Trait.MAY_BE_EMPTY not in op.traits
    if not is_usual or op.type not in _CONDITIONS or not is_full_precision(op, types):
        return False
    shapes = [types[name].shape for name in (*op.inputs, *op.outputs) if name]
    fits = all(0 not in shape and len(shape) <= _MOST_AXES for shape in shapes)
    return fits and _CONDITIONS[op.type](op, types, makers)


def is_full_precision(op: Op, types: Mapping[str, Type]) -> bool:
    dtypes = {types[name].dtype for name in (*op.inputs, *op.outputs) if name}
    return dtypes in ({"float32"}, {"float64"}) and not op.casts


def tiled_axis(op: Op) -> int | None:
    """Counted from the end, if a `tile` or its gradient repeats along just one."""
    repeats = op.attrs.get("repeat_times", ())
    axes = [axis - len(repeats) for axis, count in enumerate(repeats) if count != 1]
    return axes[0] if len(axes) == 1 else None


def pieces_of(op: Op, types: Types) -> Sequence[tuple[int, ...]]:
    """For a split, or the gradient of `concat`: the shapes of the parts, from the split axis on."""
    names = op.inputs[:-1] or op.outputs
    axis = int(op.attrs["axis"]) % len(types[op.inputs[-1]].shape)
    return [types[name].shape[axis:] for name in names]


def _is_square_or_cube(op: Op, types: Types, makers: Makers) -> bool:
    """Products."""
    if op.type.startswith("pow"):
        return op.attrs.get("y") in (2, 3)
    maker = makers.get(op.inputs[1])  # `x ** 2` makes a tensor of its exponent
    is_number = maker and maker.type == "full" and not types[op.inputs[1]].shape
    of_base = len(op.outputs) == 1 and types[op.outputs[0] or op.inputs[1]].shape
    return bool(maker and is_number and maker.attrs["value"] in (2, 3) and of_base)


def _broadcasts(op: Op, types: Types, makers: Makers) -> bool:
    """The op on expanded operands. Only a factor that gets no gradient may change its shape."""
    return op.attrs.get("axis", -1) == -1 and len(op.outputs) == 1 and bool(op.outputs[0])


def _is_along_last_axis(op: Op, types: Types, makers: Makers) -> bool:
    """A product with ones."""
    shape = types[op.inputs[0]].shape
    is_last = op.attrs.get("axis") in ((-1,), (len(shape) - 1,))
    return is_last and len(op.inputs) == 1 and len(shape) > 1 and shape[-1] > 0


def _has_matrices(op: Op, types: Types, makers: Makers) -> bool:
    """A selection by the triangle of one matrix."""
    return len(types[op.inputs[0]].shape) > 2


def _adds_whole_tiles(op: Op, types: Types, makers: Makers) -> bool:
    """A sum of slices."""
    x, gradient = (types[name].shape for name in (op.inputs[0], op.inputs[-1]))
    axis = tiled_axis(op)
    return axis is not None and len(x) == len(gradient) and 0 < x[axis] < gradient[axis]


def _has_known_pieces(op: Op, types: Types, makers: Makers) -> bool:
    """Slices."""
    is_complete = all(op.outputs) and len(op.inputs) - 1 in (0, len(op.outputs))
    if "axis" not in op.attrs or not is_complete:
        return False
    return all(min(shape) > 0 for shape in pieces_of(op, types))


def _has_an_axis(op: Op, types: Types, makers: Makers) -> bool:
    """Its formula, op by op."""
    return bool(types[op.inputs[0]].shape)


def _keeps_the_image_size(op: Op, types: Types, makers: Makers) -> bool:
    """The image's gradient is a convolution too, with the filters turned round."""
    attrs, (_, _, *window) = op.attrs, types[op.inputs[1]].shape
    is_plain = (attrs["groups"], attrs["data_format"]) == (1, "NCHW")
    is_dense = {*attrs["strides"], *attrs["dilations"]} == {1} and window == [3, 3]
    padding = attrs["padding_algorithm"]
    is_padded = padding == "SAME" or (padding == "EXPLICIT" and {*attrs["paddings"]} == {1})
    return is_plain and is_dense and is_padded


_CONDITIONS: dict[str, Callable[[Op, Types, Makers], bool]] = {
    type: condition
    for types, condition in {
        "pow pow_grad elementwise_pow elementwise_pow_grad": _is_square_or_cube,
        "add subtract multiply divide multiply_grad": _broadcasts,
        "mean": _is_along_last_axis,
        "triu tril triu_grad tril_grad": _has_matrices,
        "tile_grad": _adds_whole_tiles,
        "split split_with_num concat_grad": _has_known_pieces,
        "log_softmax log_softmax_grad": _has_an_axis,
        "conv2d_grad": _keeps_the_image_size,
    }.items()
    for type in types.split()
}
