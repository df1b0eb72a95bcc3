"""Maps between a model's tensors and those of a folder, which may be transposed, or apart."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from passes.errors import CheckpointError
from transpiler.checkpoint.described_keys import FolderPiece, Shape, described_pieces
from transpiler.checkpoint.layouts import transposed_keys
from transpiler.checkpoint.weight_files import DTYPES, StoredTensor
from transpiler.runtime.regions import Region


@dataclass(frozen=True)
class JoinedTensor(StoredTensor):
    """A fused tensor in the model's own layout, of which the folder has the pieces."""

    pieces: tuple[tuple[FolderPiece, StoredTensor], ...] = ()

    def mapped(self) -> np.ndarray:
        whole = np.empty(self.shape, DTYPES[self.dtype])
        self.read_into(whole, Region())
        return whole

    def read_into(self, array: np.ndarray, region: Region) -> None:
        for piece, tensor in self.pieces:
            source = tensor.mapped().T if piece.is_turned else tensor.mapped()
            for own, theirs in region.shared_with(piece.region, self.shape):
                array[own] = source[theirs]

    def in_files(self) -> list[StoredTensor]:
        return [tensor for _, tensor in self.pieces]


class FolderKeys:
    """`shapes` has all the model's keys."""

    def __init__(self, model: Any, shapes: Mapping[str, Shape], format: str) -> None:
        self._shapes, self._linear = shapes, transposed_keys(model, format)
        self._described = described_pieces(model, shapes) if format == "torch" else {}
        uses = Counter(piece.key for each in self._described.values() for piece in each)
        # As a tied head starts from the table. Such a key may also be in the folder itself.
        self._copies = {
            key
            for key, (first, *_) in self._described.items()
            if first.key != key and (uses[first.key] > 1 or first.key in shapes)
            if not self._is_first_use(key, first.key)
        }

    def pieces_of(self, key: str) -> list[FolderPiece]:
        """What a save writes for it."""
        if key in self._described and key not in self._copies:
            return self._described[key]
        return [FolderPiece(key, key in self._linear, Region())]

    def joined(
        self, stored: Mapping[str, StoredTensor]
    ) -> tuple[dict[str, StoredTensor], set[str]]:
        """The tensors by the model's keys where they have one, and the keys that are transposed."""
        found, turned = {}, set(self._linear)
        for key, pieces in self._described.items():
            if (key in self._copies and key in stored) or any(p.key not in stored for p in pieces):
                continue
            first, *others = pieces
            found[key] = self._join(key, stored) if others else stored[first.key]
            turned = turned | {key} if first.is_turned and not others else turned - {key}
        taken = {p.key for key in found.keys() - self._copies for p in self._described[key]}
        return {key: each for key, each in stored.items() if key not in taken} | found, turned

    def _is_first_use(self, key: str, source: str) -> bool:
        """Of the keys that come from one tensor, the model's first is no copy."""
        if source in self._shapes:
            return False
        users = (
            k for k in self._shapes if any(p.key == source for p in self._described.get(k, ()))
        )
        return key == next(users)

    def _join(self, key: str, stored: Mapping[str, StoredTensor]) -> JoinedTensor:
        pieces = tuple((piece, stored[piece.key]) for piece in self._described[key])
        shape = self._shapes[key]
        for piece, tensor in pieces:
            if "float" not in getattr(DTYPES.get(tensor.dtype), "name", ""):
                raise CheckpointError(f"{tensor} is {tensor.dtype}. Give the weights as floats.")
            if tensor.shape != piece.shape_for(shape):
                raise CheckpointError(
                    f"{tensor} has shape {list(tensor.shape)}, but the model's `{key}` needs "
                    f"{list(piece.shape_for(shape))} of it. Give the weights of the same model."
                )
        first = pieces[0][1]
        return JoinedTensor(first.file, first.key, first.dtype, shape, 0, first.mark, pieces=pieces)
