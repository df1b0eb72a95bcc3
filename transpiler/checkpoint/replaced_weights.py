"""What `save_weights` would delete from a folder, and whether the model can give all of it back."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from passes.errors import CheckpointError
from transpiler import files
from transpiler.checkpoint import overwriting, weight_folder
from transpiler.checkpoint.folder_keys import FolderKeys
from transpiler.checkpoint.layouts import linear_keys
from transpiler.checkpoint.refusals import some
from transpiler.checkpoint.weight_files import INDEX, StoredTensor, differ, tensors_in
from transpiler.runtime.pipeline import Pipeline


def replaced_weights(
    folder: Path, pipeline: Pipeline, names: Mapping[str, str], model: Any, saved: Collection[str]
) -> tuple[list[Path], dict[str, list[StoredTensor]]]:
    """The old files, and their tensors by name. `names` goes by the model's keys.

    `saved` has the names that the save is to write.
    """
    program, old, linear = pipeline.program, defaultdict(list), linear_keys(model)
    shapes = {key: program.types[name].shape for key, name in names.items()}
    with overwriting.examining(folder):
        paths = filter(Path.exists, weight_folder.replaced_files(folder))
        found = {path: tensors_in(path) for path in paths}
        by_file = list(found.values())
        if model is not None and any(each.keys() - names.keys() for each in by_file):
            merged = {key: tensor for each in by_file for key, tensor in each.items()}
            joined, turned = FolderKeys(model, shapes, "torch").joined(merged)
            by_file, linear = [joined], linear | turned
    for key, tensor in (pair for each in by_file for pair in each.items()):
        overwriting.refuse_lost_tensors(tensor.file, {key: tensor.shape}, shapes, linear)
        if key in names:
            old[names[key]].append(tensor)
    if frozen := [key for key, name in names.items() if name in old and name not in saved]:
        raise CheckpointError(
            f"{folder} has {some(frozen)}, which an adapter leaves out, and a save would delete. "
            "Save the adapter to a folder of its own."
        )
    # Files with only a part of a model's weights are its own if it has loaded them.
    if old and pipeline.loaded_files.isdisjoint(path.resolve() for path in found):
        parameters = (key for key in names if program.state[names[key]].kind == "parameter")
        lacking = [key for key in parameters if names[key] in saved and names[key] not in old]
        overwriting.refuse_other_model(folder, lacking)
    for name in filter(pipeline.here.holds, old):
        tied, dtype = {tensor.key: tensor for tensor in old[name]}, program.types[name].dtype
        if differ(tied, (), dtype) and differ(tied, linear, dtype):
            raise CheckpointError(
                f"{' and '.join(map(str, tied.values()))} differ, but are one tied weight in the "
                f"model, so a save would lose one. {overwriting.ELSEWHERE}"
            )
    if found and pipeline.here.is_torn:
        raise CheckpointError(
            "A step or a load was cut short after it had changed some of the weights, so those in "
            f"{folder} were not replaced. Save to a new folder to keep them as they are."
        )
    try:
        for path in (*found, folder / INDEX):
            files.check_replaceable(path)
    except PermissionError as error:
        raise CheckpointError(
            f"Cannot replace {error.filename}: {error.strerror}. Save to another folder."
        ) from None
    return list(found), old
