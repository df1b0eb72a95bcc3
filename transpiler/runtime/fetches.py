"""Puts a fetched value together from its micro-batches."""

from collections.abc import Sequence

import numpy as np

from passes.analysis.batch import BatchAnalysis
from passes.analysis.batch_facts import Kind
from transpiler.bindings.arrays import converted, widened
from transpiler.runtime.row_parts import join_rows


def join(
    name: str, parts: Sequence[np.ndarray], rows: Sequence[int], analysis: BatchAnalysis
) -> np.ndarray:
    """Rows are joined in order, counts are added, and other statistics are averaged by `rows`."""
    fact, first = analysis.facts.get(name), parts[0]
    if len(parts) == 1:
        return first
    if first.ndim and (fact is None or fact.kind is Kind.ROWS):  # a gradient has no fact
        blocks = analysis.blocks(name) if fact else None
        return join_rows(parts, (fact.axis if fact else None) or 0, blocks or 1)
    if fact and fact.kind is Kind.PARTIAL_COUNT:
        return np.asarray(np.sum(parts, axis=0, dtype=first.dtype))
    if all(np.array_equal(part, first) for part in parts):
        return first
    values = [widened(part) for part in parts]
    mean = np.asarray(np.average(values, axis=0, weights=rows))
    return converted(mean, first.dtype) if values[0].dtype.kind in "fc" else mean
