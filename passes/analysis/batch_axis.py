"""Follows the batch axis through one op."""

import math
from collections.abc import Mapping, Sequence

from passes.ir import Op, Type

REDUCTIONS = frozenset(
    "sum nansum mean max min amax amin prod all any logsumexp argmax argmin p_norm "
    "frobenius_norm median nanmedian var std kthvalue mode".split()
)
RESHAPES = frozenset(("reshape", "flatten", "view_shape"))
_BROADCASTING = frozenset(
    "add subtract multiply divide maximum minimum where elementwise_pow equal not_equal "
    "less_than less_equal greater_than greater_equal logical_and logical_or logical_xor "
    "remainder floor_divide expand expand_as tile masked_fill".split()
)
# Ops whose result for one row depends on the others when they work along the batch axis.
_ALONG_AN_AXIS = frozenset(
    "softmax log_softmax cross_entropy_with_softmax cumsum cumprod cummax cummin logcumsumexp "
    "argsort topk flip roll slice strided_slice split split_with_num unbind unstack norm "
    "gumbel_softmax set_value set_value_with_tensor".split()
)
BATCH_NORMS = frozenset(("batch_norm", "batch_norm_", "sync_batch_norm_", "data_norm"))
_GATHERS = frozenset(
    ("gather", "gather_nd", "index_select", "take_along_axis", "scatter", "index_elementwise_get")
)


def axes_of(op: Op, rank: int) -> list[int] | None:
    """The axes that an op works along, or None if they are not known before it runs."""
    if op.attrs.get("asvector") or op.attrs.get("flatten") or op.attrs.get("reduce_all"):
        return list(range(rank))
    given = op.attrs.get("axis", op.attrs.get("axes"))
    if given is None:
        return None
    axes = given if isinstance(given, Sequence) else [given]
    if not axes and op.type in REDUCTIONS:
        return list(range(rank))
    return [int(axis) % max(rank, 1) for axis in axes]


def mixes_rows(op: Op, axes: Mapping[str, int | None], types: Mapping[str, Type]) -> bool:
    """Whether one row's result depends on other rows. `axes` holds the inputs that have rows."""
    if op.type in BATCH_NORMS:
        return not (op.attrs.get("is_test") or op.attrs.get("use_global_stats"))
    if op.type in _BROADCASTING or op.type in ("matmul", "einsum"):
        landing = {
            output_axis(op, position, axes[name], op.outputs[0], types)
            for position, name in enumerate(op.inputs)
            if name in axes
        }
        return len(landing - {None}) > 1
    axis = axes.get(op.inputs[0])
    shape = types[op.inputs[0]].shape
    if axis is None:
        # Where we have lost track of the batch axis, it may be the one that a reduction removes.
        along = axes_of(op, len(shape)) if op.type in REDUCTIONS and op.type != "mean" else None
        return op.inputs[0] in axes and any(shape[each] == -1 for each in along or ())
    if op.type in RESHAPES and axis == 0 and shape[0] == -1:
        # As in reshape([8, -1]): a fixed number of rows that each take a part of the batch.
        result = types[op.outputs[0]].shape
        return len(result) > 1 and result[0] > 1 and -1 in result and shape.count(-1) == 1
    if op.type == "layer_norm":
        return bool(op.attrs.get("begin_norm_axis", 1) <= axis)
    return op.type.rstrip("_") in _ALONG_AN_AXIS and axis in (axes_of(op, len(shape)) or ())


def picks_rows(op: Op, axes: Mapping[str, int | None], types: Mapping[str, Type]) -> bool:
    """Whether the op indexes its first input along the batch axis."""
    if op.type not in _GATHERS or op.inputs[0] not in axes:
        return False
    return axes[op.inputs[0]] in (axes_of(op, len(types[op.inputs[0]].shape)) or [0])


def is_contracted(op: Op, position: int, axis: int, rank: int) -> bool | None:
    """Whether a product sums over this axis of an input; None if the op is no product."""
    if op.type == "einsum":
        found = _einsum_axis(op, position, axis, rank)
        return None if found is None else found < 0
    if op.type == "dot" or (op.type == "matmul" and rank == 1):
        return axis == rank - 1
    if op.type != "matmul":
        return None
    last = not op.attrs.get("transpose_x") if position == 0 else op.attrs.get("transpose_y")
    return axis == (rank - 1 if last else rank - 2)


def _einsum_axis(op: Op, position: int, axis: int, rank: int) -> int | None:
    """Where an input's axis lies in the result, or -1 if it is summed over."""
    operands, _, result = str(op.attrs["equation"]).partition("->")
    letters = operands.split(",")[position]
    return result.find(letters[axis]) if len(letters) == rank and "." not in operands else None


def output_axis(
    op: Op, position: int, axis: int | None, output: str, types: Mapping[str, Type]
) -> int | None:
    """Where the batch axis of an input lies in `output`; None if that cannot be told."""
    before, after = types[op.inputs[position]].shape, types[output].shape
    dynamic = [index for index, size in enumerate(after) if size == -1]
    found = None if axis is None else _by_rule(op, position, axis, before, after)
    if found is not None and 0 <= found < len(after):
        return found
    if len(dynamic) == 1 and (axis is None or before[axis] == -1):
        return dynamic[0]
    if axis is not None and axis < len(after) and after[axis] == before[axis]:
        return axis
    return None


def _by_rule(
    op: Op, position: int, axis: int, before: tuple[int, ...], after: tuple[int, ...]
) -> int | None:
    if op.type in _BROADCASTING:
        return axis + len(after) - len(before)
    if op.type == "transpose":
        return [int(a) % len(before) for a in op.attrs["perm"]].index(axis)
    if op.type == "einsum":
        return _einsum_axis(op, position, axis, len(before))
    if op.type == "matmul":
        if axis < len(before) - 2:
            return axis + len(after) - len(before)
        return max(len(after) - 2, 0) if position == 0 else len(after) - 1
    if op.type in RESHAPES:
        return _after_reshape(axis, before, after)
    if op.type == "rnn":  # time-major, and so are its states
        return 1
    if op.type in ("unsqueeze", "stack"):
        for added in sorted(axes_of(op, len(after)) or ()):
            axis += added <= axis
        return axis
    if len(after) < len(before) and (op.type in REDUCTIONS or op.type in _DROPPING):
        dropped = op.attrs.get("decrease_axis") or axes_of(op, len(before))
        return axis - sum(a < axis for a in dropped) if dropped else None
    return None


_DROPPING = frozenset(("squeeze", "unbind", "unstack", "slice"))


def _after_reshape(axis: int, before: tuple[int, ...], after: tuple[int, ...]) -> int | None:
    if before[axis] == -1 and after.count(-1) == 1:
        return after.index(-1)
    outer = math.prod(before[:axis])
    starts = [index for index in range(len(after)) if math.prod(after[:index]) == outer]
    return next((index for index in starts if after[index] != 1), starts[0] if starts else None)
