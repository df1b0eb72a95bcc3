"""The config and the tokenizer's files, without which `transformers` cannot use saved weights."""

import json
from pathlib import Path
from typing import Any

from passes.errors import CheckpointError
from transpiler import files
from transpiler.checkpoint.overwriting import ELSEWHERE

Companions = dict[Path, bytes]  # by the file that each was read from
CONFIG = "config.json"
# By name, since a user's folder may also have data and scripts that are not to be passed on.
_NAMES = """
    config.json generation_config.json preprocessor_config.json processor_config.json
    tokenizer.json tokenizer_config.json tokenizer.model special_tokens_map.json added_tokens.json
    vocab.json vocab.txt merges.txt spiece.model sentencepiece*.model *.tiktoken
    chat_template.jinja chat_template.json configuration_*.py modeling_*.py tokenization_*.py
"""
_OF_THE_MODEL = ("model_type", "vocab_size", "hidden_size", "num_hidden_layers")


def companions_in(folder: Path) -> Companions:
    """They are read when the weights are, since the folder may be gone by the time of a save."""
    if not (folder / CONFIG).is_file():
        return {}
    return {path: path.read_bytes() for name in _NAMES.split() for path in folder.glob(name)}


def own_config(model: Any) -> Companions:
    config = getattr(model, "config", None)
    if not hasattr(config, "to_json_string"):
        return {}
    return {Path("<the model>", CONFIG): model.config.to_json_string().encode()}


def refuse_other_config(folder: Path, companions: Companions) -> None:
    ours = next((_parsed(text) for path, text in companions.items() if path.name == CONFIG), {})
    theirs = _config_in(folder)
    for key in _OF_THE_MODEL:
        if key in ours and key in theirs and ours[key] != theirs[key]:
            raise CheckpointError(
                f"{folder / CONFIG} is of another model: its {key} is {theirs[key]!r}, not "
                f"{ours[key]!r}. {ELSEWHERE}"
            )


def write_companions(folder: Path, companions: Companions, dtype: str) -> None:
    """Files that the folder has already stay. `transformers` loads in the config's dtype."""
    for source, content in companions.items():
        if not (folder / source.name).exists():
            private = [source] if source.exists() and not source.stat().st_mode & 0o004 else []
            with files.replacing(folder / source.name, private) as file:
                file.write(content)
    config = _config_in(folder)
    stated = {key: dtype for key in ("dtype", "torch_dtype") if key in config}
    if config != config | stated:
        with files.replacing(folder / CONFIG) as file:
            file.write(json.dumps(config | stated, indent=2).encode() + b"\n")


def _config_in(folder: Path) -> dict[str, Any]:
    return _parsed((folder / CONFIG).read_bytes()) if (folder / CONFIG).is_file() else {}


def _parsed(text: bytes) -> dict[str, Any]:
    """Some other program's file of that name says nothing."""
    try:
        config = json.loads(text)
    except ValueError:
        return {}
    return config if isinstance(config, dict) else {}
