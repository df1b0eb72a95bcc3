"""Checks that inserted ops keep their values in types that hold them.

Terms know nothing of types, and a type rule takes the program's word for a new value's dtype.
"""

from collections.abc import Collection

from passes.ir import Op, Program, Type
from passes.sections import ONCE

# They cast their operands to their result's dtype. `convert` does too, but says so.
_COMPUTING = (
    "accumulate",
    "addend",
    "weigh",
    "ratio",
    "add_scalars",
    "count_nonzero",
    "count_labels",
)


def check_precision(op: Op, program: Program, usual: Collection[str]) -> None:
    """Raises a TypeError. `usual` has the dtypes that the original graph itself computes in."""
    types = program.types
    operands = [types[name] for name in op.inputs]
    if op.type in _COMPUTING and (result := types[op.outputs[0]]).is_float:
        is_narrower = any(each.item_bytes > result.item_bytes for each in operands)
        if is_narrower and result.dtype not in usual:
            raise TypeError(f"it would round its operands to {result.dtype}")
    if op.type.startswith("count_") or _converts_a_total(op, program):
        result = types[op.outputs[0]]
        if result.is_float and result.item_bytes == 2 and result.dtype not in usual:
            raise TypeError(f"it would round a count or a sum to {result.dtype}")
    if op.type in ("weigh", "ratio"):
        _, factor = operands
        if factor.item_bytes == 2 and factor.dtype not in usual:
            raise TypeError(f"its factor has been rounded to {factor.dtype}")
    if op.type == "addend" and types[op.outputs[0]].is_narrow:
        raise TypeError(f"it would be summed in {types[op.outputs[0]].dtype}")
    if op.type == "accumulate":
        total, x = operands[:2]
        if total.is_narrow:
            raise TypeError(f"it would sum in {total.dtype}")
        if x.is_static and total.shape != x.shape and not (total.is_scalar and x.is_scalar):
            raise TypeError(f"it adds {x} to {total}")
    if op.type == "check_finite_and_unscale":
        _require(operands[-1:], ["float32"])
        if not operands[-2].is_scalar:
            raise TypeError(f"its flag is {operands[-2]}, not one number")
    if op.type == "update_loss_scaling":
        _require(operands[:3], ["float32", "int32", "int32"])


def _converts_a_total(op: Op, program: Program) -> bool:
    """A pass may compress activations and gradients."""
    is_single = op.type == "convert" and not program.types[op.inputs[0]].shape
    return is_single and op.section in ONCE and op.inputs[0] not in program.gradients.values()


def _require(scalars: list[Type], dtypes: list[str]) -> None:
    for found, dtype in zip(scalars, dtypes):
        if not found.is_scalar or found.dtype != dtype:
            raise TypeError(f"it needs one {dtype}, not {found}")
