"""`load_weights`. On the CPU it works in the weights' own memory."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from passes import progress
from passes.errors import CheckpointError
from passes.ir import Type
from transpiler.bindings.arrays import array_dtype, typed
from transpiler.checkpoint import weight_files
from transpiler.checkpoint.borrowing import borrowed
from transpiler.checkpoint.companions import companions_in
from transpiler.checkpoint.folder import as_path
from transpiler.checkpoint.folder_keys import FolderKeys
from transpiler.checkpoint.holdings import holdings, statistics
from transpiler.checkpoint.keys import names_by_key
from transpiler.checkpoint.layouts import format_of
from transpiler.checkpoint.quantised import refuse_quantised
from transpiler.checkpoint.refusals import collective, some
from transpiler.checkpoint.same_files import refuse_different
from transpiler.checkpoint.weight_files import DTYPES, StoredTensor, differ
from transpiler.checkpoint.weights import masters_of
from transpiler.runtime.pipeline import Pipeline
from transpiler.runtime.reports import Report
from transpiler.runtime.whole_steps import between_steps

Rename = Mapping[str, str] | Callable[[str], str | None]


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
    It also joins what the model describes as fused. `rename`, a dict or a function, changes
    the file's keys first.
    """
    with between_steps("load_weights"), borrowed(target, "load_weights", layer) as lent:
        return _load_weights(lent, path, layer, strict, format, rename)


def _load_weights(
    target: Any, path: Any, layer: Any, strict: bool, format: str | None, rename: Rename | None
) -> LoadedKeys:
    with collective("load_weights"):
        pipeline, source = Pipeline.of(target, "load_weights"), as_path(path)
        pipeline.here.started_scope("load_weights")
        state, names = holdings(pipeline), stored_names(pipeline, layer)
        found, model = weight_files.find_tensors(source), model_of(pipeline, layer)
        stored = _renamed(found, rename)
        shapes = {key: state[name].type.shape for key, name in names.items()}
        layout = format_of({k: stored[k] for k in names if k in stored} or stored, model, format)
        stored, turned = FolderKeys(model, shapes, layout).joined(stored)
        used = {key: stored[key] for key in names if key in stored}
        refuse_quantised(found, stored, {*names, *(x.key for x in _in_files(used))})
        sources: dict[str, list[str]] = defaultdict(list)  # a tied weight has several keys
        for key in used:
            _check_fit(stored[key], state[names[key]].type, key in turned)
            sources[names[key]].append(key)
        is_adapter = bool(used) and all(each.is_adapter for each in used.values())
        wanted = trained_names(pipeline, model, names) if is_adapter else set(names.values())
        missing = [key for key, name in names.items() if name in wanted and name not in sources]
        unexpected = [tensor.key for key, tensor in stored.items() if key not in names]
        if missing and (strict or not sources):
            others = f" It has {some(unexpected)}, which the model lacks." if unexpected else ""
            raise CheckpointError(
                f"{source} lacks {some(missing)}.{others} Give this model's weights, map the keys "
                "with rename=, or load a part with strict=False."
            )

        whole_folder = source if source.is_dir() else source.parent
        beside = {} if missing or is_adapter else companions_in(whole_folder)

        def read(key: str, into: np.ndarray | None = None) -> np.ndarray:
            """This rank's part."""
            progress.at(key)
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
    refuse_different(
        {x.key: x for x in _in_files(common)},
        source,
        pipeline.here.rank,
        sorted(turned.intersection(used)),
    )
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
    pipeline.loaded_files.update(file.resolve() for file in {each.file for each in _in_files(used)})
    if beside:
        pipeline.companions[model] = beside
    return LoadedKeys(missing, unexpected)


def model_of(pipeline: Pipeline, layer: Any) -> Any:
    return pipeline.layer if layer is None else layer


def stored_names(pipeline: Pipeline, layer: Any) -> dict[str, str]:
    types = pipeline.program.types
    return {key: name for key, name in names_by_key(pipeline, layer).items() if types[name].size}


def trained_names(pipeline: Pipeline, model: Any, names: Mapping[str, str]) -> set[str]:
    """An adapter: the parameters that are not frozen, and the buffers that training changes."""
    if model is None:
        trained = set(pipeline.program.gradients)
    else:
        tensors = model.state_dict()
        trained = {name for key, name in names.items() if not tensors[key].stop_gradient}
    return trained.union(statistics(pipeline)).intersection(names.values())


def _in_files(tensors: Mapping[str, StoredTensor]) -> list[StoredTensor]:
    return [part for each in tensors.values() for part in each.in_files()]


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
