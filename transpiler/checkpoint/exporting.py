"""Joins a checkpoint's weights into one file for plain Paddle."""

import contextlib
import os
import secrets
from pathlib import Path

import numpy as np
from safetensors import SafetensorError

from passes.errors import CheckpointError
from transpiler.bindings.arrays import typed
from transpiler.checkpoint import folder
from transpiler.checkpoint.manifest import Manifest, no_checkpoint
from transpiler.checkpoint.reader import Reader
from transpiler.checkpoint.signs import sign_of_checkpoint


def export_weights(directory: Path, file: Path, replica: int = 0) -> tuple[int, int]:
    """Returns the checkpoint's step, and the number of tensors written."""
    if file.suffix not in (".pdparams", ".safetensors"):
        raise CheckpointError(
            f"Cannot tell the format of {file}. End it in .pdparams or .safetensors."
        )
    path = folder.as_path(directory)
    with folder.pinned(path) as manifest:
        if manifest is None:
            sign = sign_of_checkpoint(path, directory)
            raise no_checkpoint(path, sign or "Give the folder that save_checkpoint wrote.")
        return manifest.step, _export(path, manifest, folder.as_path(file), replica)


def _export(directory: Path, manifest: Manifest, file: Path, replica: int) -> int:
    if not 0 <= replica < manifest.replicas:
        raise CheckpointError(
            f"The checkpoint has no replica {replica}. Give one from 0 to {manifest.replicas - 1}."
        )
    unfinished = file.with_name(f".{secrets.token_hex(8)}.unfinished")
    try:
        reader = Reader(directory, manifest)
        reader.check(manifest.files)
        names = [name for name, entry in manifest.tensors.items() if entry.kind != "optimizer"]
        weights = {name: reader.tensor(name, replica) for name in names}
        file.parent.mkdir(parents=True, exist_ok=True)
        if file.suffix == ".pdparams":
            _write_pdparams(unfinished, weights)
        else:
            folder.write_tensors(unfinished, {name: typed(each) for name, each in weights.items()})
        os.replace(unfinished, file)
    except (OSError, SafetensorError) as error:
        with contextlib.suppress(OSError):
            unfinished.unlink()
        raise CheckpointError(
            f"Cannot export to {file}: {error}. Check the path, free space and permissions."
        ) from error
    return len(weights)


def _write_pdparams(path: Path, weights: dict[str, np.ndarray]) -> None:
    import paddle  # which takes seconds, and which the other format does not need

    paddle.save(weights, str(path))
    folder.flush(path)
