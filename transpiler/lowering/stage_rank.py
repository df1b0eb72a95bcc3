"""Builds ops on a tensor or context rank's parts, where they need to know which part that is."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import paddle

from passes.ir import Op, Program
from passes.mesh import Axes
from passes.ops.registry import rule_of
from passes.sharding import Shard
from transpiler.bindings import pir
from transpiler.frontend.originals import Clone
from transpiler.lowering import vocabulary

_ops = pir.ops
Size = Any  # a number, or a value that holds one
Resize = Callable[[list[Size]], list[Size]]


class StageRank:
    def __init__(self, program: Program, at: Axes) -> None:
        self.program, self.at, self.index = program, at, at.tensor
        self.shards = {n: x for n, x in program.shards_on("tensor").items() if not x.length}
        self.lengths: Mapping[str, pir.Value] = {}  # of the block that is being built

    def lengths_for(self, ops: Iterable[Op]) -> set[str]:
        sized = (op for op in ops if rule_of(op.type).reads_sizes or self._sized_by_tokens(op))
        names = (name for op in sized for name in (*op.inputs, *op.outputs))
        shards = (shard for name in names for _, shard in self._tokens(name))
        return {shard.length or "" for shard in shards if shard.period < 0}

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
        if rule_of(op.type).reads_sizes and self.program.sharding_of(op.inputs[0]).is_sharded:
            return [self._whole_size(op, operands[0])]
        is_last = len(shards) > 1 and shards[1] and shards[1].dim == len(operands[1].shape) - 1
        if op.type == "cross_entropy_with_softmax_grad" and is_last:
            run, ignored = self._run(op.inputs[1]), op.attrs["ignore_index"]
            return [vocabulary.cross_entropy_grad(run, ignored, *operands)]
        if op.type in ("embedding", "embedding_grad") and shards[1] and not shards[1].dim:
            return vocabulary.embedding(self._run(op.inputs[1]), op, operands)
        return clone(operands)

    def resizes(self, op: Op) -> dict[str, Resize]:
        """By the slot of an operand that has sizes of the whole: what gives this rank's."""
        found = self._by_features(op)
        if result := self._sized_by_tokens(op):
            first = found.get("shape", list)
            found["shape"] = lambda sizes: self._own_tokens(first(sizes), result, op)
        return found

    def _tokens(self, name: str) -> list[tuple[str, Shard]]:
        return [each for each in self.program.sharding_of(name).shards() if each[1].length]

    def _sized_by_tokens(self, op: Op) -> str | None:
        """The value of which the op is given the whole shape, if that is split by tokens."""
        if op.type not in ("reshape", "reshape_", "expand", "expand_grad"):
            return None
        result = op.inputs[1] if op.type == "expand_grad" else op.outputs[0]
        return result if self._tokens(result) else None

    def _token_counts(self, name: str) -> tuple[int, Size, Size]:
        """The dim of a value's tokens, their number in a row, and this rank's number."""
        (_, first), *_ = tokens = self._tokens(name)
        whole = own = first.period if first.period > 0 else self.lengths[first.length or ""]
        for axis, shard in tokens:  # the first ranks take the remainder
            own = (own + (shard.parts - 1 - getattr(self.at, axis))) // shard.parts
        return first.dim, whole, own

    def _own_tokens(self, sizes: list[Size], name: str, op: Op) -> list[Size]:
        dim, whole, own = self._token_counts(name)
        if (
            op.type.startswith("reshape")
            and (copied := self._tokens(op.inputs[0])[0][1].dim) != dim
        ):
            for axis in (axis for axis in (copied, dim) if axis < len(sizes)):
                if isinstance(sizes[axis], int) and not sizes[axis]:
                    sizes[axis] = self._shape_of(name)[axis]
        if pir.is_value(size := sizes[dim]):
            sizes[dim] = _ops.where(size > 0, size // whole * own, size)
        elif size > 0:
            sizes[dim] = own * size // whole
        return sizes

    def _by_features(self, op: Op) -> dict[str, Resize]:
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

    def words_of(self, name: str) -> vocabulary.Run | None:
        return self._run(name) if name in self.shards else None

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

    def _whole_size(self, op: Op, x: pir.Value) -> pir.Value:
        sizes, name = paddle.unbind(_ops.shape64(x)), op.inputs[0]
        if self._tokens(name):
            dim, whole, own = self._token_counts(name)
            sizes[dim] = sizes[dim] // own * whole
        heads = self.program.sharding_of(name).context
        if isinstance(heads, Shard) and not heads.length:
            sizes[heads.dim] *= heads.parts
        if shard := self.shards.get(name):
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
