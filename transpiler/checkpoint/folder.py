"""Writes a checkpoint's files so that a crash at any moment leaves a whole checkpoint.

Each save goes to a new subfolder. Renaming its manifest into place, once all is on disk, is the one
step that makes it the checkpoint.

That manifest is there from the start, and marks the save as unfinished. `tidy` cancels a save by
renaming it, so of a commit and a deletion only one can happen. Shared locks, where the file system
has them, keep `tidy` away from saves and loads that are still running.
"""

import contextlib
import fcntl
import hashlib
import os
import re
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from passes.errors import CheckpointError
from transpiler.checkpoint.manifest import (
    FORMAT,
    NAME,
    NOTE_FILE,
    SAVE_FOLDER,
    TENSOR_FILE,
    File,
    Manifest,
    file_name,
    read_manifest,
)
from transpiler.files import check_replaceable, copy_permissions, flush, lock

_UNFINISHED = re.compile(r"\.tmp[0-9A-Za-z]{6}")  # safetensors writes this, and then renames it
_CANCELLED = "cancelled"
_LOCKED_BY_LOADS = file_name(0, 0)


def as_path(directory: object) -> Path:
    if not isinstance(directory, str | os.PathLike) or not os.fspath(directory):
        raise CheckpointError(f"Expected the path of a checkpoint's folder, not {directory!r}.")
    return Path(os.path.expanduser(directory))


@contextlib.contextmanager
def new_save(directory: Path) -> Iterator[str]:
    """Makes the subfolder of a save, and gives its name. It is safe from `tidy` until the end."""
    _refuse_foreign_manifest(directory)
    created = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    tidy(directory)
    old = finished_saves(directory)
    for path in (directory / NAME, *old, *(save / _LOCKED_BY_LOADS for save in old)):
        check_replaceable(path)
    with contextlib.ExitStack() as held:
        while True:  # a rival's `tidy` can take the subfolder until it is locked
            pending = directory / f"save-{secrets.token_hex(8)}" / NAME
            # Until `commit` gives it the permissions of the save that it replaces, it is private.
            pending.parent.mkdir(0o700 if old else 0o777)
            with contextlib.suppress(FileNotFoundError):
                held.enter_context(_locked(pending, "x+b", fcntl.LOCK_SH))
            if pending.exists():
                break
        for path in (pending.parent, directory, *(each.parent for each in created)):
            flush(path)
        yield pending.parent.name


@contextlib.contextmanager
def pinned(directory: Path) -> Iterator[Manifest | None]:
    """The folder's checkpoint, whose files stay until the end even if a save replaces it."""
    with contextlib.ExitStack() as held:
        locked = None
        while (manifest := read_manifest(directory)) and manifest.folder != locked:
            held.close()
            locked = manifest.folder
            with contextlib.suppress(OSError):  # the reader says what is wrong with the file
                file = directory / locked / _LOCKED_BY_LOADS
                held.enter_context(_locked(file, "rb", fcntl.LOCK_SH))
        yield manifest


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
    with (folder / NAME).open("r+", encoding="ascii") as pending:  # gone if it was cancelled
        pending.write(manifest.text())
    _keep_permissions(folder, manifest)
    flush(folder / NAME)
    flush(folder)
    os.replace(folder / NAME, directory / NAME)
    flush(directory)
    tidy(directory)


def tidy(directory: Path) -> None:
    """Deletes replaced and abandoned saves. What it cannot delete is left for the next time."""
    with contextlib.suppress(CheckpointError, OSError):
        manifest = read_manifest(directory)
        for folder in _saves(directory):
            if manifest is None or folder.name != manifest.folder:
                with contextlib.suppress(OSError):
                    _delete_unless_needed(folder)


def finished_saves(directory: Path) -> list[Path]:
    """The subfolders that are, or once were, the checkpoint."""
    return [folder for folder in _saves(directory) if _is_finished(folder)]


def _keep_permissions(folder: Path, manifest: Manifest) -> None:
    with contextlib.suppress(FileNotFoundError):  # a rival's save has just replaced the old one
        old = [save for save in finished_saves(folder.parent) if save != folder]
        if tensors := [file for save in old for file in save.glob("rank-*.safetensors")]:
            first, *others = (folder / name for name in manifest.files)
            copy_permissions(tensors, first)
            for file in others:
                copy_permissions([first], file)
        copy_permissions([folder.parent / NAME], folder / NAME)
        copy_permissions(old, folder)


def _saves(directory: Path) -> list[Path]:
    named = (path for path in directory.iterdir() if SAVE_FOLDER.fullmatch(path.name))
    return [path for path in named if path.is_dir() and not path.is_symlink()]


def _is_finished(folder: Path) -> bool:
    has_tensors = any(folder.glob("rank-*.safetensors"))
    return has_tensors and not (folder / NAME).exists() and not (folder / _CANCELLED).exists()


def _delete_unless_needed(folder: Path) -> None:
    """Each look comes after the one that a rival could have outdated."""
    files = [
        path
        for path in folder.iterdir()
        if any(kind.fullmatch(path.name) for kind in (TENSOR_FILE, NOTE_FILE, _UNFINISHED))
    ]
    with contextlib.ExitStack() as held:
        exclusive = fcntl.LOCK_EX | fcntl.LOCK_NB
        with contextlib.suppress(FileNotFoundError):
            held.enter_context(_locked(folder / NAME, "r+b", exclusive))
            os.replace(folder / NAME, folder / _CANCELLED)
        with contextlib.suppress(FileNotFoundError):
            held.enter_context(_locked(folder / _LOCKED_BY_LOADS, "r+b", exclusive))
        manifest = read_manifest(folder.parent)
        # If the manifest is lost, the files stay until there is a new checkpoint.
        if manifest.folder == folder.name if manifest else _is_finished(folder):
            return
        for path in files:
            path.unlink()
    if os.listdir(folder) == [_CANCELLED]:  # its other ranks may still be writing
        (folder / _CANCELLED).unlink()
    folder.rmdir()  # fails if someone put a file of their own there


@contextlib.contextmanager
def _locked(path: Path, mode: str, operation: int) -> Iterator[None]:
    with path.open(mode) as file:
        lock(file.fileno(), operation)
        yield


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
