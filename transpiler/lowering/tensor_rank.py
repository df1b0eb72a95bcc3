"""Builds ops on one tensor rank's parts, where they need to know which part that is."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import paddle

from passes.ir import Op, Program
from passes.ops.registry import rule_of
from passes.sharding import Shard
from transpiler.bindings import pir
from transpiler.frontend.originals import Clone
from transpiler.lowering import vocabulary

_ops = pir.ops
Size = Any  # a number, or a value that holds one
Resize = Callable[[list[Size]], list[Size]]


@dataclass(frozen=True)
class TensorRank:
    program: Program
    shards: Mapping[str, Shard]
    index: int

    def build(self, op: Op, operands: list[pir.Value]) -> list[pir.Value] | None:
        """An inserted op, or None if it is the same on all ranks."""
        match op.type:
            case "softmax_statistics":
                return [vocabulary.statistics(self._run(op.inputs[0]), *operands, **op.attrs)]
            case "split_cross_entropy":
                dtype = self.program.types[op.outputs[0]].dtype
                return vocabulary.cross_entropy(dtype, *operands, **op.attrs)
        return None

    def clone(self, op: Op, clone: Clone, operands: list[pir.Value]) -> list[pir.Value]:
        """One of Paddle's ops. `clone` builds it as it is on some operands."""
        shards = [self.shards.get(name) for name in op.inputs]
        if rule_of(op.type).reads_sizes and shards[0]:
            return [self._whole_size(op, operands[0], shards[0])]
        is_last = len(shards) > 1 and shards[1] and shards[1].dim == len(operands[1].shape) - 1
        if op.type == "cross_entropy_with_softmax_grad" and is_last:
            run, ignored = self._run(op.inputs[1]), op.attrs["ignore_index"]
            return [vocabulary.cross_entropy_grad(run, ignored, *operands)]
        if op.type in ("embedding", "embedding_grad") and shards[1] and not shards[1].dim:
            return vocabulary.embedding(self._run(op.inputs[1]), op, operands)
        return clone(operands)

    def resizes(self, op: Op) -> dict[str, Resize]:
        """By the slot of an operand that has sizes of the whole: what gives this rank's."""
        shards, is_gradient = self.shards, op.type.endswith("_grad")
        if not op.inputs or not op.outputs:
            return {}
        result = op.inputs[1] if is_gradient and len(op.inputs) > 1 else op.outputs[0]
        x, shard = shards.get(op.inputs[0]), shards.get(result)
        match op.type.removesuffix("_grad").removesuffix("_"):
            case "reshape" if shard and x and not is_gradient:
                return {"shape": lambda sizes: self._shape(sizes, result, shard, x.dim)}
            case "expand" if shard:
                return {"shape": lambda sizes: self._shape(sizes, result, shard)}
            case "tile" if shard and not x:
                last = shard.dim - len(self.program.types[result].shape)
                return {"repeat_times": lambda sizes: self._local(sizes, last, shard)}
            case "slice" | "strided_slice" if x:
                return self._bounds(op, x)
            case "split" if x and int(op.attrs["axis"]) % len(self._shape_of(result)) == x.dim:
                sizes = (self._shape_of(name)[x.dim] for name in op.outputs)
                local = [
                    shards[n].local_size(self.index, size) for n, size in zip(op.outputs, sizes)
                ]
                return {"sections": lambda _: list(local)}
        return {}

    def _shape_of(self, name: str) -> tuple[int, ...]:
        return self.program.types[name].shape

    def _run(self, name: str) -> vocabulary.Run:
        shard = self.shards[name]
        return vocabulary.Run(*shard.ranges(self.index)[0], self.index, shard.parts)

    def _local(self, sizes: list[Size], position: int, shard: Shard) -> list[Size]:
        """-1 and 0 ask for the size that fits, and stay."""
        size, own = sizes[position], shard.local_size(self.index, shard.period)
        if isinstance(size, int):
            sizes[position] = shard.local_size(self.index, size)
        else:
            sizes[position] = paddle.where(size > 0, size // shard.period * own, size)
        return sizes

    def _shape(
        self, sizes: list[Size], name: str, shard: Shard, copied: int | None = None
    ) -> list[Size]:
        if copied not in (None, shard.dim):  # a 0 there would copy a size of another kind
            for axis in (axis for axis in (copied, shard.dim) if axis < len(sizes)):
                if isinstance(sizes[axis], int) and not sizes[axis]:
                    sizes[axis] = self._shape_of(name)[axis]
        return self._local(sizes, shard.dim, shard)

    def _bounds(self, op: Op, shard: Shard) -> dict[str, Resize]:
        shape = self._shape_of(op.inputs[0])
        axes = [axis % len(shape) for axis in op.attrs["axes"]]
        if shard.dim not in axes:
            return {}
        number, starts, ends = axes.index(shard.dim), [*op.attrs["starts"]], [*op.attrs["ends"]]
        bounds = slice(starts[number], ends[number]).indices(shape[shard.dim])
        starts[number], ends[number] = (shard.local_size(self.index, n) for n in bounds[:2])
        return {"starts": lambda _: starts, "ends": lambda _: ends}

    def _whole_size(self, op: Op, x: pir.Value, shard: Shard) -> pir.Value:
        sizes = paddle.unbind(_ops.shape64(x))
        own = shard.local_size(self.index, shard.period)
        sizes[shard.dim] = sizes[shard.dim] // own * shard.period
        shape = paddle.stack(sizes).astype(self.program.types[op.outputs[0]].dtype)
        return shape.prod() if op.type == "numel" else shape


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
