"""Lets `recompute_configs` hold activations, which have no names under PIR.

A strategy holds only text, so each value goes in as a label.
"""

from collections.abc import Mapping
from typing import Any

from transpiler.bindings import pir
from transpiler.bindings.patching import Plain

_labelled: dict[str, pir.Value] = {}


def assign_configs(plain: Plain, message: Any, configs: Mapping[str, Any]) -> None:
    if isinstance(values := configs.get("checkpoints"), list | tuple):
        configs = {**configs, "checkpoints": [_label(v) if pir.is_value(v) else v for v in values]}
    plain(message, configs)


def value_of(label: str) -> Any:
    """The value that a label stands for. Any other text is a name, and stays."""
    return _labelled.get(label, label)


def _label(value: pir.Value) -> str:
    label = f"<value {len(_labelled)}>"
    _labelled[label] = value
    return label
