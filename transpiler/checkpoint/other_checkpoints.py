"""Keeps a save from replacing the checkpoint of another model, or of another optimizer."""

import re
from collections.abc import Mapping
from pathlib import Path

from passes.errors import CheckpointError
from passes.rewrites.precision.keep_masters import MASTER
from transpiler.checkpoint.holdings import Holdings, StatePlacement
from transpiler.checkpoint.manifest import Entry, Manifest
from transpiler.checkpoint.overwriting import (
    ELSEWHERE,
    Shapes,
    refuse_lost_tensors,
    refuse_other_model,
)
from transpiler.checkpoint.refusals import some

Tensors = Mapping[str, Entry] | Mapping[str, StatePlacement]


def refuse_other_checkpoint(path: Path, old: Manifest, state: Holdings, by_name: Holdings) -> None:
    """`state` is what the save holds, and `by_name` all that the job has, under Paddle's names."""
    theirs = _weights(old.tensors)
    if not theirs.keys() <= state.keys() and theirs.keys() <= by_name.keys():
        state = by_name  # it was saved without `layer`
    refuse_lost_tensors(path, theirs, {**_weights(by_name), **_weights(state)})
    parameters = (key for key, each in state.items() if each.kind == "parameter")
    refuse_other_model(path, [key for key in parameters if key not in theirs])
    ours = _optimizer_state(state)
    if lost := [key for role, key in _optimizer_state(old.tensors).items() if role not in ours]:
        raise CheckpointError(
            f"The checkpoint in {path} has the state of another optimizer, such as {some(lost)}, "
            f"which a save would delete. {ELSEWHERE}"
        )


def _weights(tensors: Tensors) -> Shapes:
    return {key: each.type.shape for key, each in tensors.items() if each.kind != "optimizer"}


def _optimizer_state(tensors: Tensors) -> dict[str, str]:
    """A key for each kind of state, such as `_moment1_0`.

    A run may freeze weights as it goes, and gain or lose master weights and a strategy's state.
    """
    weights, found = _weights(tensors), {}
    for key in sorted(tensors.keys() - weights.keys()):
        ends = [match.start() for match in re.finditer("_", key) if key[: match.start()] in weights]
        if ends and "@" not in key and not key.endswith(MASTER):
            found[key[ends[-1] :]] = key
    return found
