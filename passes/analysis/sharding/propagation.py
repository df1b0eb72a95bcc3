"""Given the shard of one operand or result of an op, the placements of all the others."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import NamedTuple

from passes.analysis.sharding.heads import head_placements
from passes.analysis.sizes import Extent, as_declared, as_size, over, product
from passes.ir import FORWARD, Op, Program, Trait, Type
from passes.ops import structures as s
from passes.ops.dims import Dims
from passes.ops.inserted import HEADS
from passes.ops.registry import dims_of, rule_of
from passes.sharding import PARTIAL, REPLICATED, Placement, Shard

_FOLLOWED = (type(None), s.Sized, s.Tile, s.Interleave, s.Concat, s.Divide, s.Slice)


class Strategy(NamedTuple):
    """Each rank can run the op on operands with these placements, and gets such results."""

    inputs: tuple[Placement, ...]
    outputs: tuple[Placement, ...]

    @staticmethod
    def all(op: Op, placement: Placement = REPLICATED) -> "Strategy":
        return Strategy((placement,) * len(op.inputs), (placement,) * len(op.outputs))

    @property
    def placements(self) -> tuple[Placement, ...]:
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

    def around(self, op: Op, position: int, shard: Shard) -> Strategy | None:
        """None if the op cannot work on the parts of that value."""
        if op.key is None and op.type in HEADS:
            found = head_placements(op, position, shard, self.types)
            return found and Strategy(*found)
        dims, names = self.dims(op), op.inputs + op.outputs
        if dims is None or not self.fits(names[position], shard):
            return None
        if isinstance(dims.structure, s.SizeOf):
            return None if position else Strategy((shard,), (REPLICATED,))
        if isinstance(dims.structure, s.Reshape):
            return self._reshaped(op, dims.structure, position, shard)
        label = (dims.inputs + dims.outputs)[position][shard.dim]
        if shard.length and not self._keeps_tokens(op, dims, label):
            return None
        if label is None and rule_of(op.type).halves and len(op.inputs) == 1:
            return self._by_halves(op, shard)
        if label is None or not isinstance(dims.structure, _FOLLOWED):
            return None
        if label in dims.needed or any(index.label == label for index in dims.indexes):
            return self._by_vocabulary(op, dims, label, shard)
        if changes(dims, label):
            return self._along(op, dims, position, shard)
        return self._by_label(op, dims, label, position, shard)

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

    def fits(self, name: str, shard: Shard) -> bool:
        shape = self.shape(name)
        if shard.dim >= len(shape) or 0 <= min(shard.segments) < shard.parts:
            return False
        if shard.length:
            return shape[shard.dim] == -1 or self._has_whole_rows(shape[shard.dim], shard)
        if shape[shard.dim] == -1:  # a gradient, or a copy: what it was made from was checked
            return shard.is_even
        size = as_size(shape[shard.dim])
        if not shard.is_even and size.coefficient != shard.period:
            return False
        periods = size.coefficient / shard.period
        return periods > 0 and periods.denominator == 1 and all(n > 0 for _, n in size.powers)

    def _has_whole_rows(self, size: Extent, tokens: Shard) -> bool:
        length: Extent = tokens.period
        if tokens.period < 0:
            feed, _, dim = (tokens.length or "").rpartition(":")
            length = self._extents[feed][int(dim)]
        runs = as_size(over(size, length))
        is_whole = runs.coefficient > 0 and runs.coefficient.denominator == 1
        return is_whole and all(power > 0 for _, power in runs.powers)

    def _keeps_tokens(self, op: Op, dims: Dims, label: str | None) -> bool:
        """Whether each token's result comes from that token alone, wherever it stands."""
        if label is None or label in dims.needed or changes(dims, label):
            return False
        if Trait.MAY_BE_EMPTY in op.traits or any(each.label == label for each in dims.indexes):
            return False
        if isinstance(dims.structure, s.Tile):
            ends = zip((op.inputs[0], op.outputs[0]), (dims.inputs[0], dims.outputs[0]))
            return len({label in own and self.shape(x)[own.index(label)] for x, own in ends}) == 1
        return label in dims.summed or any(label in labels for labels in dims.outputs)

    def _by_label(
        self, op: Op, dims: Dims, label: str, position: int, shard: Shard
    ) -> Strategy | None:
        names, rule = op.inputs + op.outputs, rule_of(op.type)
        size = self.shape(names[position])[shard.dim]
        placements: list[Placement] = []
        for name, labels in zip(names, dims.inputs + dims.outputs):
            if not name or label not in labels:
                placements.append(REPLICATED)
                continue
            own, axis = self.shape(name)[labels.index(label)], labels.index(label)
            found = shard.on_dim(axis)
            if own == 1 and len(placements) < len(op.inputs):
                placements.append(REPLICATED)
                continue
            own = size if shard.length and -1 in (own, size) else own  # as of a gradient
            is_of_heads = rule.grouped and size == shard.period and not shard.length
            if own != size and is_of_heads and isinstance(own, int):
                found = Shard(axis, (own,), shard.parts)
                if not (found.is_even and shard.is_even and len(shard.segments) == 1):
                    return None
            elif own != size and not isinstance(dims.structure, s.Tile):
                return None  # it may turn out to be broadcast
            if labels.count(label) > 1 or not self.fits(name, found):
                return None
            placements.append(found)
        inputs, outputs = placements[: len(op.inputs)], placements[len(op.inputs) :]
        if not any(label in labels for labels in dims.outputs):
            is_sum = label in dims.summed and not dims.mean
            if not is_sum and rule.addend is None:
                return None
            outputs[0] = PARTIAL
            if rule.addend is not None:
                inputs[rule.addend] = PARTIAL
        # Any other result differs between the ranks, and only the op's own gradient can use it.
        others = (n for n, placement in zip(op.outputs, outputs) if placement is REPLICATED)
        if not rule.elementwise_update and any(n in self._read or n in op.inputs for n in others):
            return None
        has_size = not isinstance(dims.structure, s.Sized) or rule.moves
        return Strategy(tuple(inputs), tuple(outputs)) if has_size else None

    def _by_halves(self, op: Op, shard: Shard) -> Strategy | None:
        """Both halves of the operand are split as the result is."""
        fit = shard.is_even and all(self.fits(name, shard) for name in op.inputs + op.outputs)
        return Strategy.all(op, shard) if fit else None

    def _by_vocabulary(self, op: Op, dims: Dims, label: str, shard: Shard) -> Strategy | None:
        """A table's rows, or the classes of a cross entropy, of which each rank has one run."""
        operand = rule_of(op.type).vocabulary
        if operand is None or label not in dims.inputs[operand]:
            return None
        axis, shape = dims.inputs[operand].index(label), self.types[op.inputs[operand]].shape
        # Paddle declares what `unique` gives as float32, and ranks could not compare such words.
        if shard.segments != (shape[axis],) or self.types[op.inputs[1 - operand]].is_float:
            return None
        inputs = tuple(shard.on_dim(axis) if n == operand else REPLICATED for n in range(2))
        if dims.indexes:
            return Strategy(inputs, (PARTIAL,))
        is_plain = op.attrs["use_softmax"] and not op.attrs["soft_label"] and axis == len(shape) - 1
        has_one_label = self.types[op.inputs[1]].shape[axis:] == (1,)
        return Strategy(inputs, (inputs[0], REPLICATED)) if is_plain and has_one_label else None

    def _along(self, op: Op, dims: Dims, position: int, shard: Shard) -> Strategy | None:
        """For an op that cuts, joins or repeats the sharded dim itself."""
        found: list[Shard | None]
        if isinstance(dims.structure, s.Interleave):
            repeats = op.attrs.get(dims.structure.slot)
            factor = Fraction(repeats) ** (-1 if position else 1) if repeats else None
            other = factor and _scaled(shard, factor, shard.dim) if shard.is_even else None
            found = [other or None, shard] if position else [shard, other or None]
        elif isinstance(dims.structure, s.Concat):
            sizes = [self.types[name].shape[shard.dim] for name in op.inputs]
            if dims.structure.new or position < len(op.inputs) or min(sizes) < 0:
                return None
            pieces = pairwise(accumulate(sizes, initial=0))
            found = [*(shard.between(*piece, sum(sizes)) for piece in pieces), shard]
        elif position == 0 and (cuts := self.pieces(op, shard.dim)):
            size = self.types[op.inputs[0]].shape[shard.dim]
            found = [shard, *(shard.between(*piece, size) for piece in cuts)]
        else:
            return None
        placements, count = tuple(filter(None, found)), len(op.inputs)
        if len(placements) != count + len(op.outputs):
            return None
        fit = all(map(self.fits, op.inputs + op.outputs, placements))
        return Strategy(placements[:count], placements[count:]) if fit else None

    def _reshaped(self, op: Op, kind: s.Reshape, position: int, shard: Shard) -> Strategy | None:
        """Elements keep their order, so a segment is as many elements on the other side."""
        if position not in (0, len(op.inputs)) or kind.slot not in (None, "shape"):
            return None
        if Trait.MAY_BE_EMPTY in op.traits and 0 in op.attrs.get("shape", ()):
            return None  # it is built anew, from the sizes of the whole
        names = op.inputs[0], op.outputs[0]
        own, other = names[::-1] if position else names
        inner, shape = self.shape(own)[shard.dim + 1 :], self.shape(other)
        for axis in range(len(shape)):
            outer = shape[axis + 1 :]
            if -1 in inner or -1 in outer:
                continue
            ratio = as_size(over(product(inner), product(outer)))
            found = None if ratio.powers else _scaled(shard, ratio.coefficient, axis)
            if found and self.fits(other, found):
                x, result = (found, shard) if position else (shard, found)
                return Strategy((x, *[REPLICATED] * (len(op.inputs) - 1)), (result,))
        return None


def changes(dims: Dims, label: str) -> bool:
    """Whether the op does more to that dimension than to keep it."""
    match dims.structure:
        case s.Concat(axis):
            return dims.outputs[0][axis] == label
        case s.Divide(axis) | s.Interleave(axis):
            return dims.inputs[0][axis] == label
        case s.Slice(axes):
            return any(dims.inputs[0][axis] == label for axis in axes)
    return False


def _scaled(shard: Shard, factor: Fraction, axis: int) -> Shard | None:
    """The same cuts, counted in other units."""
    if factor == 1:
        return shard.on_dim(axis)
    if shard.length:
        return None
    segments = [segment * factor for segment in shard.segments]
    divide = shard.is_even and all(each > 0 and each % shard.parts == 0 for each in segments)
    return Shard(axis, tuple(map(int, segments)), shard.parts) if divide else None
