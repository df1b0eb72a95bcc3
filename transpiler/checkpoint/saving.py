"""`save_checkpoint`: every rank writes its share, and then the first one commits them all."""

import contextlib
import json
import os
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import astuple
from pathlib import Path
from typing import Any

from passes.errors import CheckpointError, TranspileWarning
from passes.mesh import Mesh
from transpiler.checkpoint import folder, rank_state
from transpiler.checkpoint.borrowing import borrowed
from transpiler.checkpoint.holdings import Holdings, LocalTensor, StatePlacement, holdings
from transpiler.checkpoint.keys import checkpoint_state
from transpiler.checkpoint.manifest import (
    NAME,
    Entry,
    File,
    Manifest,
    Piece,
    UnreadableError,
    file_name,
)
from transpiler.checkpoint.non_finite import Spoilage
from transpiler.checkpoint.other_checkpoints import refuse_other_checkpoint
from transpiler.checkpoint.reader import RANK_STATE
from transpiler.checkpoint.refusals import collective, some
from transpiler.files import flush
from transpiler.runtime.pipeline import Pipeline
from transpiler.runtime.state import RankState
from transpiler.runtime.whole_steps import USE_STOP_REQUESTED, between_steps

FILE_BYTES = 256 * 2**20  # a rank copies one file's tensors to the host at a time

_CALL = "save_checkpoint"
_ADVICE = (
    "Any earlier checkpoint is still whole. Check the folder's free space and permissions, and "
    "that no other job saves to it."
)

Files = list[dict[str, str]]  # for each of a rank's files, the scope's names by key


def save_checkpoint(
    directory: str | os.PathLike[str], main: Any, extra: Any = None, layer: Any = None
) -> None:
    """Saves all that a run needs to go on, under any layout, to a folder that all ranks see.

    Every rank calls it. `extra` is JSON; the first rank's is kept. An earlier checkpoint in the
    folder is replaced atomically. With `layer`, and for a trainer, tensors go by the Layer's keys.
    """
    with between_steps(_CALL), borrowed(main, _CALL) as target, contextlib.ExitStack() as held:
        with collective(_CALL) as ranks:
            extra = _as_json(extra)
            path, pipeline = folder.as_path(directory), Pipeline.of(target, _CALL)
            here, schedulers = pipeline.here, pipeline.imported.schedulers.values()
            here.started_scope(_CALL)
            _refuse_torn(here)
            state = checkpoint_state(pipeline, layer)
            own_state = json.dumps(rank_state.capture(pipeline))
            ranks.own = pipeline.id, f"step {here.steps}" + "".join(map(_epoch_of, schedulers))
        _check_ranks_agree(ranks.all)
        with collective(_CALL, advice=_ADVICE) as begun:
            if here.rank == 0:
                with _replaced(path) as old:
                    if old:
                        refuse_other_checkpoint(path, old, state, holdings(pipeline))
            begun.own = held.enter_context(folder.new_save(path)) if here.rank == 0 else None
        try:
            diverged = _save(path / begun.all[0], pipeline, state, own_state, extra)
        except CheckpointError:
            with collective(_CALL):  # so that no rank returns before the files are gone
                held.close()
                if here.rank == 0:
                    folder.tidy(path)
            raise
    if diverged:
        message = f"Training has made {some(diverged)} NaN. {path} is no checkpoint to resume from."
        warnings.warn(message, TranspileWarning, stacklevel=2)


def _save(
    target: Path, pipeline: Pipeline, state: Holdings, own_state: str, extra: Any
) -> list[str]:
    """Returns the keys of the NaN tensors that it saved, having no checkpoint to protect."""
    here, path = pipeline.here, target.parent
    with collective(_CALL, advice=_ADVICE) as written, _replaced(path) as old:
        entries, shares = _divide(state, pipeline)
        spoilage = Spoilage(state, pipeline, path, old)
        written.own = _write(target, here, spoilage, shares[here.rank], own_state)
    bad = [pair for _, pairs in written.all for pair in pairs]
    with collective(_CALL, advice=_ADVICE) as first:
        first.own = bool(bad) and (path / NAME).exists()
        if here.rank == 0 and not first.own:
            manifest = Manifest(
                here.steps,
                extra,
                pipeline.mesh.pipeline,
                pipeline.mesh.data,
                pipeline.settings.gradient_merge_configs.k_steps,
                target.name,
                {name: File(*file) for files, _ in written.all for name, file in files.items()},
                entries,
                pipeline.mesh.tensor,
            )
            folder.commit(path, manifest)
    if first.all[0]:
        names = sorted({key for key, _ in bad}, key=lambda k: (state[k].kind == "optimizer", k))
        raise CheckpointError(
            f"Training has made {some(names)} NaN or infinite, so the checkpoint in {path} was "
            "not replaced. Resume from it, or save to a new folder to examine this state."
        )
    return sorted({key for key, has_nan in bad if has_nan})


