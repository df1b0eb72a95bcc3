"""Folders of safetensors files as Hugging Face lays them out, read and written a piece at a time.

The library checks each file. It is not used for the data, since it maps or holds a whole file.
"""

import contextlib
import json
import math
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from passes.errors import CheckpointError
from transpiler.runtime.regions import Region

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
MARKS = {"paddle": "np", "torch": "pt"}  # the `format` in the metadata, for each layout
DTYPES: dict[str, np.dtype] = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "BOOL": np.dtype(bool),
    "C64": np.dtype("complex64"),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    "U8": np.dtype("uint8"),
    "U16": np.dtype(ml_dtypes.bfloat16),  # as Paddle has it
}
_ADAPTER = {"weights": "trainable"}
_PIECE = 1 << 20  # elements
_LONGEST_HEADER = 100_000_000  # by the format
_AGAIN = "Download or save the weights again."


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    key: str
    dtype: str  # the format's name for it
    shape: tuple[int, ...]
    start: int
    mark: str | None  # the `format` in its file's metadata
    is_adapter: bool = False  # its file has only the weights that train

    def __str__(self) -> str:
        return f"`{self.key}` in {self.file}"

    def in_files(self) -> list["StoredTensor"]:
        return [self]

    def mapped(self) -> np.ndarray:
        """Only what is looked at is read, and it stays in memory no longer than the array."""
        if not all(self.shape):
            return np.empty(self.shape, DTYPES[self.dtype])
        flat = np.memmap(self.file, DTYPES[self.dtype], "r", self.start, (math.prod(self.shape),))
        return np.asarray(flat).reshape(self.shape)

    def read_into(self, array: np.ndarray, region: Region) -> None:
        """It reads no rows that are outside the region."""
        inside = Region(tuple(cut for cut in region.cuts if cut[0]))  # each row
        row, dtype = self.shape[1:], DTYPES[self.dtype]
        rows, at = np.atleast_1d(array), 0
        with self.file.open("rb") as file:
            for start, stop in dict(region.cuts).get(0, [(0, len(rows))]):
                file.seek(self.start + start * math.prod(row) * dtype.itemsize)
                for piece in pieces(rows[at : at + stop - start]):
                    read = np.fromfile(file, dtype, len(piece) * math.prod(row))
                    piece[...] = inside.of(read.reshape(-1, *row))
                at += stop - start

    def checksum(self, dtype: np.dtype) -> int:
        """Of its values in that dtype."""
        total, size = 0, math.prod(self.shape)
        with self.file.open("rb") as file:
            file.seek(self.start)
            for start in range(0, size, _PIECE):
                piece = np.fromfile(file, DTYPES[self.dtype], min(_PIECE, size - start))
                total = zlib.crc32(piece.astype(dtype).tobytes(), total)
        return total


def differ(tensors: Mapping[str, StoredTensor], turned: Collection[str], dtype: str) -> bool:
    """Whether the keys of a tied weight have different values, in the model's dtype."""
    if len(tensors) < 2:
        return False
    if len({key in turned for key in tensors}) == 1:
        return len({each.checksum(np.dtype(dtype)) for each in tensors.values()}) > 1
    arrays = (each.mapped().T if key in turned else each.mapped() for key, each in tensors.items())
    return len({zlib.crc32(array.astype(dtype).tobytes()) for array in arrays}) > 1


def find_tensors(path: Path) -> dict[str, StoredTensor]:
    """Checks the index and the length of each file, and reads no tensor."""
    if path.is_dir():
        usual = [path / name for name in (SINGLE, INDEX) if (path / name).exists()]
        files = usual[:1] or sorted(path.glob("*.safetensors"))
        if len(files) != 1:
            raise CheckpointError(
                f"{path} has {len(files)} .safetensors files and no {INDEX}. Give one file, or a "
                "folder with one or with that index."
            )
        (path,) = files
    if not path.is_file():
        raise CheckpointError(f"There is no file or folder {path}. Check the path.")
    if path.suffix != ".json":
        return tensors_in(path)
    found, headers = {}, {}
    for key, name in read_index(path).items():
        if not (file := path.parent / name).is_file():
            raise CheckpointError(
                f"{file} is missing, and {path.name} puts `{key}` in it. {_AGAIN}"
            )
        if name not in headers:
            headers[name] = tensors_in(file, key)
        if key not in headers[name]:
            raise CheckpointError(f"{file} lacks `{key}`, which {path.name} puts in it. {_AGAIN}")
        found[key] = headers[name][key]
    return found


