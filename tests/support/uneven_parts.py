"""Checks a ring's collectives on parts against values that each rank works out for itself."""

from itertools import accumulate

import numpy as np

from transpiler.bindings.arrays import converted
from transpiler.bindings.tensors import to_array
from transpiler.comm.group import Parts


def numbers(rank, size, dtype):
    """Small whole numbers, whose sums every type holds exactly."""
    return converted(np.random.default_rng([rank, size]).integers(0, 9, size) * 1.0, dtype)


def part(array, counts, rank):
    start = [*accumulate(counts, initial=0)][rank]
    return array[start : start + counts[rank]]


def layouts(ranks, large):
    """Even, uneven, with empty parts, with no elements at all, and too large for one turn."""
    first_takes_more = [large + (rank == 0) for rank in range(ranks)]
    last_has_all = [0] * (ranks - 1) + [4]
    return [
        [3] * ranks,
        [*range(ranks)],
        last_has_all,
        [0] * ranks,
        [large] * ranks,
        first_takes_more,
    ]


def assert_parts_travel(ring, rank, ranks, put, dtype, large=50, adds=True, wire_dtype=None):
    """`put` makes a tensor of an array."""
    every = layouts(ranks, large)

    def own():
        return [Parts(put(numbers(rank, sum(counts), dtype)), counts) for counts in every]

    def same(found, expected):
        np.testing.assert_array_equal(found, expected, strict=True)

    ring.all_gather(gathered := own(), "gather")
    ring.wait("wait")
    for tensor, counts in gathered:
        theirs = [part(numbers(r, sum(counts), dtype), counts, r) for r in range(ranks)]
        same(to_array(tensor), np.concatenate(theirs))

    if adds:
        ring.reduce_scatter(summed := own(), "scatter", wire_dtype)
        ring.wait("wait")
        for tensor, counts in summed:
            total = sum(numbers(r, sum(counts), "float32") for r in range(ranks))
            same(part(to_array(tensor), counts, rank), part(converted(total, dtype), counts, rank))

    for counts in every:
        sends = [counts[r:] + counts[:r] if r else [0] * ranks for r in range(ranks)]
        theirs = [part(numbers(r, sum(each), dtype), each, rank) for r, each in enumerate(sends)]
        expected = np.concatenate(theirs)
        received = Parts(put(np.zeros_like(expected)), [len(each) for each in theirs])
        sent = Parts(put(numbers(rank, sum(sends[rank]), dtype)), sends[rank])
        ring.all_to_all(sent, received, "deal")
        ring.wait("wait")
        same(to_array(received.tensor), expected)
