"""One rank's share of a save, and the first rank's commit of all shares."""

import contextlib
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

from passes.errors import CheckpointError, TranspileWarning
from passes.mesh import Mesh
from transpiler.checkpoint import folder
from transpiler.checkpoint.holdings import Holdings, LocalTensor, StatePlacement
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
from transpiler.checkpoint.reader import RANK_STATE
from transpiler.checkpoint.refusals import some
from transpiler.comm.channels import Arrays
from transpiler.files import flush
from transpiler.runtime.pipeline import Pipeline

FILE_BYTES = 256 * 2**20  # a rank copies one file's tensors to the host at a time
CALL = "save_checkpoint"
ADVICE = (
    "Any earlier checkpoint is still whole. Check the folder's free space and permissions, and "
    "that no other job saves to it."
)

Files = list[dict[str, str]]  # for each of a rank's files, the scope's names by key
Written = tuple[dict[str, Any], list[tuple[str, bool]]]  # sizes and checksums, and spoilt tensors


class Save:
    """Only `arrays` reads the state, so the rest can run while training goes on."""

    def __init__(
        self, target: Path, pipeline: Pipeline, state: Holdings, own_state: str, extra: Any
    ) -> None:
        self.target, self.path, self.rank = target, target.parent, pipeline.here.rank
        self._pipeline, self._state, self._own_state = pipeline, state, own_state
        (entries, shares), mesh = _divide(state, pipeline), pipeline.mesh
        self.ranks, self._files = len(shares), shares[self.rank]
        self._draft = Manifest(
            pipeline.here.steps,
            extra,
            mesh.pipeline,
            mesh.data,
            pipeline.settings.gradient_merge_configs.k_steps,
            target.name,
            {},
            entries,
            mesh.tensor * mesh.context,
        )

    def arrays(self) -> Iterator[Arrays]:
        """Copies on the host, for one file at a time."""
        if not self.target.is_dir():
            raise CheckpointError(
                f"{self.path} is not the folder that the first rank saves to. Give every rank the "
                "same folder, on a file system that they share."
            )
        for names in self._files:
            yield {key: self._pipeline.here.read(name) for key, name in names.items()}

    def write(self, files: Iterable[Arrays]) -> Written:
        written: dict[str, Any] = {}
        bad: list[tuple[str, bool]] = []
        with replaced(self.path) as old:
            spoilage = Spoilage(self._state, self._pipeline, self.path, old)
            for arrays in files:
                path = self.target / file_name(self.rank, len(written))
                bad.extend(spoilage.among(arrays))
                folder.write_tensors(
                    path, arrays, None if written else {RANK_STATE: self._own_state}
                )
                del arrays  # before the next file's are read
                written[path.name] = astuple(folder.describe(path))
        flush(self.target)
        return written, bad

    def commit(self, shares: Sequence[Written]) -> list[str]:
        """Returns the keys of the NaN tensors that it saved, having no checkpoint to protect."""
        bad = [pair for _, pairs in shares for pair in pairs]
        if bad and (self.path / NAME).exists():
            keys = {key for key, _ in bad}
            names = sorted(keys, key=lambda key: (self._state[key].kind == "optimizer", key))
            raise CheckpointError(
                f"Training has made {some(names)} NaN or infinite, so the checkpoint in "
                f"{self.path} was not replaced. Resume from it, or save to a new folder to examine "
                "this state."
            )
        files = {name: File(*file) for files, _ in shares for name, file in files.items()}
        folder.commit(self.path, replace(self._draft, files=files))
        return sorted({key for key, has_nan in bad if has_nan})


@contextlib.contextmanager
def replaced(path: Path) -> Iterator[Manifest | None]:
    """The folder's checkpoint, unless it is so damaged that nothing could load it."""
    with contextlib.ExitStack() as held:
        try:
            old = held.enter_context(folder.pinned(path))
        except CheckpointError as error:
            if isinstance(error, UnreadableError):
                raise
            old = None
        yield old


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


def warn_of_nan(keys: list[str], path: Path) -> None:
    if keys:
        message = f"Training has made {some(keys)} NaN. {path} is no checkpoint to resume from."
        warnings.warn(message, TranspileWarning, stacklevel=3)
