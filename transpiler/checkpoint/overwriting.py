"""Refuses a save that would lose what the model cannot give back."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import numpy as np

from passes.errors import CheckpointError
from transpiler.bindings.arrays import typed
from transpiler.checkpoint.refusals import some
from transpiler.checkpoint.weight_files import DTYPES, StoredTensor, pieces

Shapes = Mapping[str, tuple[int, ...]]
ELSEWHERE = "Save to a new place, or delete the old files first."


def refuse_lost_tensors(
    place: Path, old: Shapes, new: Shapes, turned: Collection[str] = ()
) -> None:
    """The keys that are `turned` may have been saved in the other layout."""
    if lost := [key for key, shape in old.items() if key not in new and all(shape)]:
        raise CheckpointError(
            f"{place} has {some(lost)}, which this model does not have, and a save would delete. "
            + ELSEWHERE
        )
    for key in filter(new.__contains__, old):
        if old[key] != new[key] and not (key in turned and old[key] == new[key][::-1]):
            raise CheckpointError(
                f"{place} is of another model: its `{key}` has shape {list(old[key])}, not "
                f"{list(new[key])}. {ELSEWHERE}"
            )


def refuse_other_model(place: Path, lacking: list[str]) -> None:
    if lacking:
        raise CheckpointError(f"{place} is of another model: it lacks {some(lacking)}. {ELSEWHERE}")


def not_finite(array: np.ndarray) -> tuple[int, int]:
    """How many values are NaN, and how many are NaN or infinite."""
    nan = either = 0
    for piece in pieces(typed(array)):
        if count := piece.size - np.count_nonzero(np.isfinite(piece)):
            nan, either = nan + int(np.count_nonzero(np.isnan(piece))), either + int(count)
    return nan, either


def is_worse(new: np.ndarray, old: np.ndarray | StoredTensor) -> bool:
    """A mask has infinities on purpose, so they count only if there are more than before."""
    if not any(counts := not_finite(new)):
        return False
    if isinstance(old, StoredTensor):
        old = old.mapped() if old.dtype in DTYPES else np.empty(0)
    return any(now > before for now, before in zip(counts, not_finite(old)))


def not_replaced(place: Path, keys: list[str]) -> CheckpointError:
    return CheckpointError(
        f"{some(keys)} would be NaN or infinite where {place} has numbers, so it was not replaced. "
        "Save to a new place to examine these weights."
    )


@contextlib.contextmanager
def examining(place: Path) -> Iterator[None]:
    """What cannot be read may hold anything."""
    try:
        yield
    except CheckpointError as error:
        cause = str(error).partition(". ")[0]
        raise CheckpointError(
            f"Cannot tell what a save to {place} would replace: {cause}. {ELSEWHERE}"
        ) from None
