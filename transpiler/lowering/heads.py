"""Builds the ops of a head that holds the logits of only a chunk of words at a time."""

from collections.abc import Iterator, Mapping

import paddle

from passes.ir import Op, Type
from passes.rewrites.graph.heads import chunk_of
from transpiler.bindings import pir
from transpiler.bindings.precision import as_type, cast, widen
from transpiler.lowering import vocabulary
from transpiler.lowering.attention import for_products
from transpiler.lowering.vocabulary import Run

_ops = pir.ops


def lower(
    op: Op, types: Mapping[str, Type], operands: list[pir.Value], run: Run | None
) -> list[pir.Value | None]:
    """`run` has this tensor rank's words, if they are split."""
    results: list[pir.Value | None]
    if op.type == "head_loss":
        labels, statistics = operands
        results = [vocabulary.loss_from(labels, statistics, op.attrs["ignore_index"])]
    elif op.type == "head_statistics":
        results = [_Head(op, run, *operands).statistics()]
    else:
        weight, x, labels, statistics, gradient, *bias = operands
        results = _Head(op, run, weight, x, labels, *bias).gradients(statistics, gradient)
    return [as_type(x, types[name]) if name else None for name, x in zip(op.outputs, results)]


class _Head:
    def __init__(
        self,
        op: Op,
        run: Run | None,
        weight: pir.Value,
        x: pir.Value,
        labels: pir.Value,
        bias: pir.Value | None = None,
    ) -> None:
        self.op, self.weight, self.bias = op, weight, bias
        self.is_turned, self.ignored = op.attrs["transposed"], op.attrs["ignore_index"]
        self.dim = int(not self.is_turned)
        self.run = run or Run(0, weight.shape[self.dim], 0, 1)
        self.shapes = _ops.shape64(x), _ops.shape64(labels)
        self.x = self._rounded(_ops.reshape(x, [-1, weight.shape[1 - self.dim]]))
        self.labels = _ops.reshape(labels, [-1, 1])

    def statistics(self) -> pir.Value:
        picked, totals = [], []
        for chunk, _, logits in self._chunks():
            own, total = vocabulary.picked_and_total(chunk, logits, self.labels, self.ignored)
            picked.append(own)
            totals.append(total)
        total = vocabulary.log_sum(paddle.concat(totals, -1))
        found = vocabulary.beside_others(self.run, paddle.add_n(picked), total)
        leading = paddle.unbind(self.shapes[1])[:-1]
        return paddle.reshape(found, [*leading, self.run.parts + 1])

    def gradients(self, statistics: pir.Value, gradient: pir.Value) -> list[pir.Value | None]:
        total = vocabulary.log_sum(_ops.reshape(statistics, [-1, self.run.parts + 1])[:, 1:])
        gradient, wanted = _ops.reshape(gradient, [-1, 1]), [*self.op.outputs, ""]
        of_weight, of_x, of_bias = [], None, []
        for chunk, weight, logits in self._chunks():
            softmax = _ops.exp(logits - total)
            wide = vocabulary.cross_entropy_grad(
                chunk, self.ignored, self.labels, softmax, gradient
            )
            of_logits = self._rounded(wide)
            if wanted[0]:
                pair = (of_logits, self.x) if self.is_turned else (self.x, of_logits)
                of_weight.append(_ops.matmul(*pair, True, False))
            if wanted[1]:
                part = widen(_ops.matmul(of_logits, weight, False, not self.is_turned))
                of_x = part if of_x is None else of_x + part
            if wanted[2]:
                of_bias.append(wide.sum(0))
        return [
            paddle.concat(of_weight, self.dim) if of_weight else None,
            None if of_x is None else _ops.reshape(of_x, self.shapes[0]),
            paddle.concat(of_bias) if of_bias else None,
        ][: len(self.op.outputs)]

    def _chunks(self) -> Iterator[tuple[Run, pir.Value, pir.Value]]:
        """Each with its part of the weight, and its logits."""
        start, stop, part, parts = self.run
        size = chunk_of(stop - start)
        for first in range(0, stop - start, size):
            last = min(first + size, stop - start)
            weight = self._rounded(paddle.slice(self.weight, [self.dim], [first], [last]))
            logits = widen(_ops.matmul(self.x, weight, False, self.is_turned))
            if self.bias is not None:
                logits = logits + cast(self.bias[first:last], pir.type_of(logits).dtype)
            # Only a chunk at an end of the vocabulary takes the words beyond that.
            before, after = bool(part or first), part < parts - 1 or last < stop - start
            yield Run(start + first, start + last, before, 1 + before + after), weight, logits

    def _rounded(self, x: pir.Value) -> pir.Value:
        return for_products(cast(x, self.op.attrs["dtype"]))
