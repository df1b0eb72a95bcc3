"""Recognises quantised weights, whose stored numbers are not the weights' values."""

import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from passes.errors import CheckpointError
from transpiler.checkpoint.weight_files import StoredTensor

# How the keys end that stand beside a quantised tensor, or in its place: after its own key, or
# after that of its sublayer.
_OF_TENSOR = re.compile(
    r"(.+?)[._](scales?|scale_inv|scale_2|zero_point|absmax|packed|blocks|_data|_scale)"
)
_OF_SUBLAYER = re.compile(
    r"(.+\.)?(qweight|qzeros|quant_weight|quant_scale|scale_weight|scales|SCB)"
)


def refuse_quantised(
    found: Mapping[str, StoredTensor], renamed: Mapping[str, StoredTensor], keys: Collection[str]
) -> None:
    """`found` is all that the files have, `renamed` goes by the model's keys, `keys` are those."""
    used = {tensor.key: tensor for key, tensor in renamed.items() if key in keys}
    for key, tensor in renamed.items():
        if key not in keys and (_subject(key) in keys or _subject(tensor.key) in used):
            raise _refusal(f"{tensor} is a part of a quantised weight")
    # Eight-bit floats may be plain numbers, but only if nothing speaks of a scale.
    if narrow := next((each for each in used.values() if each.dtype.startswith("F8")), None):
        if scale := next((key for key in found if key not in used and "scale" in key), None):
            raise _refusal(f"{narrow} is {narrow.dtype}, quantised with scales such as `{scale}`")
        if _says_quantised(config := narrow.file.with_name("config.json")):
            raise _refusal(f"{narrow} is {narrow.dtype}, and {config} says that it is quantised")


def _subject(key: str) -> str | None:
    if match := _OF_SUBLAYER.fullmatch(key):
        return f"{match[1] or ''}weight"
    return match[1] if (match := _OF_TENSOR.fullmatch(key)) else None


def _says_quantised(config: Path) -> bool:
    return config.is_file() and bool(json.loads(config.read_bytes()).get("quantization_config"))


def _refusal(cause: str) -> CheckpointError:
    return CheckpointError(
        f"{cause}. load_weights does not convert those. Give the model's 16-bit or 32-bit "
        "weights, or dequantise these with the library that made them."
    )
