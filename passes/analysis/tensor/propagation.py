"""Given the split of one operand or result of an op, how all the others must lie."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import NamedTuple

from passes.analysis.sizes import Extent, as_declared, as_size, over, product
from passes.ir import FORWARD, Op, Program, Trait, Type
from passes.ops import structures as s
from passes.ops.dims import Dims
from passes.ops.registry import dims_of, rule_of
from passes.splits import PARTIAL, WHOLE, Split, Spread

_FOLLOWED = (type(None), s.Sized, s.Tile, s.Interleave, s.Concat, s.Divide, s.Slice)


class Strategy(NamedTuple):
    """Each tensor rank can run the op on operands that lie so, and gets results that lie so."""

    inputs: tuple[Spread, ...]
    outputs: tuple[Spread, ...]

    @staticmethod
    def all(op: Op, spread: Spread = WHOLE) -> "Strategy":
        return Strategy((spread,) * len(op.inputs), (spread,) * len(op.outputs))

    @property
    def spreads(self) -> tuple[Spread, ...]:
        return self.inputs + self.outputs


class Propagation:
    """A position counts an op's inputs, and then its outputs."""

    def __init__(
        self, graph: Program, types: Mapping[str, Type], extents: Mapping[str, Sequence[Extent]]
    ) -> None:
        self.types, self._extents = types, extents
        self._read = {name for op in graph.ops if op.role == FORWARD for name in op.inputs}
        self._dims: dict[int, tuple[Op, Dims | None]] = {}

    def dims(self, op: Op) -> Dims | None:
        if id(op) not in self._dims:
            self._dims[id(op)] = op, dims_of(op, self.types)
        return self._dims[id(op)][1]

    def shape(self, name: str) -> Sequence[Extent]:
        """In symbols where the type does not know a size."""
        declared, found = self.types[name].shape, self._extents.get(name, ())
        if len(found) != len(declared):
            return declared
        return [n if n >= 0 else as_declared(own) for n, own in zip(declared, found)]

    def around(self, op: Op, position: int, split: Split) -> Strategy | None:
        """None if the op cannot work on the parts of that value."""
        dims, names = self.dims(op), op.inputs + op.outputs
        if dims is None or not self.fits(names[position], split):
            return None
        if isinstance(dims.structure, s.SizeOf):
            return None if position else Strategy((split,), (WHOLE,))
        if isinstance(dims.structure, s.Reshape):
            return self._reshaped(op, dims.structure, position, split)
        label = (dims.inputs + dims.outputs)[position][split.axis]
        if label is None or not isinstance(dims.structure, _FOLLOWED):
            return None
        if label in dims.needed or any(index.label == label for index in dims.indexes):
            return self._by_vocabulary(op, dims, label, split)
        if _changes(dims, label):
            return self._along(op, dims, position, split)
        return self._by_label(op, dims, label, position, split)

    def pieces(self, op: Op, axis: int) -> list[tuple[int, int]] | None:
        """If the op cuts its operand's axis: the start and the stop of each result."""
        dims, size = self.dims(op), self.types[op.inputs[0]].shape[axis]
        structure = dims and dims.structure
        if size < 0 or not dims or dims.inputs[0][axis] not in dims.outputs[0]:
            return None
        if isinstance(structure, s.Divide) and structure.axis == axis:
            sizes = [self.types[name].shape[axis] for name in op.outputs]
            is_known = len(op.inputs) == 1 and min(sizes) > 0
            return list(pairwise(accumulate(sizes, initial=0))) if is_known else None
        if not isinstance(structure, s.Slice) or axis not in structure.axes or len(op.inputs) > 1:
            return None
        number = structure.axes.index(axis)
        bounds = (
            op.attrs[n][number] if n in op.attrs else 1 for n in ("starts", "ends", "strides")
        )
        start, stop, step = slice(*bounds).indices(size)
        return [(start, stop)] if step == 1 else None

    def fits(self, name: str, split: Split) -> bool:
        shape = self.shape(name)
        if split.axis >= len(shape) or min(split.segments) < split.parts:
            return False
        if shape[split.axis] == -1:  # a gradient, or a copy: what it was made from was checked
            return split.is_even
        size = as_size(shape[split.axis])
        if not split.is_even and size.coefficient != split.period:
            return False
        periods = size.coefficient / split.period
        return periods > 0 and periods.denominator == 1 and all(n > 0 for _, n in size.powers)

    def _by_label(
        self, op: Op, dims: Dims, label: str, position: int, split: Split
    ) -> Strategy | None:
        names, rule = op.inputs + op.outputs, rule_of(op.type)
        size = self.shape(names[position])[split.axis]
        spreads: list[Spread] = []
        for name, labels in zip(names, dims.inputs + dims.outputs):
            if not name or label not in labels:
                spreads.append(WHOLE)
                continue
            own, axis = self.shape(name)[labels.index(label)], labels.index(label)
            found = split.on_axis(axis)
            if own == 1 and len(spreads) < len(op.inputs):
                spreads.append(WHOLE)
                continue
            if own != size and rule.grouped and isinstance(own, int) and size == split.period:
                found = Split(axis, (own,), split.parts)
                if not (found.is_even and split.is_even and len(split.segments) == 1):
                    return None
            elif own != size and not isinstance(dims.structure, s.Tile):
                return None  # it may turn out to be broadcast
            if labels.count(label) > 1 or not self.fits(name, found):
                return None
            spreads.append(found)
        inputs, outputs = spreads[: len(op.inputs)], spreads[len(op.inputs) :]
        if not any(label in labels for labels in dims.outputs):
            is_sum = label in dims.summed and not dims.mean
            if not is_sum and rule.addend is None:
                return None
            outputs[0] = PARTIAL
            if rule.addend is not None:
                inputs[rule.addend] = PARTIAL
        # Any other result differs between the ranks, and only the op's own gradient can use it.
        others = (n for n, spread in zip(op.outputs, outputs) if spread is WHOLE)
        if not rule.elementwise_update and any(n in self._read or n in op.inputs for n in others):
            return None
        has_size = not isinstance(dims.structure, s.Sized) or rule.moves
        return Strategy(tuple(inputs), tuple(outputs)) if has_size else None

    def _by_vocabulary(self, op: Op, dims: Dims, label: str, split: Split) -> Strategy | None:
        """A table's rows, or the classes of a cross entropy, of which each rank has one run."""
        operand = rule_of(op.type).vocabulary
        if operand is None or label not in dims.inputs[operand]:
            return None
        axis, shape = dims.inputs[operand].index(label), self.types[op.inputs[operand]].shape
        # Paddle declares what `unique` gives as float32, and ranks could not compare such words.
        if split.segments != (shape[axis],) or self.types[op.inputs[1 - operand]].is_float:
            return None
        inputs = tuple(split.on_axis(axis) if n == operand else WHOLE for n in range(2))
        if dims.indexes:
            return Strategy(inputs, (PARTIAL,))
        is_plain = op.attrs["use_softmax"] and not op.attrs["soft_label"] and axis == len(shape) - 1
        has_one_label = self.types[op.inputs[1]].shape[axis:] == (1,)
        return Strategy(inputs, (inputs[0], WHOLE)) if is_plain and has_one_label else None

    def _along(self, op: Op, dims: Dims, position: int, split: Split) -> Strategy | None:
        """For an op that cuts, joins or repeats the split axis itself."""
        found: list[Split | None]
        if isinstance(dims.structure, s.Interleave):
            repeats = op.attrs.get(dims.structure.slot)
            factor = Fraction(repeats) ** (-1 if position else 1) if repeats else None
            other = factor and _scaled(split, factor, split.axis) if split.is_even else None
            found = [other or None, split] if position else [split, other or None]
        elif isinstance(dims.structure, s.Concat):
            sizes = [self.types[name].shape[split.axis] for name in op.inputs]
            if dims.structure.new or position < len(op.inputs) or min(sizes) < 0:
                return None
            pieces = pairwise(accumulate(sizes, initial=0))
            found = [*(split.between(*piece, sum(sizes)) for piece in pieces), split]
        elif position == 0 and (cuts := self.pieces(op, split.axis)):
            size = self.types[op.inputs[0]].shape[split.axis]
            found = [split, *(split.between(*piece, size) for piece in cuts)]
        else:
            return None
        spreads, count = tuple(filter(None, found)), len(op.inputs)
        if len(spreads) != count + len(op.outputs):
            return None
        fit = all(map(self.fits, op.inputs + op.outputs, spreads))
        return Strategy(spreads[:count], spreads[count:]) if fit else None

    def _reshaped(self, op: Op, kind: s.Reshape, position: int, split: Split) -> Strategy | None:
        """Elements keep their order, so a segment is as many elements on the other side."""
        if position not in (0, len(op.inputs)) or kind.slot not in (None, "shape"):
            return None
        if Trait.MAY_BE_EMPTY in op.traits and 0 in op.attrs.get("shape", ()):
            return None  # it is built anew, from the sizes of the whole
        names = op.inputs[0], op.outputs[0]
        own, other = names[::-1] if position else names
        inner, shape = self.shape(own)[split.axis + 1 :], self.shape(other)
        for axis in range(len(shape)):
            outer = shape[axis + 1 :]
            if -1 in inner or -1 in outer:
                continue
            ratio = as_size(over(product(inner), product(outer)))
            found = None if ratio.powers else _scaled(split, ratio.coefficient, axis)
            if found and self.fits(other, found):
                x, result = (found, split) if position else (split, found)
                return Strategy((x, *[WHOLE] * (len(op.inputs) - 1)), (result,))
        return None


def _changes(dims: Dims, label: str) -> bool:
    """Whether the op does more to that dimension than to keep it."""
    match dims.structure:
        case s.Concat(axis):
            return dims.outputs[0][axis] == label
        case s.Divide(axis) | s.Interleave(axis):
            return dims.inputs[0][axis] == label
        case s.Slice(axes):
            return any(dims.inputs[0][axis] == label for axis in axes)
    return False


def _scaled(split: Split, factor: Fraction, axis: int) -> Split | None:
    """The same cuts, counted in other units."""
    if factor == 1:
        return split.on_axis(axis)
    segments = [segment * factor for segment in split.segments]
    divide = split.is_even and all(each > 0 and each % split.parts == 0 for each in segments)
    return Split(axis, tuple(map(int, segments)), split.parts) if divide else None
