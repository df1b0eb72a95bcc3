"""`save_checkpoint`: every rank writes its share, and then the first one commits them all."""

import json
import os
from collections import defaultdict
from dataclasses import astuple
from pathlib import Path
from typing import Any

from passes.errors import CheckpointError
from passes.mesh import Mesh
from transpiler.checkpoint import folder, rank_state
from transpiler.checkpoint.holdings import Holdings, LocalTensor, StatePlacement, holdings
from transpiler.checkpoint.manifest import Entry, File, Manifest, Piece, file_name
from transpiler.checkpoint.reader import RANK_STATE
from transpiler.checkpoint.refusals import collective
from transpiler.runtime.pipeline import Pipeline
from transpiler.runtime.state import RankState

FILE_BYTES = 256 * 2**20  # a rank copies one file's tensors to the host at a time

_CALL = "save_checkpoint"
_ADVICE = "Any earlier checkpoint is still whole. Check the folder's free space and permissions."

Files = list[dict[str, str]]  # for each of a rank's files, the scope's names by key


def save_checkpoint(directory: str | os.PathLike[str], main: Any, extra: Any = None) -> None:
    """Saves all that a run needs to go on, under any layout, to a folder that all ranks see.

    Every rank calls it. `extra` is JSON; the first rank's is kept. An earlier checkpoint in the
    folder is replaced atomically.
    """
    with collective(_CALL) as programs:
        extra = _as_json(extra)
        path, pipeline = folder.as_path(directory), Pipeline.of(main, _CALL)
        pipeline.here.started_scope(_CALL)
        own_state = json.dumps(rank_state.capture(pipeline))
        programs.own = pipeline.id
    if len(set(programs.all)) > 1:
        raise CheckpointError(f"The ranks gave {_CALL} different programs. Give all the same.")
    is_first = pipeline.here.rank == 0
    with collective(_CALL, advice=_ADVICE) as begun:
        begun.own = folder.begin(path) if is_first else None
    try:
        with collective(_CALL, advice=_ADVICE) as written:
            entries, shares = _divide(holdings(pipeline), pipeline)
            target = path / begun.all[0]
            written.own = _write(target, pipeline.here, shares[pipeline.here.rank], own_state)
        with collective(_CALL, advice=_ADVICE):
            if is_first:
                files = {name: File(*f) for each in written.all for name, f in each.items()}
                manifest = Manifest(
                    pipeline.here.steps,
                    extra,
                    pipeline.mesh.pipeline,
                    pipeline.mesh.data,
                    pipeline.settings.gradient_merge_configs.k_steps,
                    target.name,
                    files,
                    entries,
                )
                folder.commit(path, manifest)
                folder.tidy(path)
    except CheckpointError:
        with collective(_CALL):
            if is_first:
                folder.tidy(path)
        raise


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
                pieces.append(Piece(file_name(rank, len(files) - 1), replica, part.rows))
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


def _write(target: Path, here: RankState, files: Files, own_state: str) -> dict[str, Any]:
    if not target.is_dir():
        raise CheckpointError(
            f"{target.parent} is not the folder that the first rank saves to. Give every rank the "
            "same folder, on a file system that they share."
        )
    written = {}
    for number, names in enumerate(files):
        path = target / file_name(here.rank, number)
        metadata = None if number else {RANK_STATE: own_state}
        folder.write_tensors(path, {key: here.read(n) for key, n in names.items()}, metadata)
        written[path.name] = astuple(folder.describe(path))
    folder.flush(target)
    return written
