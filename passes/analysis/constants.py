"""Under fixed rows, a constant of that size may stand for rows. This tells which can."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from passes.analysis.batch_facts import BatchFact, Kind, MixesRows
from passes.analysis.pointers import pointers_after
from passes.analysis.shapes import Shapes
from passes.ir import Op
from passes.ops import structures as s
from passes.ops.dims import Dims

_EVEN = (type(None), s.Sized, s.Tile, s.Slice, s.Divide, s.Concat)  # if their operands are


def describe_constant(
    op: Op, index: int, dims: Dims, inputs: Sequence[BatchFact], shapes: Shapes
) -> BatchFact:
    """With the axes along which a result is even, or counts as `arange` does."""
    result, labels = shapes.of[op.outputs[index]], dims.outputs[index]
    uneven, counting = set[str | None](dims.needed), None
    for name, own, given in zip(op.inputs, dims.inputs, inputs):
        sized = enumerate(zip(own, shapes.of.get(name, ())))
        uneven.update(label for n, (label, size) in sized if size != 1 and n not in given.flat)
        if given.pointer and given.axis is not None:
            counting = own[given.axis]
    if isinstance(dims.structure, s.Concat):
        uneven.add(labels[dims.structure.axis])
    flat = {n for n, label in enumerate(labels) if label and label not in uneven}
    axis = labels.index(counting) if counting and counting in labels else None
    if isinstance(dims.structure, s.Reshape):
        same_start = shapes.of[op.inputs[0]][:1] == result[:1]
        flat = (
            set(range(len(result)))
            if None not in uneven
            else {0} & inputs[0].flat
            if same_start
            else set()
        )
        axis = 0 if same_start and inputs[0].axis == 0 else None
    elif not isinstance(dims.structure, _EVEN):
        flat, axis = set(), 0 if isinstance(dims.structure, s.Range) else None
    fact = BatchFact(Kind.INVARIANT, flat=frozenset(flat))
    with contextlib.suppress(MixesRows):
        if axis is not None and (pointer := pointers_after(op, dims, inputs, shapes)[index]):
            return replace(fact, axis=axis, pointer=pointer)
    return fact
