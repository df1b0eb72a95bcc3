"""What `save_weights` would delete from a folder, and whether the model can give all of it back."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

from passes.errors import CheckpointError
from transpiler import files
from transpiler.checkpoint import overwriting, weight_folder
from transpiler.checkpoint.weight_files import INDEX, StoredTensor, differ, tensors_in
from transpiler.runtime.pipeline import Pipeline


def replaced_weights(
    folder: Path, pipeline: Pipeline, names: Mapping[str, str], linear: Collection[str]
) -> tuple[list[Path], dict[str, list[StoredTensor]]]:
    """The old files, and their tensors by name. `names` and `linear` go by the model's keys."""
    program, old = pipeline.program, defaultdict(list)
    with overwriting.examining(folder):
        paths = filter(Path.exists, weight_folder.replaced_files(folder))
        found = {path: tensors_in(path) for path in paths}
    shapes = {key: program.types[name].shape for key, name in names.items()}
    for path, tensors in found.items():
        stored = {key: tensor.shape for key, tensor in tensors.items()}
        overwriting.refuse_lost_tensors(path, stored, shapes, linear)
        for key in filter(names.__contains__, tensors):
            old[names[key]].append(tensors[key])
    # Files with only a part of a model's weights are its own if it has loaded them.
    if old and pipeline.loaded_files.isdisjoint(path.resolve() for path in found):
        parameters = (key for key in names if program.state[names[key]].kind == "parameter")
        overwriting.refuse_other_model(folder, [k for k in parameters if names[k] not in old])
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
