"""What an op does to dimensions beyond keeping them, summing them or needing them whole.

A `slot` names sizes that the op takes as an attribute, or as the operands in that slot.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reshape:
    """The first operand's elements keep their order. Without a slot, `merged` axes become one."""

    slot: str | None = "shape"
    merged: range = range(0)


@dataclass(frozen=True)
class Sized:
    """The result has this shape. Its new dimensions repeat one value, or hold independent draws."""

    slot: str = "shape"


@dataclass(frozen=True)
class Tile:
    slot: str = "repeat_times"


@dataclass(frozen=True)
class Interleave:
    """Repeats each element along an axis, as often as a number or the second operand says."""

    axis: int
    slot: str = "repeats"


@dataclass(frozen=True)
class Concat:
    axis: int  # of the result
    new: bool = False  # the operands lack that axis


@dataclass(frozen=True)
class Divide:
    """Into equal parts, unless the slot has their sizes. They may lack the axis."""

    axis: int
    slot: str | None = None


@dataclass(frozen=True)
class Slice:
    """By the slots `starts`, `ends` and, if the op has it, `strides`."""

    axes: tuple[int, ...]


@dataclass(frozen=True)
class Range:
    """By the slots `start`, `end` and `step`."""


@dataclass(frozen=True)
class SizeOf:
    """The first operand's shape, or with `total` the number of its elements."""

    total: bool = False


@dataclass(frozen=True)
class Select:
    """The elements where the operand `mask` is not zero, or with `coordinates` their places."""

    mask: int
    coordinates: bool = False


@dataclass(frozen=True)
class Unselect:
    """The dimension `label` has one entry for each element that the operand `mask` selects."""

    mask: int
    label: str


@dataclass(frozen=True)
class Sort:
    """A vector of whole numbers in order, and the place that each of them had."""


@dataclass(frozen=True)
class Index:
    """An operand, or one column of its last axis, holds positions along the dimension `label`."""

    label: str
    operand: int
    column: int | None = None


@dataclass(frozen=True)
class TensorArray:
    """An array has the dimensions of its elements. The result has those of `operand`."""

    operand: int
    stacked_at: int | None = None  # the new axis along which the elements lie
    joined_at: int | None = None  # or the axis of theirs along which they are joined


Structure = (
    Reshape
    | Sized
    | Tile
    | Interleave
    | Concat
    | Divide
    | Slice
    | Range
    | SizeOf
    | Select
    | Unselect
    | Sort
    | TensorArray
)
