"""The shape of each value, and the contents of those that hold sizes, in symbols."""

import copy
import math
from collections import Counter
from collections.abc import Collection, Sequence

from passes.analysis import sizes
from passes.analysis.dataflow import forward_ops
from passes.analysis.size_arithmetic import Contents, evaluate
from passes.analysis.sizes import Extent, Size, has_rows, likely, over, product, times
from passes.analysis.symbols import ASSUMED_SIZE, Symbols
from passes.ir import Op, Program, Type
from passes.ops import structures as s
from passes.ops.dims import Dims
from passes.ops.experts import ONE_IN
from passes.ops.registry import dims_of, rule_of

Extents = tuple[Extent, ...]
Partial = list[Extent | None]
_MOST_SIZES = 16  # in a tensor that holds a shape
_ENDLESS = 10**9  # the end of a slice that has none


class Shapes:
    def __init__(self, program: Program, batch_inputs: Collection[str], rows: int = 1) -> None:
        self.types = program.types
        axes = {name: program.batch_axis(name) or 0 for name in batch_inputs}
        declared = {name: self.types[name].shape[axis] for name, axis in axes.items()}
        fixed = math.gcd(*(size for size in declared.values() if size > 0))
        self.symbols = Symbols(fixed or rows, fixed or None)
        self.batch = Size.of(self.symbols.batch)
        self.of: dict[str, Extents] = {}
        self.known: dict[str, Contents] = {}
        for name in (*program.feeds, *program.state):
            found: Partial = [None] * len(self.types[name].shape)
            if name in axes:
                found[axes[name]] = times(self.batch, max(declared[name] // (fixed or 1), 1))
            self.settle(name, found, name)

    def copy(self) -> "Shapes":
        """With the same symbols."""
        other = copy.copy(self)
        other.of, other.known = dict(self.of), dict(self.known)
        return other

    def infer(self, op: Op, dims: Dims | None) -> None:
        by_label = self._by_label(op, dims) if dims else {}
        for index, name in enumerate(op.outputs):
            if not name or name in op.inputs:
                continue
            labels = dims.outputs[index] if dims else (None,) * len(self.types[name].shape)
            found = [by_label.get(label) for label in labels]
            if dims and dims.structure and (not index or isinstance(dims.structure, s.Divide)):
                found = self._structured(op, dims, index, found)
            if dims and isinstance(dims.structure, s.TensorArray) and not found and not index:
                self.of[name] = self.of[op.inputs[dims.structure.operand]]
            else:
                self.settle(name, found, op)
        if dims and op.outputs and all(_holds_sizes(self.types.get(n)) for n in op.outputs):
            self._evaluate(op, dims)

    def settle(self, name: str, found: Partial, origin: Op | str) -> None:
        """Paddle's types can be wrong about rows, but have the last word on any other size."""
        declared = self.types[name].shape
        if len(found) != len(declared):
            found = [None] * len(declared)
        shape = []
        for axis, (size, stated) in enumerate(zip(found, declared)):
            if stated >= 0 and not has_rows(size):
                size = stated
            shape.append(self._new_length(origin, name, axis) if size is None else size)
        self.of[name] = tuple(shape)

    def contents(self, name: str) -> Contents | None:
        if name not in self.known and _holds_sizes(self.types[name]):
            count = self.types[name].size
            return tuple(self.symbols.length((name, "holds", n)) for n in range(count))
        return self.known.get(name)

    def asked(self, op: Op, slot: str) -> Contents | None:
        """The sizes that an op takes in a slot."""
        if slot in op.attrs:
            given = op.attrs[slot]
            values = given if isinstance(given, tuple) else (given,)
            return tuple(map(int, values)) if all(_is_whole(each) for each in values) else None
        parts = [self.contents(name) for name, own in zip(op.inputs, op.slots) if own == slot]
        return sum(filter(None, parts), ()) if parts and None not in parts else None

    def bounds(self, op: Op, number: int, size: Extent) -> tuple[Extent, Extent] | None:
        """Where a slice starts and ends on its `number`-th axis, if it takes every element."""
        starts, ends, strides = (self.asked(op, slot) for slot in ("starts", "ends", "strides"))
        has_strides = "strides" in op.attrs or "strides" in op.slots
        if not starts or not ends or (has_strides and (not strides or strides[number] != 1)):
            return None
        start, end = starts[number], ends[number]
        end = size if isinstance(end, int) and end >= _ENDLESS else end
        first, last = (
            self.symbols.add(size, each) if sizes.as_size(each).coefficient < 0 else each
            for each in (start, end)
        )
        return None if first is None or last is None else (first, last)

    def _by_label(self, op: Op, dims: Dims) -> dict[str | None, Extent]:
        found: dict[str | None, Extent] = {}
        for name, labels in zip(op.inputs, dims.inputs):
            for label, size in zip(labels, self.of.get(name, ())):
                known = found.get(label, 1)
                if label and (known == 1 or (has_rows(size) and not has_rows(known))):
                    found[label] = size
        return found

    def _new_length(self, origin: Op | str, name: str, axis: int) -> Size:
        if isinstance(origin, str):
            return self.symbols.length((name, axis))
        given = tuple(self.of.get(each, ()) for each in origin.inputs)
        guess: float = ASSUMED_SIZE
        if given and len(given[0]) == len(self.types[name].shape):
            strides = origin.attrs.get("strides") or (1,)
            stride = max(strides[0], 1) ** (-1 if rule_of(origin.type).enlarges else 1)
            guess = likely(given[0][axis]) / stride
        return self.symbols.length((origin.type, given, axis, guess), guess)

    def _structured(self, op: Op, dims: Dims, index: int, found: Partial) -> Partial:
        x = self.of.get(op.inputs[0], ()) if op.inputs else ()
        match dims.structure:
            case s.Reshape(None, merged):
                return [*x[: merged.start], product(x[n] for n in merged if x), *x[merged.stop :]]
            case s.Reshape(str(slot)):
                return self._reshaped(x, self.asked(op, slot), self.types[op.outputs[0]])
            case s.Sized(slot) if len(asked := self.asked(op, slot) or ()) == len(found):
                return [old if new == -1 else new for old, new in zip(found, asked)]
            case s.Sized():
                return [size if size != 1 else None for size in found]
            case s.Tile(slot):
                counts = [*[1] * len(found), *(self.asked(op, slot) or [None] * len(found))]
                pairs = zip(found, counts[len(counts) - len(found) :])
                return [None if n is None else times(size or 1, n) for size, n in pairs]
            case s.Interleave(axis, slot):
                count = self.asked(op, slot) if slot in op.attrs else None
                found[axis] = times(x[axis], count[0]) if count else None
            case s.Concat(axis, False):
                found[axis] = self.symbols.total((self.of[n] or (1,))[axis] for n in op.inputs)
            case s.Divide(axis, slot) if len(found) == len(x):
                sections = (
                    self.asked(op, slot) if slot else [over(x[axis], len(op.outputs))] * (index + 1)
                )
                found[axis] = sections[index] if sections and sections[index] != -1 else None
            case s.Slice(axes):
                for number, axis in enumerate(axes):
                    if dims.inputs[0][axis] in dims.outputs[0]:
                        bounds = self.bounds(op, number, x[axis])
                        length = bounds and self.symbols.add(bounds[1], bounds[0], -1)
                        found[dims.outputs[0].index(dims.inputs[0][axis])] = length
            case s.Select() if ONE_IN in op.attrs:
                count = likely(product(x)) / op.attrs[ONE_IN]
                found[0] = self.symbols.length((op.outputs[0], 0), count)
            case s.Range():
                start, end, step = (self.asked(op, slot) for slot in ("start", "end", "step"))
                span = start and end and self.symbols.add(end[0], start[0], -1)
                return [over(span, step[0]) if span and step else None]
            case s.TensorArray(operand, stacked_at, joined_at) if found:
                found = list(self.of[op.inputs[operand]])
                if stacked_at is not None:
                    found.insert(stacked_at, None)
                elif joined_at is not None and joined_at < len(found):
                    found[joined_at] = None
        return found

    def _reshaped(self, x: Extents, asked: Sequence[Extent] | None, result: Type) -> Partial:
        given = result.shape if asked is None or len(asked) != len(result.shape) else asked
        found = [x[n] if size == 0 and n < len(x) else size for n, size in enumerate(given)]
        if found.count(-1) != 1:
            return [None if size == -1 else size for size in found]
        rest = over(product(x), product(size for size in found if size != -1))
        return [rest if size == -1 else size for size in found]

    def _evaluate(self, op: Op, dims: Dims) -> None:
        counts = [self.types[name].size for name in op.outputs]
        if isinstance(dims.structure, s.SizeOf):
            shape = self.of[op.inputs[0]]
            results: Sequence[Contents] | None = [
                (product(shape),) if dims.structure.total else shape
            ]
        else:
            given = [each for name in op.inputs if (each := self.contents(name))]
            complete = len(given) == len(op.inputs)
            results = evaluate(op, dims, given, counts, self.symbols) if complete else None
        if results and list(map(len, results)) == counts:
            self.known.update(zip(op.outputs, results))
        else:
            for name in op.outputs:  # an earlier round of a loop may have known it
                self.known.pop(name, None)


def infer_shapes(program: Program, rows: int = 1) -> Shapes:
    """Of the forward pass, for a micro-batch that is likely to have `rows` rows."""
    shapes = Shapes(program, likely_batch_inputs(program), rows)
    for op in forward_ops(program):
        shapes.infer(op, dims_of(op, program.types))
    return shapes


def likely_batch_inputs(program: Program) -> frozenset[str]:
    """The inputs that have rows. For those of a fixed size, only a feed can tell."""
    axes = {name: program.batch_axis(name) for name in program.feeds}
    shapes = {name: program.types[name].shape for name in program.feeds}
    rows = {n: shapes[n][axis] for n, axis in axes.items() if axis is not None and shapes[n]}
    counts = Counter(rows[name] for name in sorted(rows, key=lambda name: -len(shapes[name])))
    size = -1 if -1 in counts or not counts else max(counts, key=lambda n: (n > 1, counts[n]))
    return frozenset(name for name in rows if rows[name] == size or name in program.batch_axes)


def _holds_sizes(type: Type | None) -> bool:
    return bool(type and "int" in type.dtype and type.is_static and 0 < type.size <= _MOST_SIZES)


def _is_whole(value: object) -> bool:
    return isinstance(value, int) or (isinstance(value, float) and value.is_integer())
