"""Flat arrays that are read and written as if they lay end to end."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

Chain = list[np.ndarray]


def by_rank(arrays: Sequence[np.ndarray], counts: Sequence[Sequence[int]]) -> list[Chain]:
    """Each rank's part of every array. `counts` has the parts' sizes for each array."""
    bounds = [list(pairwise(accumulate(each, initial=0))) for each in counts]
    return [
        [array[start:stop] for array, (start, stop) in zip(arrays, own) if start < stop]
        for own in zip(*bounds)
    ]


def length(chain: Chain) -> int:
    return sum(piece.size for piece in chain)


def window(chain: Chain, start: int, stop: int) -> Chain:
    """The elements from `start` to `stop`, in the same memory."""
    found = []
    for piece in chain:
        if stop > 0 and start < piece.size:
            found.append(piece[max(start, 0) : stop])
        start, stop = start - piece.size, stop - piece.size
    return found


def as_bytes(chain: Chain) -> Chain:
    return [piece.view(np.uint8) for piece in chain]
