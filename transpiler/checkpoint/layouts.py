"""Whether a file has the weights of Linear layers as Paddle does, or transposed as PyTorch does."""

import warnings
from collections.abc import Mapping
from typing import Any

import paddle

from passes.errors import CheckpointError, TranspileWarning
from transpiler.checkpoint.weight_files import MARKS, StoredTensor

_LAYOUTS = {mark: format for format, mark in MARKS.items()}
_LAYOUTS |= {"torch": "torch", "pytorch": "torch", "pd": "paddle", "paddle": "paddle"}


def linear_keys(layer: Any) -> set[str]:
    if layer is None:
        return set()
    sublayers = layer.named_sublayers(include_self=True, remove_duplicate=False)
    paths = (path for path, each in sublayers if isinstance(each, paddle.nn.Linear))
    return {f"{path}.weight".lstrip(".") for path in paths}


def transposed_keys(layer: Any, format: str) -> set[str]:
    if format not in tuple(MARKS):
        raise CheckpointError(f'format is {format!r}, but must be "paddle" or "torch".')
    if format == "paddle":
        return set()
    if layer is None:
        raise CheckpointError('format="torch" needs layer=, to tell which weights are of Linears.')
    return linear_keys(layer)


def format_of(tensors: Mapping[str, StoredTensor], layer: Any, given: str | None) -> str:
    """The layout to read these tensors in. They go by the model's keys."""
    linear = linear_keys(layer)
    # Without a Layer, any matrix may be a Linear's.
    matrices = [
        tensor
        for key, tensor in tensors.items()
        if len(tensor.shape) == 2 and (layer is None or key in linear)
    ]
    marked = {_LAYOUTS.get(each.mark): each for each in matrices if each.mark is not None}
    if given is not None:
        others = [each for format, each in marked.items() if format not in (None, given)]
        if others and linear and all(len(set(each.shape)) == 1 for each in matrices):
            warnings.warn(
                f"{_says(others[0])}, but is read with format={given!r}. Its matrices are square, "
                "so their shapes cannot tell which is right. Unset format= to follow the file.",
                TranspileWarning,
                stacklevel=4,
            )
        return given
    if len(marked) > 1 or None in marked:
        raise CheckpointError(
            f"The weights' layout is not clear: {', and '.join(map(_says, marked.values()))}. "
            'Give format="torch" if those of Linear layers are [out, in], or else format="paddle".'
        )
    if "torch" in marked and layer is None:
        raise CheckpointError(
            f"{_says(marked['torch'])}, so the weights of its Linear layers are transposed. Give "
            'layer= to tell which those are, or format="paddle" to take all as they are.'
        )
    return "torch" if "torch" in marked else "paddle"


def _says(tensor: StoredTensor) -> str:
    return f"{tensor.file} says in its metadata that its format is {tensor.mark!r}"
