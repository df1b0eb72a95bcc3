"""The parts of a batch that do not go by its rows, such as a second set of points.

Every micro-batch gets all of such a part, and so does every replica: they put theirs end to end.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from passes.errors import FeedError
from transpiler.tracing.batches import ModelBatch, name_of
from transpiler.tracing.nests import Trail


def lists_in(batch: ModelBatch) -> dict[Trail, list[Any]]:
    """The outermost ones, within the batch, whose items are alike and hold arrays."""
    kind_of: dict[Trail, set[Any]] = defaultdict(set)
    for at, x in batch.inputs.items():
        for depth in range(len(at) + 1):
            kind_of[at[:depth]].add((at[depth:], x.dtype, batch.arrays[x.name].ndim))

    def search(nest: Any, trail: Trail) -> Iterator[tuple[Trail, list[Any]]]:
        is_list = isinstance(nest, list | tuple)
        if is_list and trail:
            kinds = [kind_of[(*trail, index)] for index in range(len(nest))]
            if all(each and each == kinds[0] for each in kinds):
                yield trail, list(nest)
                return
        for key, item in enumerate(nest) if is_list else nest.items():
            if isinstance(item, list | tuple | Mapping):
                yield from search(item, (*trail, key))

    return dict(search(batch.nest, ())) if isinstance(batch.nest, list | tuple | Mapping) else {}


def inputs_under(batch: ModelBatch, trail: Trail) -> list[str]:
    return [each.name for at, each in batch.inputs.items() if at[: len(trail)] == trail]


def list_at(batch: ModelBatch, trail: Trail) -> list[Any]:
    """With its arrays."""
    found = batch.holding(batch.arrays)
    for key in trail:
        found = found[key]
    return list(found)


def with_lists(batch: ModelBatch, lists: Mapping[str, list[Any]]) -> ModelBatch:
    """`lists` has their new items, by their names."""

    def changed(nest: Any, trail: Trail) -> Any:
        if trail and name_of(trail) in lists:
            return type(nest)(lists[name_of(trail)])
        if isinstance(nest, list | tuple) and not hasattr(nest, "_fields"):
            return type(nest)(changed(item, (*trail, n)) for n, item in enumerate(nest))
        if isinstance(nest, dict):
            for key in nest:
                nest[key] = changed(nest[key], (*trail, key))
        return nest

    return ModelBatch.read(changed(batch.holding(batch.arrays), ()))


def joined(parts: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Arrays of one length are a set. A set that is the same on all replicas counts once."""
    sets = defaultdict(list)
    for name in parts[0]:
        sets[tuple(len(part[name]) for part in parts)].append(name)
    found = {}
    for names in sets.values():
        is_shared = all(np.array_equal(part[n], parts[0][n]) for part in parts for n in names)
        for name in names:
            if len(shapes := {part[name].shape[1:] for part in parts}) > 1:
                raise FeedError(
                    f"`{name}` does not go by the batch's rows, so the replicas put theirs end to "
                    f"end, but its other sizes differ: {sorted(shapes)}. Pad it to one size."
                )
            found[name] = parts[0][name] if is_shared else np.concatenate([p[name] for p in parts])
    return found


def with_all_rows(parts: Sequence[np.ndarray], axis: int | None) -> np.ndarray:
    """Shorter ones repeat their edge, which leaves `all`, `any` and `max` as they are."""
    filled = [each for each in parts if each.size] or parts[:1]
    if axis is None:
        return filled[0]
    most = np.max([each.shape for each in filled], axis=0)

    def padded(part: np.ndarray) -> np.ndarray:
        widths = [(0, 0 if dim == axis else n - part.shape[dim]) for dim, n in enumerate(most)]
        return np.pad(part, widths, "edge") if part.size else part

    return np.concatenate([*map(padded, filled)], axis)
