"""An embedding and a cross entropy of which each tensor rank has one run of the vocabulary."""

from typing import NamedTuple

import paddle

from passes.ir import Op
from transpiler.bindings import pir
from transpiler.bindings.precision import widen

_ops = pir.ops


class Run(NamedTuple):
    start: int
    stop: int
    part: int
    parts: int

    def locate(self, words: pir.Value, left_out: int | None) -> tuple[pir.Value, pir.Value]:
        """Which of the words are this rank's, and their places in the run; 0 for the others.

        One outside the vocabulary goes to the rank at that end, whose kernel then refuses it.
        """
        tests = [words >= self.start] if self.part else []
        tests += [words < self.stop] if self.part < self.parts - 1 else []
        tests += [] if left_out is None else [words != left_out]
        is_own = tests[0]
        for test in tests[1:]:
            is_own = _ops.logical_and(is_own, test)
        return is_own, (words - self.start) * is_own.astype(words.dtype)


def embedding(run: Run, op: Op, operands: list[pir.Value]) -> list[pir.Value]:
    """The lookup, or with a third operand its gradient. Other ranks' words count as zeros."""
    words, table, *gradient = operands
    padding = op.attrs["padding_idx"]
    is_own, places = run.locate(words, None if padding == -1 else padding)
    factor = is_own.astype(table.dtype).unsqueeze(-1)
    if gradient:
        return [_ops.embedding_grad(places, table, gradient[0] * factor, -1, False)]
    return [_ops.embedding(places, table, -1, False) * factor]


def _as_rows(x: pir.Value) -> pir.Value:
    return _ops.reshape(x, [-1, x.shape[-1]])


def log_sum(x: pir.Value) -> pir.Value:
    """Along the last dim. Numbers that are all -inf must count for nothing, and not for NaN."""
    top = x.max(-1, keepdim=True).clip(min=paddle.finfo("float32").min)
    return _ops.exp(x - top).sum(-1, keepdim=True).log() + top


def picked_and_total(
    run: Run, logits: pir.Value, labels: pir.Value, ignore_index: int
) -> tuple[pir.Value, pir.Value]:
    """For each row: its label's logit if that is in the run, and the log-sum-exp of the run's."""
    is_own, places = run.locate(labels, ignore_index)
    total = log_sum(logits)
    picked = _ops.index_sample(_as_rows(logits), _ops.reshape(places, [-1, 1]))
    picked = _ops.reshape(picked, _ops.shape64(total))
    pir.set_shape(picked, total.shape)
    return _ops.where(is_own, picked, pir.full_like(total, 0.0)), total


def beside_others(run: Run, picked: pir.Value, total: pir.Value) -> pir.Value:
    """With zeros in the places of the other ranks' totals."""
    zeros = pir.full_like(total, 0.0)
    totals = [total if part == run.part else zeros for part in range(run.parts)]
    return paddle.concat([picked, *totals], -1)


def statistics(run: Run, logits: pir.Value, labels: pir.Value, ignore_index: int) -> pir.Value:
    return beside_others(run, *picked_and_total(run, widen(logits), labels, ignore_index))


def loss_from(labels: pir.Value, statistics: pir.Value, ignore_index: int) -> pir.Value:
    picked, totals = paddle.split(statistics, [1, -1], -1)
    return _ops.where(labels != ignore_index, log_sum(totals) - picked, pir.full_like(picked, 0.0))


def cross_entropy(
    dtype: str, logits: pir.Value, labels: pir.Value, statistics: pir.Value, ignore_index: int
) -> list[pir.Value]:
    softmax = _ops.exp(widen(logits) - log_sum(paddle.split(statistics, [1, -1], -1)[1]))
    return [each.astype(dtype) for each in (softmax, loss_from(labels, statistics, ignore_index))]


def cross_entropy_grad(
    run: Run, ignore_index: int, labels: pir.Value, softmax: pir.Value, gradient: pir.Value
) -> pir.Value:
    """(softmax - one_hot(labels)) * gradient."""
    is_own, places = run.locate(labels, ignore_index)
    gradient, zeros = widen(gradient), pir.full_like(widen(gradient), 0.0)
    spread = widen(softmax) * _ops.where(labels != ignore_index, gradient, zeros)
    own = _ops.where(is_own, -gradient, zeros)
    found = _ops.put_along_axis_(spread, places, own, len(softmax.shape) - 1, "add", True)
    return found.astype(softmax.dtype)
