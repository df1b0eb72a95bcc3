"""`load_weights` and `save_weights`. On the CPU they work in the weights' own memory."""

import contextlib
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from passes.errors import CheckpointError, TranspileWarning
from passes.ir import Type
from transpiler import files
from transpiler.bindings.arrays import array_dtype, typed
from transpiler.checkpoint import overwriting, weight_files, weight_folder
from transpiler.checkpoint.borrowing import borrowed
from transpiler.checkpoint.folder import as_path
from transpiler.checkpoint.holdings import holdings
from transpiler.checkpoint.keys import names_by_key
from transpiler.checkpoint.layouts import format_of, linear_keys, transposed_keys
from transpiler.checkpoint.quantised import refuse_quantised
from transpiler.checkpoint.refusals import collective, some
from transpiler.checkpoint.replaced_weights import replaced_weights
from transpiler.checkpoint.same_files import refuse_different
from transpiler.checkpoint.weight_files import DTYPES, StoredTensor, differ
from transpiler.checkpoint.weights import masters_of
from transpiler.runtime.pipeline import Pipeline
from transpiler.runtime.reports import Report
from transpiler.runtime.whole_steps import between_steps

Rename = Mapping[str, str] | Callable[[str], str | None]
_FLOATS = ("float16", "bfloat16", "float32", "float64")
_ADVICE = "Check the folder's free space and permissions."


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
    format: str | None = None,
    rename: Rename | None = None,
) -> LoadedKeys:
    """Reads a safetensors file, or a folder with one or with an index. Every rank calls it.

    `format="torch"` transposes the weights of Linear layers. Unset, the file's metadata decides.
    `rename`, a dict or a function, gives the model's key for a file's.
    """
    with between_steps("load_weights"), borrowed(target, "load_weights", layer) as lent:
        return _load_weights(lent, path, layer, strict, format, rename)


