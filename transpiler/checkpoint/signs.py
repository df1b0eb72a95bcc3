"""Tells a fresh start from a checkpoint that is damaged, or that a path just misses."""

import contextlib
import itertools
from pathlib import Path

from transpiler.checkpoint.folder import finished_saves
from transpiler.checkpoint.manifest import FORMAT, NAME, SAVE_FOLDER


def sign_of_checkpoint(path: Path, as_given: Path) -> str | None:
    """Why a path without a manifest is no fresh start, and the way out."""
    for each in (path / NAME, path, *path.parents):
        if each.is_symlink() and not each.exists():
            return f"{each} is a link to {each.readlink()}, which is missing. Mend the link."
    if SAVE_FOLDER.fullmatch(path.resolve().name):
        return f"It is a part of the checkpoint in {path.resolve().parent}. Give that folder."
    if as_given != path and _is_ours(as_given / NAME):
        return f"`~` means home, but there is one in {as_given.absolute()}. Move it here."
    if path.is_dir() and (saves := finished_saves(path)):
        return (
            f"It has the files of a finished save, in {saves[0].name}, so the manifest was lost. "
            "Copy the checkpoint again, or delete that subfolder to start afresh."
        )
    for manifest in itertools.chain(path.glob(f"*/{NAME}"), path.glob(f"*/*/{NAME}")):
        if _is_ours(manifest) and not SAVE_FOLDER.fullmatch(manifest.parent.name):
            return f"There is one in {manifest.parent}. Give that folder, or a new one."
    return None


def _is_ours(manifest: Path) -> bool:
    with contextlib.suppress(OSError):
        return FORMAT.encode() in manifest.read_bytes()
    return False
