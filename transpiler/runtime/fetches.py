"""Puts a fetched value together from its micro-batches."""

from collections.abc import Sequence

import numpy as np

from passes.analysis.batch_facts import BatchFact, Kind
from transpiler.bindings.arrays import converted, widened


def join(
    parts: Sequence[np.ndarray], weights: Sequence[float], fact: BatchFact | None
) -> np.ndarray:
    """Rows are joined in order, counts are added, and other statistics are averaged."""
    kind, first = (fact.kind if fact else Kind.ROWS), parts[0]
    if len(parts) == 1:
        return first
    if kind is Kind.ROWS and first.ndim:
        return np.concatenate(parts, _batch_axis(parts, fact))
    if kind is Kind.PARTIAL_COUNT:
        return np.asarray(np.sum(parts, axis=0, dtype=first.dtype))
    if kind is Kind.SIZE and fact and fact.powers:
        grows = np.reshape(fact.powers, first.shape) == 1
        return np.where(grows, np.sum(parts, axis=0, dtype=first.dtype), first)
    if all(np.array_equal(part, first) for part in parts):
        return first
    counted = [(part, weight) for part, weight in zip(parts, weights) if weight]
    if not counted:
        return np.zeros_like(first)
    values = [widened(part) for part, _ in counted]
    mean = np.asarray(np.average(values, axis=0, weights=[weight for _, weight in counted]))
    return converted(mean, first.dtype) if values[0].dtype.kind in "fc" else mean


def _batch_axis(parts: Sequence[np.ndarray], fact: BatchFact | None) -> int:
    differing = [a for a in range(parts[0].ndim) if len({part.shape[a] for part in parts}) > 1]
    if len(differing) == 1:
        return differing[0]
    return fact.axis if fact and fact.axis is not None else 0
