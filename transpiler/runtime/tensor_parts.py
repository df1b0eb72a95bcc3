"""Cuts arrays on the host into the tensor ranks' parts, and puts those together."""

from collections.abc import Mapping, Sequence

import numpy as np

from passes.splits import Split
from transpiler.bindings.arrays import along, take
from transpiler.cluster import session


def part_of(array: np.ndarray, split: Split, part: int) -> np.ndarray:
    return np.ascontiguousarray(
        take(array, split.axis, split.ranges(part, array.shape[split.axis]))
    )


def joined(parts: Sequence[np.ndarray], split: Split) -> np.ndarray:
    shape = list(parts[0].shape)
    size = shape[split.axis] = sum(part.shape[split.axis] for part in parts)
    whole = np.empty(shape, parts[0].dtype)
    for index, part in enumerate(parts):
        at = 0
        for start, stop in split.ranges(index, size):
            whole[along(split.axis, start, stop)] = part[along(split.axis, at, at + stop - start)]
            at += stop - start
    return whole


def gathered(
    parts: Mapping[str, np.ndarray], splits: Mapping[str, Split], ring: Sequence[int], task: str
) -> dict[str, np.ndarray]:
    """The whole arrays. All ranks of the tensor ring call it, with the same names."""
    if not parts:
        return {}
    shares = session.current().channels.gather_arrays(ring, "their parts", dict(parts), task)
    return {name: joined([share[name] for share in shares], splits[name]) for name in parts}