def _load_weights(
    target: Any, path: Any, layer: Any, strict: bool, format: str | None, rename: Rename | None
) -> LoadedKeys:
    with collective("load_weights"):
        pipeline, source = Pipeline.of(target, "load_weights"), as_path(path)
        pipeline.here.started_scope("load_weights")
        state, names = holdings(pipeline), _stored_names(pipeline, layer)
        found, model = weight_files.find_tensors(source), _model(pipeline, layer)
        stored = _renamed(found, rename)
        refuse_quantised(found, stored, names)
        used = {key: stored[key] for key in names if key in stored}
        turned = transposed_keys(model, format_of(used, model, format))
        sources: dict[str, list[str]] = defaultdict(list)  # a tied weight has several keys
        for key in used:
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
            region = state[names[key]].parts_on(pipeline.here.rank)[0].region
            array = np.empty(type.shape, array_dtype(type.dtype)) if into is None else into
            if key in turned:
                stored[key].read_into(typed(array).T, region.transposed())
            else:
                stored[key].read_into(typed(array), region)
            return array

        own = {name: keys for name, keys in sources.items() if pipeline.here.holds(name)}
        for name, keys in own.items():
            if differ({key: used[key] for key in keys}, turned, state[name].type.dtype):
                raise CheckpointError(
                    f"{' and '.join(str(stored[key]) for key in keys)} differ, but are one tied "
                    "weight in the model. Build the model untied, or drop one with rename=."
                )
    common = {key: each for key, each in used.items() if not state[names[key]].distributed}
    refuse_different(common, source, pipeline.here.rank, sorted(turned.intersection(used)))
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
    pipeline.loaded_files.update(file.resolve() for file in {each.file for each in used.values()})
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
    with between_steps("save_weights"), contextlib.ExitStack() as held:
        target = held.enter_context(borrowed(target, "save_weights", layer))
        writing = held.enter_context(contextlib.ExitStack())
        with collective("save_weights", advice=_ADVICE) as plans:
            pipeline, path = Pipeline.of(target, "save_weights"), as_path(folder)
            here, program = pipeline.here, pipeline.program
            here.started_scope("save_weights")
            model = _model(pipeline, layer)
            turned = transposed_keys(model, format)
            float_type, all_names = _float_type(dtype), _stored_names(pipeline, layer)
            # As in Hugging Face's folders, a tied weight goes under its first key.
            first_keys = {name: key for key, name in reversed(all_names.items())}
            names = {key: name for name, key in reversed(first_keys.items())}
            writers = sorted({program.holders[name][0] for name in names.values()})
            replaced, old = replaced_weights(path, pipeline, all_names, linear_keys(model))
            if here.rank == 0:
                plans.own = writing.enter_context(weight_folder.new_files(path, len(writers)))
        file_names = dict(zip(writers, plans.all[0]))
        weight_map = {key: file_names[program.holders[name][0]] for key, name in names.items()}
        our_file = file_names.get(here.at.pipeline) if here.at.data == 0 else None
        own_file = None if here.at.tensor else our_file  # the others only give it their parts
        pending = dict.fromkeys(key for key, file in weight_map.items() if file == our_file)
        spoilt: list[str] = []
        diverged: list[str] = []

        def layout(key: str) -> tuple[np.dtype, tuple[int, ...]]:
            type = program.types[names[key]]
            kept = float_type if float_type and type.dtype in _FLOATS else type.dtype
            return np.dtype(kept), type.shape[::-1] if key in turned else type.shape

        def read(key: str) -> np.ndarray:
            del pending[key]
            memory, name = here.memory(names[key]), names[key]
            array = here.read(name) if memory is None else memory
            if (sharding := program.sharding_of(name)).is_sharded:
                array = here.gathered(array, sharding, program.types[name], "save_weights")
            if any(overwriting.is_worse(array, each) for each in old[name]):
                spoilt.append(key)
            elif not old[name] and overwriting.not_finite(array)[0]:
                diverged.append(key)
            return typed(array).T if key in turned else typed(array)

        size = 0
        try:
            with collective("save_weights", advice=_ADVICE) as written:
                own = {key: layout(key) for key in pending}
                try:
                    if own_file:
                        with files.created(path / own_file, replaced) as file:
                            size = weight_files.write_tensors(file, own, read, format)
                finally:  # even after a failure, the ring's ranks must all gather the same tensors
                    for key in weight_files.in_file_order(own):
                        if key in pending and program.sharding_of(names[key]).is_sharded:
                            read(key)
                written.own = size, spoilt, diverged
            sizes, spoilt_keys, diverged_keys = zip(*written.all)
            if any(spoilt_keys):
                raise overwriting.not_replaced(path, sorted(set().union(*spoilt_keys)))
        except CheckpointError:
            if own_file and size:  # which rank 0 cannot delete if it does not see it
                (path / own_file).unlink(missing_ok=True)
            raise
        with collective("save_weights", advice=_ADVICE), writing:
            if here.rank == 0:
                weight_folder.commit(path, weight_map, sum(sizes))
    if any(diverged_keys):
        message = f"The weights in {path} have NaN in {some(sorted(set().union(*diverged_keys)))}."
        warnings.warn(message, TranspileWarning, stacklevel=2)


def _model(pipeline: Pipeline, layer: Any) -> Any:
    return pipeline.layer if layer is None else layer


def _stored_names(pipeline: Pipeline, layer: Any) -> dict[str, str]:
    types = pipeline.program.types
    return {key: name for key, name in names_by_key(pipeline, layer).items() if types[name].size}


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
    is_float = "float" in type.dtype
    if tensor.dtype not in DTYPES or ("float" in DTYPES[tensor.dtype].name) != is_float:
        way_out = "If it is quantised, give the weights as floats." if is_float else "Convert it."
        raise CheckpointError(
            f"{tensor} is {tensor.dtype}, but the model needs {type.dtype}. {way_out}"
        )
    needed = type.shape[::-1] if is_turned else type.shape
    if tensor.shape != needed:
        way_out = "Give the weights of the same model."
        if tensor.shape == needed[::-1]:
            way_out = (
                'It is transposed: give format="torch" for a file whose Linear weights are '
                '[out, in], as PyTorch\'s are, or format="paddle" for [in, out].'
            )
        raise CheckpointError(
            f"{tensor} has shape {list(tensor.shape)}, but the model needs {list(needed)}. "
            + way_out
        )


def _float_type(dtype: Any) -> str | None:
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("paddle.")
    if dtype is not None and name not in _FLOATS:
        raise CheckpointError(f"dtype is {dtype!r}, but must be one of {', '.join(_FLOATS)}.")
    return None if dtype is None else name