def read_index(path: Path) -> dict[str, str]:
    try:
        names = json.loads(path.read_bytes())["weight_map"]
        parts = {key: PurePosixPath(name) for key, name in names.items()}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise CheckpointError(f"{path} is not JSON with a weight_map. {_AGAIN}") from None
    for key, name in parts.items():  # by name alone: a hub's cache is made of links that lead out
        if name.is_absolute() or ".." in name.parts:
            raise CheckpointError(
                f"{path} puts `{key}` in {name}, which is outside its folder. Give an index that "
                "names only files beside it."
            )
    return dict(names)


def in_file_order(layout: Mapping[str, tuple[np.dtype, tuple[int, ...]]]) -> list[str]:
    return sorted(layout, key=lambda key: -layout[key][0].itemsize)  # which aligns them all


def write_tensors(
    file: BinaryIO,
    layout: Mapping[str, tuple[np.dtype, tuple[int, ...]]],
    read: Callable[[str], np.ndarray],
    format: str,
    is_adapter: bool = False,
) -> int:
    """`read` gives one array at a time, in any float type. Returns the bytes of data."""
    keys = in_file_order(layout)
    header: dict[str, Any] = {"__metadata__": {"format": MARKS[format]}}
    header["__metadata__"] |= _ADAPTER if is_adapter else {}
    end = 0
    for key in keys:
        dtype, shape = layout[key]
        start, end = end, end + math.prod(shape) * dtype.itemsize
        name = next(name for name, each in DTYPES.items() if each == dtype)
        header[key] = {"dtype": name, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for key in keys:
        file.writelines(_narrowed(key, p, layout[key][0]).tobytes() for p in pieces(read(key)))
    return end


def _narrowed(key: str, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        narrow = array.astype(dtype, copy=False)
    if narrow is not array and (np.isinf(narrow) & np.isfinite(array)).any():
        raise CheckpointError(f"`{key}` has values too large for {dtype}. Give a wider dtype.")
    return narrow


def pieces(array: np.ndarray) -> Iterator[np.ndarray]:
    """Views of consecutive rows."""
    rows = np.atleast_1d(array)
    step = max(_PIECE * len(rows) // max(rows.size, 1), 1)
    return (rows[start : start + step] for start in range(0, len(rows), step))


def tensors_in(file: Path, expected: str | None = None) -> dict[str, StoredTensor]:
    try:
        with safe_open(file, "numpy"):
            start, header, metadata = _header(file)
    except SafetensorError as error:
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
            start, header, _ = _header(file)
            left = file.stat().st_size - start
            ends = sorted((entry["data_offsets"][1], key) for key, entry in header.items())
            if cut := next((key for end, key in ends if end > left), None):
                raise CheckpointError(f"{file} is cut short, in `{cut}`. {_AGAIN}") from None
        holding = f", which should hold `{expected}`," if expected else ""
        raise CheckpointError(
            f"{file}{holding} is damaged, or is no safetensors file ({error}). {_AGAIN}"
        ) from None
    marks = metadata.get("format"), _ADAPTER.items() <= metadata.items()
    return {
        key: StoredTensor(
            file, key, it["dtype"], tuple(it["shape"]), start + it["data_offsets"][0], *marks
        )
        for key, it in header.items()
    }


def _header(path: Path) -> tuple[int, dict[str, Any], dict[str, str]]:
    """Where the data start, the entry of each tensor, and the metadata."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(length, _LONGEST_HEADER)))
    metadata = header.pop("__metadata__", None) or {}
    return 8 + length, header, metadata