@contextlib.contextmanager
def _replaced(path: Path) -> Iterator[Manifest | None]:
    """The folder's checkpoint, unless it is so damaged that nothing could load it."""
    with contextlib.ExitStack() as held:
        try:
            old = held.enter_context(folder.pinned(path))
        except CheckpointError as error:
            if isinstance(error, UnreadableError):
                raise
            old = None
        yield old


def _refuse_torn(here: RankState) -> None:
    if here.is_torn:
        raise CheckpointError(
            "A step or a load was cut short after it had changed some of the state, so this is "
            f"not the state of step {here.steps}, and nothing was saved. {USE_STOP_REQUESTED} "
            "state_dict still gives the weights as they are."
        )


def _epoch_of(scheduler: Any) -> str:
    return f" with its scheduler at {scheduler.last_epoch}"


def _check_ranks_agree(found: list[tuple[str, str]]) -> None:
    for rank, (program, step) in enumerate(found):
        if program != found[0][0]:
            raise CheckpointError(f"The ranks gave {_CALL} different programs. Give all the same.")
        if step != found[0][1]:
            raise CheckpointError(
                f"Rank 0 is at {found[0][1]}, but rank {rank} at {step}. Save at the same point "
                f"of the loop on all ranks. {USE_STOP_REQUESTED}"
            )


def _as_json(extra: Any) -> Any:
    try:
        copy = json.loads(json.dumps(extra, allow_nan=False))
        _check_keys(extra)
    except (TypeError, ValueError, RecursionError) as error:
        raise CheckpointError(
            f"`extra` is not JSON: {error}. Give strings, finite numbers, booleans and None, or "
            "lists and dicts of them. For NumPy's values, use .tolist()."
        ) from None
    return copy


def _check_keys(value: Any) -> None:
    if isinstance(value, dict):
        for key in value:
            if not isinstance(key, str):
                raise TypeError(f"the key {key!r} is not a string")
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            _check_keys(item)


def _divide(state: Holdings, pipeline: Pipeline) -> tuple[dict[str, Entry], list[Files]]:
    """Gives each piece to the least busy of the ranks that hold it. All ranks find the same."""
    shares: list[Files] = [[{}] for _ in pipeline.here.world]
    total, in_last_file = [0] * len(shares), [0] * len(shares)
    entries = {}
    for key, holding in state.items():
        pieces = []
        for part in holding.parts:
            type = holding.type_of(part)
            size = type.size * type.item_bytes
            for replica, ranks in _copies(holding, part, pipeline.mesh).items():
                rank = min(ranks, key=total.__getitem__)
                files = shares[rank]
                if key in files[-1] or (files[-1] and in_last_file[rank] + size > FILE_BYTES):
                    files.append({})
                    in_last_file[rank] = 0
                files[-1][key] = part.name
                total[rank] += size
                in_last_file[rank] += size
                pieces.append(Piece.of(file_name(rank, len(files) - 1), replica, part.region))
        dtype, shape = holding.type.dtype, holding.type.shape
        entries[key] = Entry(holding.kind, dtype, shape, holding.distributed, tuple(pieces))
    return entries, shares


def _copies(holding: StatePlacement, part: LocalTensor, mesh: Mesh) -> dict[int | None, list[int]]:
    """The ranks that have the same value: all that hold the part, or those of each replica."""
    is_own = holding.by_replica and mesh.data > 1
    copies: dict[int | None, list[int]] = defaultdict(list)
    for rank in part.ranks:
        copies[mesh.coordinates(rank).data if is_own else None].append(rank)
    return copies


def _write(
    target: Path, here: RankState, spoilage: Spoilage, files: Files, own_state: str
) -> tuple[dict[str, Any], list[tuple[str, bool]]]:
    """Returns the files' sizes and checksums, and the tensors that are spoilt."""
    if not target.is_dir():
        raise CheckpointError(
            f"{target.parent} is not the folder that the first rank saves to. Give every rank the "
            "same folder, on a file system that they share."
        )
    written = {}
    bad: list[tuple[str, bool]] = []
    for number, names in enumerate(files):
        path = target / file_name(here.rank, number)
        metadata = None if number else {RANK_STATE: own_state}
        arrays = {key: here.read(name) for key, name in names.items()}
        bad.extend(spoilage.among(arrays))
        folder.write_tensors(path, arrays, metadata)
        del arrays  # before the next file's are read
        written[path.name] = astuple(folder.describe(path))
    flush(target)
    return written, bad
