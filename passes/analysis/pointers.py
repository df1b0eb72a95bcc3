"""Follows the numbers of rows, which count from 0 in every micro-batch.

They mean what they do in the whole batch only as an index along the dimension that they number.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from passes.analysis.batch_facts import BatchFact, Kind, MixesRows, Pointer, Why
from passes.analysis.shapes import Shapes
from passes.analysis.sizes import Extent, Size, as_size, has_rows, over, row_symbol, times
from passes.ir import Op
from passes.ops import structures as s
from passes.ops.dims import Dims
from passes.ops.registry import rule_of


def pointers_after(
    op: Op, dims: Dims, inputs: Sequence[BatchFact], shapes: Shapes, used: Collection[int] = ()
) -> list[Pointer | None]:
    """For each result. Raises MixesRows if the op takes row numbers for data.

    `used` are the operands that have served as an index along the rows.
    """
    none: list[Pointer | None] = [None] * len(op.outputs)
    ignored = (*used, *dims.unread)
    given = {n: f.pointer for n, f in enumerate(inputs) if f.pointer and n not in ignored}
    if isinstance(dims.structure, s.Sort) and inputs[0].kind is Kind.ROWS:
        if given and not given[0].is_permutation:
            raise MixesRows(Why.ROW_NUMBERS)
        places = Pointer(shapes.of[op.inputs[0]][0], inputs[0].outer, is_permutation=True)
        return [given.get(0), places]
    given = {n: replace(pointer, is_permutation=False) for n, pointer in given.items()}
    if not given:
        return [_made(op, dims, inputs, shapes), *none[1:]] if op.outputs else []
    rule, is_whole = rule_of(op.type), op.outputs and "int" in shapes.types[op.outputs[0]].dtype
    if is_whole and rule.arithmetic in ("//", "%") and list(given) == [0]:
        return [_divided(op, given[0], shapes)]
    if is_whole and rule.arithmetic and len(given) == 1:
        return [_calculated(op, rule.arithmetic, *given.popitem(), shapes)]
    if is_whole and isinstance(dims.structure, s.Concat):
        return [_joined(op, dims.structure, given, inputs, shapes)]
    if rule.moves and not dims.structure and len(inputs) == len(op.outputs) > 1:
        if any(pointer.column for pointer in given.values()):
            raise MixesRows(Why.ROW_NUMBERS)
        return [given.get(n) for n in range(len(inputs))]  # each is broadcast to the others
    if not (is_whole and rule.moves and list(given) == [0]):
        raise MixesRows(Why.ROW_NUMBERS)
    return [_moved(op, dims, given[0], index, shapes) for index in range(len(op.outputs))]


def _made(op: Op, dims: Dims, inputs: Sequence[BatchFact], shapes: Shapes) -> Pointer | None:
    structure = dims.structure
    if isinstance(structure, s.Range):
        start, end, step = (shapes.asked(op, slot) for slot in ("start", "end", "step"))
        if start != (0,) or not end or not step or shapes.types[op.outputs[0]].is_float:
            raise MixesRows(Why.ROW_NUMBERS)
        return Pointer(end[0], has_room=step != (1,))
    if isinstance(structure, s.Select) and structure.coordinates and inputs[0].kind is Kind.ROWS:
        axis, shape = inputs[0].axis or 0, shapes.of[op.inputs[0]]
        return Pointer(shape[axis], inputs[0].outer, (1, axis) if len(shape) > 1 else None)
    return None


def _calculated(op: Op, operator: str, position: int, pointer: Pointer, shapes: Shapes) -> Pointer:
    """As in `row * classes + label`. The offset is trusted to stay within the row's entries."""
    factor: Extent | None = None
    offset = operator == "+" or (operator == "-" and position == 0)
    if operator == "scale" and len(op.inputs) == 1 and not op.attrs["scale"] % 1:
        factor, offset = int(op.attrs["scale"]), bool(op.attrs["bias"])
        if offset and not -1 <= op.attrs["bias"] < (factor if factor > 1 else 2**31):
            raise MixesRows(Why.ROW_NUMBERS)
    elif operator == "*" and len(given := shapes.contents(op.inputs[1 - position]) or ()) == 1:
        factor = given[0]
    if factor is not None and factor != 1:
        if has_rows(factor) or as_size(factor).coefficient <= 0:
            raise MixesRows(Why.ROW_NUMBERS)
        pointer = replace(pointer, size=times(pointer.size, factor), has_room=True)
    if pointer.column or (factor is None and not offset) or (offset and not pointer.has_room):
        raise MixesRows(Why.ROW_NUMBERS)
    return pointer


def _divided(op: Op, pointer: Pointer, shapes: Shapes) -> Pointer | None:
    """The reverse: a row's entries, so many at a time, and the place among those, which is data."""
    symbol, (count, *others) = row_symbol(pointer.size), shapes.contents(op.inputs[1]) or (0,)
    if pointer.column or others or not symbol or not isinstance(count, int) or count < 1:
        raise MixesRows(Why.ROW_NUMBERS)
    entries = as_size(over(pointer.size, times(Size.of(symbol), pointer.outer or 1)))
    if entries.rows or entries.coefficient % count:
        raise MixesRows(Why.ROW_NUMBERS)
    is_quotient = rule_of(op.type).arithmetic == "//"
    return Pointer(over(pointer.size, count), pointer.outer) if is_quotient else None


def _joined(
    op: Op, concat: s.Concat, given: dict[int, Pointer], inputs: Sequence[BatchFact], shapes: Shapes
) -> Pointer:
    position, first = next(iter(given.items()))
    if len(given) == len(inputs) and len(set(given.values())) == 1:
        if not first.column or (first.column[0] != concat.axis and not concat.new):
            return first
        raise MixesRows(Why.ROW_NUMBERS)
    widths = [1 if concat.new else shapes.of[name][concat.axis] for name in op.inputs]
    before = [width for width in widths[:position] if isinstance(width, int)]
    if len(given) > 1 or len(before) < position or (first.column or widths[position] != 1):
        raise MixesRows(Why.ROW_NUMBERS)
    return replace(first, column=(concat.axis, sum(before)))


def _moved(op: Op, dims: Dims, pointer: Pointer, index: int, shapes: Shapes) -> Pointer | None:
    if pointer.column is None:
        return pointer
    (axis, column), structure = pointer.column, dims.structure
    before, after = shapes.of[op.inputs[0]], shapes.of[op.outputs[index]]
    if isinstance(structure, s.Reshape) and axis == len(before) - 1 and after[-1:] == before[-1:]:
        return replace(pointer, column=(len(after) - 1, column))
    label, labels = dims.inputs[0][axis], dims.outputs[index]
    width = after[labels.index(label)] if label and label in labels else 1
    start: Extent | None = 0
    if isinstance(structure, s.Divide) and structure.axis == axis:
        widths = [shapes.of[name][axis] if len(after) == len(before) else 1 for name in op.outputs]
        start = shapes.symbols.total(widths[:index])
    elif isinstance(structure, s.Slice) and axis in structure.axes:
        start = (shapes.bounds(op, structure.axes.index(axis), before[axis]) or [None])[0]
    elif label not in labels or width != before[axis] or label is None:
        raise MixesRows(Why.ROW_NUMBERS)
    if not isinstance(start, int) or not isinstance(width, int):
        raise MixesRows(Why.ROW_NUMBERS)
    if not start <= column < start + width:
        return None
    return replace(pointer, column=(labels.index(label), column - start) if width > 1 else None)
