"""Replaces the weights of a Hugging Face folder, so that a crash at any moment leaves whole ones.

The new files get names that are free, and renaming the index into place makes them the weights.
A journal lists the files that a killed save may have left with no index to name them.
"""

import contextlib
import fcntl
import json
import os
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path

from passes.errors import CheckpointError
from transpiler import files
from transpiler.checkpoint.weight_files import INDEX, SINGLE, read_index

_JOURNAL = ".save_weights.unfinished"


@contextlib.contextmanager
def new_files(folder: Path, count: int) -> Iterator[list[str]]:
    """Keeps other saves out, and gives the files' names. At the end, those not committed go."""
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as held:
        held.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        try:
            files.lock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CheckpointError(
                f"Another job is saving weights to {folder}. Give each job its own folder."
            ) from None
        _tidy(folder)
        held.callback(_tidy, folder)
        names = [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]
        taken = {*os.listdir(folder), *_indexed(folder)}
        if taken.intersection(names):
            mark = secrets.token_hex(4)
            names = [name.replace("model-", f"model-{mark}-") for name in names]
        _note(folder, names)
        yield names


def replaced_files(folder: Path) -> list[Path]:
    """The files of tensors that a save takes the place of."""
    return [folder / name for name in sorted({SINGLE, *_indexed(folder)}) if _is_own(folder, name)]


def commit(folder: Path, weight_map: dict[str, str], size: int) -> None:
    if unseen := sorted(name for name in set(weight_map.values()) if not (folder / name).is_file()):
        raise CheckpointError(
            f"Rank 0 does not see {folder / unseen[0]}, which another rank wrote. Give every rank "
            "the same folder, on a file system that they share."
        )
    _note(folder, {*weight_map.values(), *_indexed(folder)} - {SINGLE})
    index = {"metadata": {"total_size": size}, "weight_map": weight_map}
    with files.replacing(folder / INDEX, replaced_files(folder)) as file:
        file.write(json.dumps(index, indent=2).encode() + b"\n")
    (folder / SINGLE).unlink(missing_ok=True)  # readers prefer it to the index


def _indexed(folder: Path) -> set[str]:
    if not (folder / INDEX).exists():
        return set()
    return {os.path.normpath(name) for name in read_index(folder / INDEX).values()}


def _is_own(folder: Path, name: str) -> bool:
    """A subfolder that is a link has another folder's files."""
    path = folder / name
    is_inside = path.parent.resolve().is_relative_to(folder.resolve())
    return path.suffix == ".safetensors" and is_inside and os.path.lexists(path)


def _note(folder: Path, names: Iterable[str]) -> None:
    with files.replacing(folder / _JOURNAL) as file:
        file.write(json.dumps(sorted(names)).encode())


def _tidy(folder: Path) -> None:
    """What it cannot delete is left for the next time."""
    with contextlib.suppress(CheckpointError, OSError, ValueError):
        for name in set(json.loads((folder / _JOURNAL).read_bytes())) - _indexed(folder):
            if _is_own(folder, name):
                (folder / name).unlink(missing_ok=True)  # its writer may be deleting it too
        (folder / _JOURNAL).unlink()
