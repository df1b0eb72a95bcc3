"""Writes a checkpoint's files so that a crash at any moment leaves a whole checkpoint.

Each save goes to a new subfolder. Renaming its manifest into place, once all is on disk, is the one
step that makes it the checkpoint.
"""

import contextlib
import errno
import hashlib
import os
import re
import secrets
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from passes.errors import CheckpointError
from transpiler.checkpoint.manifest import (
    FORMAT,
    NAME,
    SAVE_FOLDER,
    TENSOR_FILE,
    File,
    Manifest,
    read_manifest,
)

_UNFINISHED = re.compile(r"\.tmp[0-9A-Za-z]{6}")  # safetensors writes this, and then renames it


def as_path(directory: object) -> Path:
    if not isinstance(directory, str | os.PathLike) or not os.fspath(directory):
        raise CheckpointError(f"Expected the path of a checkpoint's folder, not {directory!r}.")
    return Path(directory)


def begin(directory: Path) -> str:
    """Makes the subfolder of a new save, and returns its name."""
    _refuse_foreign_manifest(directory)
    created = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    tidy(directory)
    name = f"save-{secrets.token_hex(8)}"
    (directory / name).mkdir()
    for path in (directory, *(each.parent for each in created)):
        flush(path)
    return name


def write_tensors(
    path: Path, arrays: Mapping[str, np.ndarray], metadata: dict[str, str] | None = None
) -> None:
    path.touch()
    usual = path.stat().st_mode
    save_file({key: np.asarray(array, order="C") for key, array in arrays.items()}, path, metadata)
    with contextlib.suppress(OSError):  # some file systems have no modes
        path.chmod(usual)  # safetensors makes files that only their owner may read
    flush(path)


def describe(path: Path) -> File:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
        return File(file.tell(), digest.hexdigest())


def commit(directory: Path, manifest: Manifest) -> None:
    folder = directory / manifest.folder
    for name, file in manifest.files.items():
        if not (folder / name).is_file() or (folder / name).stat().st_size != file.bytes:
            raise CheckpointError(
                f"{folder / name} was written, but the first rank does not see it whole. Save to "
                "a folder that all ranks share, and that no other job saves to."
            )
    (folder / NAME).write_text(manifest.text(), encoding="ascii")
    flush(folder / NAME)
    flush(folder)
    os.replace(folder / NAME, directory / NAME)
    flush(directory)


def tidy(directory: Path) -> None:
    """Deletes replaced and unfinished saves. What it cannot delete is left for the next time."""
    with contextlib.suppress(CheckpointError, OSError):
        manifest = read_manifest(directory)
        for folder in _saves(directory):
            if manifest is None or folder.name != manifest.folder:
                _delete_save(folder)


def flush(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # the file system has no such call
            raise
    finally:
        os.close(descriptor)


def _saves(directory: Path) -> list[Path]:
    named = (path for path in directory.iterdir() if SAVE_FOLDER.fullmatch(path.name))
    return [path for path in named if path.is_dir() and not path.is_symlink()]


def _delete_save(folder: Path) -> None:
    with contextlib.suppress(OSError):
        for path in folder.iterdir():
            name = path.name
            if name == NAME or TENSOR_FILE.fullmatch(name) or _UNFINISHED.fullmatch(name):
                path.unlink()
        folder.rmdir()  # fails if someone put a file of their own there


def _refuse_foreign_manifest(directory: Path) -> None:
    path = directory / NAME
    if directory.exists() and not directory.is_dir():
        raise CheckpointError(f"{directory} is a file, but a checkpoint is a folder. Name another.")
    if path.exists() and FORMAT.encode() not in (text := path.read_bytes()):
        was_cut_short = not text.rstrip().endswith((b"}", b"]")) and _saves(directory)
        if not was_cut_short:
            raise CheckpointError(
                f"{path} was not written by save_checkpoint, and would be overwritten. "
                "Save to another folder."
            )
