"""Reads tensors out of a checkpoint, in whichever pieces they were saved."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from transpiler.bindings.arrays import array_dtype
from transpiler.checkpoint.folder import describe
from transpiler.checkpoint.manifest import NAME, Manifest, Piece, damaged, file_name
from transpiler.checkpoint.weight_files import StoredTensor, tensors_in
from transpiler.runtime.regions import Region, Slices

RANK_STATE = "rank_state"  # in the metadata of each rank's first file
_ALL = Region()


class Reader:
    """Nothing comes out of a file whose checksum has not been checked."""

    def __init__(self, directory: Path, manifest: Manifest) -> None:
        self._directory, self._manifest = directory, manifest
        self._checked: dict[str, dict[str, StoredTensor]] = {}  # the tensors of each file

    def check(self, names: Iterable[str]) -> None:
        for name in sorted({name for name in names if name not in self._checked}):
            path, expected = self._path(name), self._manifest.files.get(name)
            if expected is None or not path.is_file():
                raise damaged(self._directory, f"{path.parent.name}/{name} is missing")
            found = describe(path)
            if found.bytes != expected.bytes:
                raise damaged(path, f"it has {found.bytes} bytes, not the {expected.bytes} saved")
            if found != expected:
                raise damaged(path, "its checksum does not match, so it was altered after the save")
            self._checked[name] = tensors_in(path)

    def tensor(self, key: str, replica: int = 0, region: Region = _ALL) -> np.ndarray:
        """A region of a replica's tensor. Only that is taken into memory."""
        entry = self._manifest.tensors[key]
        pieces = [piece for piece in entry.pieces if piece.replica in (None, replica)]
        shape, dtype = region.shape_in(entry.shape), array_dtype(entry.dtype)
        if same := next((piece for piece in pieces if piece.region == region), None):
            array = self._read(key, same, None)
            fits = array.shape == shape and array.dtype == dtype
        else:
            array, filled = np.empty(shape, dtype), 0
            for piece in pieces:
                for own, theirs in region.shared_with(piece.region, entry.shape):
                    block = self._read(key, piece, theirs)
                    if block.shape == array[own].shape and block.dtype == dtype:
                        array[own], filled = block, filled + block.size
            fits = filled == array.size
        if not fits:
            raise damaged(self._directory / NAME, f"the pieces of `{key}` are no {entry.type}")
        return array

    def rank_state(self, rank: int) -> Any:
        """A rank's scheduler and random state."""
        self.check([name := file_name(rank, 0)])
        with safe_open(self._path(name), "numpy") as file:
            return json.loads(file.metadata()[RANK_STATE])

    def _read(self, key: str, piece: Piece, block: Slices | None) -> np.ndarray:
        self.check([piece.file])
        if (stored := self._checked[piece.file].get(key)) is None:
            raise damaged(self._path(piece.file), f"it lacks `{key}`")
        array = np.array(stored.mapped()[block or ...])
        return array.view(np.uint16) if stored.dtype == "U16" else array

    def _path(self, name: str) -> Path:
        return self._directory / self._manifest.folder / name
