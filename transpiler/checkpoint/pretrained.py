"""`load_weights` and `save_weights`. On the CPU they work in the weights' own memory."""

import contextlib
import json
import os
import secrets
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from passes.errors import CheckpointError
from passes.ir import Type
from transpiler.bindings.arrays import array_dtype, typed
from transpiler.checkpoint import weight_files
from transpiler.checkpoint.folder import as_path, flush
from transpiler.checkpoint.holdings import holdings
from transpiler.checkpoint.keys import names_by_key
from transpiler.checkpoint.refusals import collective, some
from transpiler.checkpoint.weight_files import DTYPES, INDEX, SINGLE, StoredTensor
from transpiler.checkpoint.weights import masters_of
from transpiler.runtime.pipeline import Pipeline
from transpiler.runtime.reports import Report
from transpiler.runtime.tensor_parts import gathered
from transpiler.runtime.whole_steps import between_steps

Rename = Mapping[str, str] | Callable[[str], str | None]
_FLOATS = ("float16", "bfloat16", "float32", "float64")


@dataclass(frozen=True)
class LoadedKeys(Report):
    missing: list[str]  # the model's
    unexpected: list[str]  # the file's


def load_weights(
    target: Any,
    path: str | os.PathLike[str],
    *,
    layer: Any = None,
    strict: bool = True,
    format: str = "paddle",
    rename: Rename | None = None,
) -> LoadedKeys:
    """Reads a safetensors file, or a folder with one or with an index. Every rank calls it.

    `format="torch"` transposes the weights of Linear layers. `rename`, a dict or a function, gives
    the model's key for a file's.
    """
    with between_steps("load_weights"), collective("load_weights") as seen:
        pipeline, source = Pipeline.of(target, "load_weights"), as_path(path)
        pipeline.here.started_scope("load_weights")
        state, names = holdings(pipeline), _stored_names(pipeline, layer)
        turned = _transposed_keys(pipeline, layer, format)
        stored = _renamed(weight_files.find_tensors(source), rename)
        sources: dict[str, list[str]] = defaultdict(list)  # a tied weight has several keys
        for key in filter(stored.__contains__, names):
            _check_fit(stored[key], state[names[key]].type, key in turned)
            sources[names[key]].append(key)
        missing = [key for key, name in names.items() if name not in sources]
        unexpected = [tensor.key for key, tensor in stored.items() if key not in names]
        if missing and (strict or not sources):
            others = f" It has {some(unexpected)}, which the model lacks." if unexpected else ""
            raise CheckpointError(
                f"{source} lacks {some(missing)}.{others} Give this model's weights, map the keys "
                "with rename=, or load a part with strict=False."
            )

        def read(key: str, into: np.ndarray | None = None) -> np.ndarray:
            """This rank's part."""
            type = pipeline.here.types[names[key]]
            part = state[names[key]].parts_on(pipeline.here.rank)[0].region.part
            array = np.empty(type.shape, array_dtype(type.dtype)) if into is None else into
            if key in turned:
                stored[key].read_into(typed(array).T, part and (1 - part[0], part[1]))
            else:
                stored[key].read_into(typed(array), part)
            return array

        def differ(keys: list[str]) -> bool:
            if len({key in turned for key in keys}) > 1:
                return len({zlib.crc32(read(key).tobytes()) for key in keys}) > 1
            dtype = np.dtype(state[names[keys[0]]].type.dtype)
            return len({stored[key].checksum(dtype) for key in keys}) > 1

        own = {name: keys for name, keys in sources.items() if pipeline.here.holds(name)}
        for keys in own.values():
            if len(keys) > 1 and differ(keys):
                raise CheckpointError(
                    f"{' and '.join(str(stored[key]) for key in keys)} differ, but are one tied "
                    "weight in the model. Build the model untied, or drop one with rename=."
                )
        seen.own = zlib.crc32(
            repr([(k, t.key, t.shape, t.dtype) for k, t in stored.items()]).encode()
        )
    if len(set(seen.all)) > 1:
        raise CheckpointError(f"The ranks see different weights at {source}. Give all the same.")
    with collective("load_weights", advice="Some weights may have changed, so load them again."):
        here, was_torn = pipeline.here, pipeline.here.is_torn
        here.tear()
        for name, keys in own.items():
            memory = here.memory(name)
            share = {name: read(keys[0], memory)}
            share |= masters_of(share, state, here.rank)
            here.write(share, filled=[] if memory is None else [name])
            del share  # before the next is read
        here.is_torn = was_torn
    return LoadedKeys(missing, unexpected)


