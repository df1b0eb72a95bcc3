"""Joins a checkpoint's weights into one file for plain Paddle."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from passes import progress
from passes.errors import CheckpointError
from transpiler import files
from transpiler.bindings.arrays import typed
from transpiler.checkpoint import folder, overwriting, weight_files
from transpiler.checkpoint.manifest import SAVE_FOLDER, Manifest, no_checkpoint
from transpiler.checkpoint.reader import Reader
from transpiler.checkpoint.signs import sign_of_checkpoint

_NAME_TABLE = "StructuredToParameterName@@"  # which paddle.save adds


@progress.doing("exporting")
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
    if SAVE_FOLDER.fullmatch(file.parent.resolve().name):
        raise CheckpointError(f"{file} is among a checkpoint's own files. Export to another place.")
    try:
        reader = Reader(directory, manifest)
        reader.check(manifest.files)
        names = [name for name, entry in manifest.tensors.items() if entry.kind != "optimizer"]
        weights = {name: reader.tensor(name, replica) for name in progress.counted(names, "tensor")}
        if file.is_file() and file.stat().st_size:
            _refuse_losses(file, weights, manifest)
        file.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(file) as opened:
            if file.suffix == ".pdparams":
                pickle.dump(weights, opened, protocol=4)  # as paddle.save writes arrays
            else:
                layout = {name: (typed(each).dtype, each.shape) for name, each in weights.items()}
                weight_files.write_tensors(opened, layout, lambda k: typed(weights[k]), "paddle")
    except OSError as error:
        raise CheckpointError(
            f"Cannot export to {file}: {error.strerror}. Check the path and the free space."
        ) from error
    return len(weights)


def _refuse_losses(file: Path, weights: Mapping[str, np.ndarray], manifest: Manifest) -> None:
    with overwriting.examining(file):
        if file.suffix == ".pdparams":
            with file.open("rb") as opened:
                old = _ArraysOnly(opened).arrays()
        else:
            old = dict(weight_files.tensors_in(file))
    shapes = [{key: each.shape for key, each in tensors.items()} for tensors in (old, weights)]
    overwriting.refuse_lost_tensors(file, shapes[0], shapes[1])
    parameters = (key for key in weights if manifest.tensors[key].kind == "parameter")
    overwriting.refuse_other_model(file, [key for key in parameters if key not in old])
    if spoilt := [k for k in old if k in weights and overwriting.is_worse(weights[k], old[k])]:
        raise overwriting.not_replaced(file, spoilt)


class _ArraysOnly(pickle.Unpickler):
    """Reads a .pdparams file without running code from it, as `paddle.load` would."""

    _ALLOWED = ("OrderedDict", "ndarray", "dtype", "_reconstruct", "_frombuffer")

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, encoding="latin1")

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] not in ("numpy", "collections") or name not in self._ALLOWED:
            raise pickle.UnpicklingError(f"it holds a {name}")
        return super().find_class(module, name)

    def arrays(self) -> dict[str, Any]:
        try:
            found = {key: each for key, each in self.load().items() if key != _NAME_TABLE}
        except Exception as error:  # which is what pickle documents for bad data
            raise CheckpointError(f"it is no dict of arrays ({error})") from None
        if not all(isinstance(each, np.ndarray) for each in found.values()):
            raise CheckpointError("it holds more than arrays")
        return found
