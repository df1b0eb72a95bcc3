"""The manifest: what a checkpoint holds, and where. docs/checkpoints.md describes the format."""

import hashlib
import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from passes.errors import CheckpointError
from passes.ir import Type
from passes.mesh import Mesh
from passes.sharding import Ranges
from transpiler.runtime.regions import Region

NAME = "manifest.json"
FORMAT = "paddle-pipeline-transpiler checkpoint"
VERSION = 2  # which adds tensor ranks and parts. Without those it is still written as 1.
SAVE_FOLDER = re.compile(r"save-[0-9a-f]{16}")
NOTE_FILE = re.compile(r"rank-\d+\.written")
TENSOR_FILE = re.compile(r"rank-\d+-\d+\.safetensors")


class UnreadableError(CheckpointError):
    """The checkpoint may be whole, but this process cannot read it."""


def note_name(rank: int) -> str:
    """By which a rank tells the first that it has written its files in the background."""
    return f"rank-{rank}.written"


def file_name(rank: int, number: int) -> str:
    return f"rank-{rank}-{number}.safetensors"


@dataclass(frozen=True)
class File:
    bytes: int
    sha256: str


@dataclass(frozen=True)
class Piece:
    """A tensor in a file, under the key of its entry."""

    file: str
    replica: int | None = None  # None if all replicas have the same
    rows: tuple[int, int] | None = None  # a start and a stop on dim 0
    part: tuple[int, Ranges] | None = None  # a dim, and the ranges along it

    @staticmethod
    def of(file: str, replica: int | None, region: Region) -> "Piece":
        cuts = dict(region.cuts)
        rows = cuts.pop(0)[0] if len(cuts.get(0, ())) == 1 else None
        (part,) = cuts.items() or [None]
        return Piece(file, replica, rows, part)

    @property
    def region(self) -> Region:
        cuts = [self.rows and (0, (self.rows,)), self.part]
        return Region(tuple(filter(None, cuts)))


@dataclass(frozen=True)
class Entry:
    kind: str
    dtype: str
    shape: tuple[int, ...]
    distributed: bool
    pieces: tuple[Piece, ...]

    @property
    def type(self) -> Type:
        return Type(self.dtype, self.shape)


@dataclass(frozen=True)
class Manifest:
    step: int
    extra: Any
    ranks: int  # in one pipeline
    replicas: int
    merge_steps: int
    folder: str
    files: dict[str, File]
    tensors: dict[str, Entry]
    tensor_ranks: int = 1

    @property
    def mesh(self) -> Mesh:
        return Mesh(data=self.replicas, pipeline=self.ranks, tensor=self.tensor_ranks)

    def text(self) -> str:
        content: dict[str, Any] = {"format": FORMAT, "version": VERSION, **asdict(self)}
        pieces = [each for entry in content["tensors"].values() for each in entry["pieces"]]
        if self.tensor_ranks == 1 and not any(piece["part"] for piece in pieces):
            del content["tensor_ranks"]
            content["version"] = 1
            for piece in pieces:
                del piece["part"]
        return json.dumps({**content, "sha256": _digest(content)}, indent=1) + "\n"


def read_manifest(directory: Path) -> Manifest | None:
    """None if the folder has no checkpoint. Anything else that cannot be trusted is refused."""
    path = directory / NAME
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except NotADirectoryError:
        raise CheckpointError(
            f"{directory} is not a folder. Give the folder that save_checkpoint wrote."
        ) from None
    except OSError as error:
        raise UnreadableError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"it is not whole JSON ({error})") from None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise CheckpointError(
            f"{path} was not written by save_checkpoint. Give a checkpoint's folder, or load "
            "other weights with set_state_dict."
        )
    version = content.get("version")
    if isinstance(version, int) and version > VERSION:
        raise UnreadableError(
            f"{path} has format version {version}, which is newer than the version {VERSION} that "
            "this release reads. Upgrade paddle-pipeline-transpiler."
        )
    if content.pop("sha256", None) != _digest(content) or version not in range(1, VERSION + 1):
        raise damaged(path, "its checksum does not match, so it was altered after the save")
    try:
        return _parse(content)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise damaged(path, f"it does not follow the format ({error!r})") from None


def damaged(path: Path, why: str) -> CheckpointError:
    return CheckpointError(
        f"{path} is damaged: {why}. Copy the checkpoint again, or use an earlier one."
    )


def no_checkpoint(directory: Path, way_out: str) -> CheckpointError:
    return CheckpointError(f"There is no checkpoint in {directory}: it has no {NAME}. {way_out}")


def _digest(content: dict[str, Any]) -> str:
    """Of the content rather than the bytes, so that line endings and indentation may change."""
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def _parse(content: dict[str, Any]) -> Manifest:
    files = {name: File(**file) for name, file in content["files"].items()}
    if not SAVE_FOLDER.fullmatch(content["folder"]) or not all(map(TENSOR_FILE.fullmatch, files)):
        raise ValueError("a file lies outside the checkpoint")
    tensors = {}
    for key, entry in content["tensors"].items():
        pieces = tuple(map(_piece, entry["pieces"]))
        if not pieces or any(piece.file not in files for piece in pieces):
            raise ValueError(f"{key} is in none of the files")
        tensors[key] = Entry(**{**entry, "shape": tuple(entry["shape"]), "pieces": pieces})
    least = {"step": 0, "ranks": 1, "replicas": 1, "merge_steps": 1, "tensor_ranks": 1}
    content = {"tensor_ranks": 1, **content}
    for name, bound in least.items():
        if not isinstance(content[name], int) or content[name] < bound:
            raise ValueError(f"{name} is {content[name]}")
    plain = {name: content[name] for name in (*least, "extra", "folder")}
    return Manifest(**plain, files=files, tensors=tensors)


def _piece(given: dict[str, Any]) -> Piece:
    rows, part = given["rows"], given.get("part")
    part = part and (part[0], tuple(map(tuple, part[1])))
    return Piece(given["file"], given["replica"], rows and tuple(rows), part)
