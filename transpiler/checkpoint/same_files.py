"""Checks that the ranks read the same weights, also where each host has its own copy."""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from passes.errors import CheckpointError
from transpiler.checkpoint.refusals import collective
from transpiler.checkpoint.weight_files import DTYPES, StoredTensor

_WAY_OUT = "Give all ranks the same files and arguments."


def refuse_different(
    tensors: Mapping[str, StoredTensor], source: Path, rank: int, how: Any
) -> None:
    """Every rank calls it, with the tensors that the whole model takes, and `how` it takes them.

    Ranks that have the very same files read nothing here. Else each copy is read once, in turns.
    """
    with collective("load_weights") as seen:
        listed = [(key, each.dtype, each.shape) for key, each in tensors.items()]
        stats = {file: file.stat() for file in {each.file for each in tensors.values()}}
        identity = {
            f: (s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for f, s in stats.items()
        }
        places = [(identity[each.file], each.start) for each in tensors.values()]
        seen.own = str(source), _digest((listed, how)), _digest(places)
    sources, listings, copies = zip(*seen.all)

    def different(one: int, other: int, detail: str) -> CheckpointError:
        return CheckpointError(
            f"The ranks see different weights: {sources[one]} on rank {one} and {sources[other]} "
            f"on rank {other} differ in {detail}. {_WAY_OUT}"
        )

    for other, listing in enumerate(listings):
        if listing != listings[0]:
            raise different(0, other, "their keys, shapes, types or layout")
    if len(set(copies)) == 1:
        return
    with collective("load_weights") as sums:
        sharers = [each for each, copy in enumerate(copies) if copy == copies[rank]]
        own = list(tensors.items())[sharers.index(rank) :: len(sharers)]
        sums.own = {key: tensor.checksum(DTYPES[tensor.dtype]) for key, tensor in own}
    first: dict[str, int] = {}
    for other, checksums in enumerate(sums.all):
        for key, checksum in checksums.items():
            if sums.all[one := first.setdefault(key, other)][key] != checksum:
                raise different(one, other, f"`{key}`")


def _digest(content: object) -> int:
    return zlib.crc32(repr(content).encode())
