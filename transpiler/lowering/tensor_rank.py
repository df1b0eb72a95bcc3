"""Builds ops on one tensor rank's parts, where they need to know which part that is."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import paddle

from passes.ir import Op, Program
from passes.splits import Split
from transpiler.bindings import pir
from transpiler.frontend.originals import Clone
from transpiler.lowering import vocabulary

_ops = pir.ops
Size = Any  # a number, or a value that holds one
Resize = Callable[[list[Size]], list[Size]]


@dataclass(frozen=True)
class TensorRank:
    program: Program
    index: int

    def build(self, op: Op, operands: list[pir.Value]) -> list[pir.Value] | None:
        """An inserted op, or None if it is the same on all ranks."""
        splits, x = self.program.splits, next(iter(operands), None)
        match op.type:
            case "take_part":
                return [self._by_periods(x, op.outputs[0], self._take)]
            case "pad_part":
                return [self._by_periods(x, op.inputs[0], self._pad)]
            case "as_addend":
                return [pir.full_like(x, 0.0) if self.index else _ops.assign(x)]
            case "take_rows" if op.inputs[0] in splits:
                start, stop = splits[op.inputs[0]].local_rows(self.index, **op.attrs)
                return [paddle.slice(x, [0], [start], [stop])]
            case "softmax_statistics":
                return [vocabulary.statistics(self._run(op.inputs[0]), *operands, **op.attrs)]
            case "split_cross_entropy":
                dtype = self.program.types[op.outputs[0]].dtype
                return vocabulary.cross_entropy(dtype, *operands, **op.attrs)
        return None

    def clone(self, op: Op, clone: Clone, operands: list[pir.Value]) -> list[pir.Value]:
        """One of Paddle's ops. `clone` builds it as it is on some operands."""
        splits = [self.program.splits.get(name) for name in op.inputs]
        if op.type in ("shape", "shape64", "numel") and splits[0]:
            return [self._whole_size(op, operands[0], splits[0])]
        is_last = len(splits) > 1 and splits[1] and splits[1].axis == len(operands[1].shape) - 1
        if op.type == "cross_entropy_with_softmax_grad" and is_last:
            run, ignored = self._run(op.inputs[1]), op.attrs["ignore_index"]
            return [vocabulary.cross_entropy_grad(run, ignored, *operands)]
        if op.type in ("embedding", "embedding_grad") and splits[1] and not splits[1].axis:
            return vocabulary.embedding(self._run(op.inputs[1]), op, operands)
        return clone(operands)

    def resizes(self, op: Op) -> dict[str, Resize]:
        """By the slot of an operand that has sizes of the whole: what gives this rank's."""
        splits, is_gradient = self.program.splits, op.type.endswith("_grad")
        if not op.inputs or not op.outputs:
            return {}
        result = op.inputs[1] if is_gradient and len(op.inputs) > 1 else op.outputs[0]
        x, split = splits.get(op.inputs[0]), splits.get(result)
        match op.type.removesuffix("_grad").removesuffix("_"):
            case "reshape" if split and x and not is_gradient:
                return {"shape": lambda sizes: self._shape(sizes, result, split, x.axis)}
            case "expand" if split:
                return {"shape": lambda sizes: self._shape(sizes, result, split)}
            case "tile" if split and not x:
                last = split.axis - len(self.program.types[result].shape)
                return {"repeat_times": lambda sizes: self._local(sizes, last, split)}
            case "slice" | "strided_slice" if x:
                return self._bounds(op, x)
            case "split" if x and int(op.attrs["axis"]) % len(self._shape_of(result)) == x.axis:
                sizes = (self._shape_of(name)[x.axis] for name in op.outputs)
                local = [
                    splits[n].local_size(self.index, size) for n, size in zip(op.outputs, sizes)
                ]
                return {"sections": lambda _: list(local)}
        return {}

    def _shape_of(self, name: str) -> tuple[int, ...]:
        return self.program.types[name].shape

    def _run(self, name: str) -> vocabulary.Run:
        split = self.program.splits[name]
        return vocabulary.Run(*split.ranges(self.index)[0], self.index, split.parts)

    def _local(self, sizes: list[Size], position: int, split: Split) -> list[Size]:
        """-1 and 0 ask for the size that fits, and stay."""
        size, own = sizes[position], split.local_size(self.index, split.period)
        if isinstance(size, int):
            sizes[position] = split.local_size(self.index, size)
        else:
            sizes[position] = paddle.where(size > 0, size // split.period * own, size)
        return sizes

    def _shape(
        self, sizes: list[Size], name: str, split: Split, copied: int | None = None
    ) -> list[Size]:
        if copied not in (None, split.axis):  # a 0 there would copy a size of another kind
            for axis in (axis for axis in (copied, split.axis) if axis < len(sizes)):
                if isinstance(sizes[axis], int) and not sizes[axis]:
                    sizes[axis] = self._shape_of(name)[axis]
        return self._local(sizes, split.axis, split)

    def _bounds(self, op: Op, split: Split) -> dict[str, Resize]:
        shape = self._shape_of(op.inputs[0])
        axes = [axis % len(shape) for axis in op.attrs["axes"]]
        if split.axis not in axes:
            return {}
        number, starts, ends = axes.index(split.axis), [*op.attrs["starts"]], [*op.attrs["ends"]]
        bounds = slice(starts[number], ends[number]).indices(shape[split.axis])
        starts[number], ends[number] = (split.local_size(self.index, n) for n in bounds[:2])
        return {"starts": lambda _: starts, "ends": lambda _: ends}

    def _whole_size(self, op: Op, x: pir.Value, split: Split) -> pir.Value:
        sizes = paddle.unbind(_ops.shape64(x))
        own = split.local_size(self.index, split.period)
        sizes[split.axis] = sizes[split.axis] // own * split.period
        shape = paddle.stack(sizes).astype(self.program.types[op.outputs[0]].dtype)
        return shape.prod() if op.type == "numel" else shape

    def _by_periods(
        self, x: pir.Value, name: str, change: Callable[[pir.Value, Split], pir.Value]
    ) -> pir.Value:
        """`change` gets a value whose split axis holds one period."""
        split = self.program.splits[name]
        if self._shape_of(name)[split.axis] == split.period:
            return change(x, split)
        period = (
            split.period if change == self._take else split.local_size(self.index, split.period)
        )
        sizes = paddle.unbind(_ops.shape64(x))
        sizes[split.axis : split.axis + 1] = sizes[split.axis] // period, period
        declared = [*x.shape[: split.axis], -1, period, *x.shape[split.axis + 1 :]]
        periods = paddle.reshape(x, sizes)
        pir.set_shape(periods, declared)
        return paddle.flatten(
            change(periods, split.on_axis(split.axis + 1)), split.axis, split.axis + 1
        )

    def _take(self, x: pir.Value, split: Split) -> pir.Value:
        ranges = split.ranges(self.index)
        return _joined([paddle.slice(x, [split.axis], [a], [b]) for a, b in ranges], split.axis)

    def _pad(self, x: pir.Value, split: Split) -> pir.Value:
        dtype, bounds, pieces = x.dtype, split.bounds(split.period), []
        if pir.type_of(x).dtype in ("bool", "bfloat16", "float16"):  # which `pad` may lack
            x = x.astype("float32")
        for (start, stop), first, last in zip(split.ranges(self.index), bounds, bounds[1:]):
            own = [split.local_size(self.index, bound) for bound in (first, last)]
            sides = [0] * 2 * len(x.shape)
            sides[2 * split.axis : 2 * split.axis + 2] = start - first, last - stop
            piece = x if len(bounds) == 2 else paddle.slice(x, [split.axis], own[:1], own[1:])
            pieces.append(_ops.pad(piece, sides, 0.0))
        return _joined(pieces, split.axis).astype(dtype)


def _joined(pieces: Sequence[pir.Value], axis: int) -> pir.Value:
    return pieces[0] if len(pieces) == 1 else paddle.concat(pieces, axis)


def resized(given: Any, resize: Resize) -> pir.Value:
    """A new operand for sizes that were numbers, a vector, or a list of single numbers."""
    if pir.is_value(given):
        is_list = pir.is_list(given)
        parts = given.get_defining_op().operands_source() if is_list else paddle.unbind(given)
        given = [part.reshape([]).astype("int64") for part in parts]
    sizes = resize(list(given))
    if not any(map(pir.is_value, sizes)):
        return pir.constant_sizes(sizes)
    return paddle.stack([n if pir.is_value(n) else paddle.full([], n, "int64") for n in sizes])