def save_weights(
    target: Any,
    folder: str | os.PathLike[str],
    *,
    layer: Any = None,
    format: str = "paddle",
    dtype: Any = None,
) -> None:
    """Writes a safetensors file for each pipeline rank, and their index. Every rank calls it.

    The folder's earlier weights stay whole until the index replaces them. `dtype` is for floats.
    """
    with between_steps("save_weights"), collective("save_weights") as plans:
        pipeline, path = Pipeline.of(target, "save_weights"), as_path(folder)
        here, program = pipeline.here, pipeline.program
        here.started_scope("save_weights")
        turned, float_type = _transposed_keys(pipeline, layer, format), _float_type(dtype)
        # As in Hugging Face's folders, a tied weight goes under its first key.
        first_keys = {name: key for key, name in reversed(_stored_names(pipeline, layer).items())}
        names = {key: name for name, key in reversed(first_keys.items())}
        writers = sorted({program.holders[name][0] for name in names.values()})
        path.mkdir(parents=True, exist_ok=True)
        plans.own = _file_names(path, len(writers))
    files = dict(zip(writers, plans.all[0]))
    weight_map = {key: files[program.holders[name][0]] for key, name in names.items()}
    our_file = files.get(here.at.pipeline) if here.at.data == 0 else None
    own_file = None if here.at.tensor else our_file  # the others only give it their parts
    pending = [key for key, file in weight_map.items() if file == our_file]

    def layout(key: str) -> tuple[np.dtype, tuple[int, ...]]:
        type = program.types[names[key]]
        kept = float_type if float_type and type.dtype in _FLOATS else type.dtype
        return np.dtype(kept), type.shape[::-1] if key in turned else type.shape

    def read(key: str) -> np.ndarray:
        pending.remove(key)
        memory, name = here.memory(names[key]), names[key]
        array = here.read(name) if memory is None else memory
        if name in program.splits:
            array = gathered({name: array}, program.splits, here.tensor_ring, "save_weights")[name]
        return typed(array).T if key in turned else typed(array)

    advice = "Check the folder's free space and permissions."
    try:
        with collective("save_weights", advice=advice) as sizes:
            own = {key: layout(key) for key in pending}
            metadata = {"format": "pt" if format == "torch" else "np"}
            try:
                sizes.own = own_file and weight_files.write_tensors(
                    path / own_file, own, read, metadata
                )
            finally:  # even after a failure, the ring's ranks must all gather the same tensors
                for key in weight_files.in_file_order(own):
                    if key in pending and names[key] in program.splits:
                        read(key)
    except CheckpointError:
        if own_file:
            (path / own_file).unlink(missing_ok=True)
        raise
    with collective("save_weights", advice=advice):
        if here.rank == 0:
            _write_index(path, weight_map, sum(filter(None, sizes.all)))


def _stored_names(pipeline: Pipeline, layer: Any) -> dict[str, str]:
    types = pipeline.program.types
    return {key: name for key, name in names_by_key(pipeline, layer).items() if types[name].size}


def _transposed_keys(pipeline: Pipeline, layer: Any, format: str) -> set[str]:
    if format not in ("paddle", "torch"):
        raise CheckpointError(f'format is {format!r}, but must be "paddle" or "torch".')
    if format == "paddle":
        return set()
    if (layer := pipeline.layer if layer is None else layer) is None:
        raise CheckpointError('format="torch" needs layer=, to tell which weights are of Linears.')
    sublayers = layer.named_sublayers(include_self=True, remove_duplicate=False)
    paths = (path for path, each in sublayers if isinstance(each, paddle.nn.Linear))
    return {f"{path}.weight".lstrip(".") for path in paths}


def _renamed(stored: dict[str, StoredTensor], rename: Rename | None) -> dict[str, StoredTensor]:
    found: dict[str, StoredTensor] = {}
    for key, tensor in stored.items():
        new = rename(key) if callable(rename) else (rename or {}).get(key, key)
        if new in found:
            raise CheckpointError(f"rename maps both {found[new]} and {tensor} to `{new}`.")
        if new is not None:
            found[new] = tensor
    return found


def _check_fit(tensor: StoredTensor, type: Type, is_turned: bool) -> None:
    needed = type.shape[::-1] if is_turned else type.shape
    if tensor.shape != needed:
        way_out = "Give the weights of the same model."
        if tensor.shape == needed[::-1]:
            way_out = 'It is transposed: check format=, which is "torch" for PyTorch\'s files.'
        raise CheckpointError(
            f"{tensor} has shape {list(tensor.shape)}, but the model needs {list(needed)}. "
            + way_out
        )
    if tensor.dtype not in DTYPES or ("float" in DTYPES[tensor.dtype].name) != (
        "float" in type.dtype
    ):
        raise CheckpointError(
            f"{tensor} is {tensor.dtype}, but the model needs {type.dtype}. Convert it first."
        )


def _float_type(dtype: Any) -> str | None:
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("paddle.")
    if dtype is not None and name not in _FLOATS:
        raise CheckpointError(f"dtype is {dtype!r}, but must be one of {', '.join(_FLOATS)}.")
    return None if dtype is None else name


def _file_names(folder: Path, count: int) -> list[str]:
    """Hugging Face's names, with a mark if an earlier save has those."""
    names = [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]
    if any(os.path.lexists(folder / name) for name in names):
        mark = secrets.token_hex(4)
        return [name.replace("model-", f"model-{mark}-") for name in names]
    return names


def _write_index(folder: Path, weight_map: dict[str, str], size: int) -> None:
    if unseen := sorted(name for name in set(weight_map.values()) if not (folder / name).is_file()):
        raise CheckpointError(
            f"Rank 0 does not see {folder / unseen[0]}, which another rank wrote. Give every rank "
            "the same folder, on a file system that they share."
        )
    replaced = {SINGLE}  # readers would prefer it to the index
    with contextlib.suppress(CheckpointError, FileNotFoundError):
        names = weight_files.read_index(folder / INDEX).values()
        replaced.update(name for name in names if name.endswith(".safetensors"))
    unfinished = folder / f".{INDEX}.unfinished"
    index = {"metadata": {"total_size": size}, "weight_map": weight_map}
    unfinished.write_text(json.dumps(index, indent=2) + "\n")
    flush(unfinished)
    os.replace(unfinished, folder / INDEX)
    flush(folder)
    for name in replaced - set(weight_map.values()):
        (folder / name).unlink(missing_ok=True)
