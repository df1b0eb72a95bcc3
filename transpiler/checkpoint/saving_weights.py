"""`save_weights`. On the CPU it writes from the weights' own memory."""

import contextlib
import os
import warnings
from typing import Any

import numpy as np

from passes import progress
from passes.errors import CheckpointError, TranspileWarning
from transpiler import files
from transpiler.bindings.arrays import typed
from transpiler.checkpoint import overwriting, weight_files, weight_folder
from transpiler.checkpoint.borrowing import borrowed
from transpiler.checkpoint.companions import own_config, refuse_other_config, write_companions
from transpiler.checkpoint.folder import as_path
from transpiler.checkpoint.folder_keys import FolderKeys
from transpiler.checkpoint.pretrained import model_of, stored_names, trained_names
from transpiler.checkpoint.refusals import collective, some
from transpiler.checkpoint.replaced_weights import replaced_weights
from transpiler.runtime.pipeline import Pipeline
from transpiler.runtime.whole_steps import between_steps

_FLOATS = ("float16", "bfloat16", "float32", "float64")
_ADVICE = "Check the folder's free space and permissions."


def save_weights(
    target: Any,
    folder: str | os.PathLike[str],
    *,
    layer: Any = None,
    format: str = "paddle",
    dtype: Any = None,
    trainable_only: bool = False,
) -> None:
    """Writes a safetensors file for each pipeline rank, and their index. Every rank calls it.

    The folder's earlier weights stay whole until the index replaces them. `dtype` is for floats.
    `format="torch"` makes a folder for `transformers`, and `trainable_only` an adapter.
    """
    with between_steps("save_weights"), contextlib.ExitStack() as held:
        target = held.enter_context(borrowed(target, "save_weights", layer))
        writing = held.enter_context(contextlib.ExitStack())
        with collective("save_weights", advice=_ADVICE) as plans:
            pipeline, path = Pipeline.of(target, "save_weights"), as_path(folder)
            here, program = pipeline.here, pipeline.program
            here.started_scope("save_weights")
            model = model_of(pipeline, layer)
            float_type, all_names = _float_type(dtype), stored_names(pipeline, layer)
            # As in Hugging Face's folders, a tied weight goes under its first key.
            first_keys = {name: key for key, name in reversed(all_names.items())}
            saved = trained_names(pipeline, model, all_names) if trainable_only else first_keys
            if not saved and trainable_only:
                raise CheckpointError("All weights are frozen, so there is no adapter to save.")
            shapes = {key: program.types[name].shape for key, name in all_names.items()}
            in_folder = FolderKeys(model, shapes, format)
            kept = [(name, key) for name, key in reversed(first_keys.items()) if name in saved]
            pieces = {x.key: x for _, key in kept for x in in_folder.pieces_of(key)}
            names = {x.key: name for name, key in kept for x in in_folder.pieces_of(key)}
            writers = sorted({program.holders[name][0] for name in names.values()})
            replaced, old = replaced_weights(path, pipeline, all_names, model, saved)
            if is_for_transformers := format == "torch" and not trainable_only:
                beside = pipeline.companions.get(model) or own_config(model)
                refuse_other_config(path, beside)
            if here.rank == 0:
                plans.own = writing.enter_context(weight_folder.new_files(path, len(writers)))
        file_names = dict(zip(writers, plans.all[0]))
        weight_map = {key: file_names[program.holders[name][0]] for key, name in names.items()}
        our_file = file_names.get(here.at.pipeline) if 0 in pipeline.with_weights else None
        is_writer = here.rank == here.leader and not here.at.data  # the others give it their parts
        own_file = our_file if is_writer else None
        pending = dict.fromkeys(key for key, file in weight_map.items() if file == our_file)
        spoilt: list[str] = []
        diverged: list[str] = []
        latest: dict[str, np.ndarray] = {}  # the pieces of a fused tensor follow one another

        def layout(key: str) -> tuple[np.dtype, tuple[int, ...]]:
            type = program.types[names[key]]
            kept = float_type if float_type and type.dtype in _FLOATS else type.dtype
            return np.dtype(kept), pieces[key].shape_for(type.shape)

        def whole(name: str) -> np.ndarray:
            memory, key = here.memory(name), first_keys[name]
            array = here.read(name) if memory is None and here.holds(name) else memory
            if (sharding := program.sharding_of(name)).spread_over or array is None:
                array = here.gathered(array, sharding, program.types[name], "save_weights")
            if any(overwriting.is_worse(array, each) for each in old[name]):
                spoilt.append(key)
            elif not old[name] and overwriting.not_finite(array)[0]:
                diverged.append(key)
            return typed(array)

        def read(key: str) -> np.ndarray:
            del pending[key]
            progress.at(key)
            if (name := names[key]) not in latest:
                latest.clear()
                latest[name] = whole(name)
            array = pieces[key].region.of(latest[name])
            return array.T if pieces[key].is_turned else array

        size = 0
        try:
            with collective("save_weights", advice=_ADVICE) as written:
                own = {key: layout(key) for key in pending}
                try:
                    if own_file:
                        with files.created(path / own_file, replaced) as file:
                            size = weight_files.write_tensors(
                                file, own, read, format, trainable_only
                            )
                finally:  # even after a failure, the ring's ranks must all gather the same tensors
                    for key in weight_files.in_file_order(own):
                        if key in pending and program.sharding_of(names[key]).spread_over:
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
                if is_for_transformers:
                    largest = max(names, key=lambda key: program.types[names[key]].size)
                    write_companions(path, beside, layout(largest)[0].name)
    if any(diverged_keys):
        message = f"The weights in {path} have NaN in {some(sorted(set().union(*diverged_keys)))}."
        warnings.warn(message, TranspileWarning, stacklevel=2)


def _float_type(dtype: Any) -> str | None:
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("paddle.")
    if dtype is not None and name not in _FLOATS:
        raise CheckpointError(f"dtype is {dtype!r}, but must be one of {', '.join(_FLOATS)}.")
    return None if dtype is None else name
