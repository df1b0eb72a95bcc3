"""Builds the ops of `passes.ops.experts`, with one product for each expert of this rank."""

import functools
from collections.abc import Mapping, Sequence

import paddle

from passes.ir import Op, Type
from passes.ops.experts import MATMUL, VECTORS, experts_of, weights_of
from transpiler.bindings import pir
from transpiler.bindings.precision import as_type, widen
from transpiler.lowering.attention import for_products

_ops = pir.ops


def lower(op: Op, types: Mapping[str, Type], operands: list[pir.Value]) -> list[pir.Value]:
    values = dict(zip(op.inputs, operands))
    experts = _Experts(op, values[experts_of(op)], [values[name] for name in weights_of(op)])
    if op.type == MATMUL:
        results = [experts.product(operands[0], op.attrs["transposed"])]
    elif op.type == VECTORS:
        results = [experts.vectors()]
    else:
        results = experts.gradients(operands[0], operands[-1])
    return [as_type(x, types[name]) if name else None for name, x in zip(op.outputs, results)]


class _Experts:
    def __init__(self, op: Op, of_rows: pir.Value, weights: Sequence[pir.Value]) -> None:
        self.op, self.of_rows, self.weights = op, of_rows, weights
        self.is_stacked = op.attrs["stacked"]
        self.count = weights[0].shape[0] if self.is_stacked else len(weights)
        self._cut: dict[int, list[pir.Value]] = {}

    def product(self, x: pir.Value, is_turned: bool) -> pir.Value:
        weights = paddle.unbind(self.weights[0]) if self.is_stacked else self.weights
        pairs = zip(self._runs(x), map(for_products, weights))
        return _ops.concat([_ops.matmul(*pair, False, is_turned) for pair in pairs], 0)

    def vectors(self) -> pir.Value:
        table = self.weights[0] if self.is_stacked else _ops.stack(list(self.weights), 0)
        return _ops.index_select(table, self.of_rows, 0)

    def gradients(self, x: pir.Value, gradient: pir.Value) -> list[pir.Value | None]:
        op, found = self.op, dict[int, pir.Value]()
        wanted = {place for place, name in zip(op.attrs["operands"], op.outputs) if name}
        first = len(op.inputs) - 1 - len(self.weights)
        if 0 in wanted:
            found[0] = self.product(gradient, not op.attrs["transposed"])
        if wanted - {0}:
            found.update(enumerate(self._of_weights(x, gradient), first))
        return [found.get(place) for place in op.attrs["operands"]]

    def _of_weights(self, x: pir.Value, gradient: pir.Value) -> Sequence[pir.Value]:
        if not self.op.type.startswith(MATMUL):
            gradient = widen(gradient)
            zeros = paddle.zeros([self.count, gradient.shape[1]], gradient.dtype)
            sums = _ops.index_add(zeros, self.of_rows, gradient, 0)
            return [sums] if self.is_stacked else paddle.unbind(sums)
        pair = (gradient, x) if self.op.attrs["transposed"] else (x, gradient)
        products = [_ops.matmul(*each, True, False) for each in zip(*map(self._runs, pair))]
        return [_ops.stack(products, 0)] if self.is_stacked else products

    def _runs(self, x: pir.Value) -> list[pir.Value]:
        """The rows of each expert."""
        if pir.identity(x) not in self._cut:
            runs = self._cut[pir.identity(x)] = _ops.split(for_products(x), self._sizes, 0)
            for each in runs:
                pir.set_shape(each, (-1, x.shape[1]))
        return self._cut[pir.identity(x)]

    @functools.cached_property
    def _sizes(self) -> pir.Value:
        """Unlike `bincount`, this works on no rows."""
        zeros = paddle.zeros([self.count], "int64")
        return _ops.index_add(zeros, self.of_rows, pir.full_like(self.of_rows, 1), 0)
