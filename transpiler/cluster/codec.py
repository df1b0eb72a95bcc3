"""JSON for values that hold arrays. An object stands for what JSON lacks."""

from typing import Any

import numpy as np
import paddle

from transpiler.bindings.arrays import widened


def encode(value: Any, arrays: dict[str, np.ndarray] | None = None) -> Any:
    """Arrays go to `arrays`. Without that, the result is as checkpoints store it.

    They take only numbers, strings and numeric arrays, in lists and in dicts with string keys.
    """
    if value is None or (isinstance(value, int | float | str) and not isinstance(value, np.number)):
        return value
    if isinstance(value, list) or (isinstance(value, tuple) and arrays is None):
        return [encode(item, arrays) for item in value]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {"dict": {key: encode(item, arrays) for key, item in value.items()}}
    form = "scalar" if np.isscalar(value) else "array"
    if arrays is None:
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            return {form: value.tolist(), "dtype": value.dtype.name}
        raise TypeError(f"a {type(value).__name__}")
    if isinstance(value, tuple):
        return {"tuple": encode(list(value), arrays)}
    if isinstance(value, dict):
        return {"items": [encode(list(item), arrays) for item in value.items()]}
    if isinstance(value, bytes):
        return {"bytes": encode(np.frombuffer(value, np.uint8), arrays)}
    name = str(len(arrays))
    arrays[name] = _to_array(value)
    return {form: name}


def decode(value: Any, arrays: dict[str, np.ndarray] | None = None) -> Any:
    if isinstance(value, list):
        return [decode(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    ((form, content),) = (item for item in value.items() if item[0] != "dtype")
    if form == "dict":
        return {key: decode(item, arrays) for key, item in content.items()}
    if form in ("array", "scalar"):
        array = np.array(content, value["dtype"]) if arrays is None else arrays[content]
        return array if form == "array" else array[()]
    return {"tuple": tuple, "items": dict, "bytes": bytes}[form](decode(content, arrays))


def _to_array(value: Any) -> np.ndarray:
    is_graph_value = isinstance(value, paddle.pir.Value)
    if is_graph_value or not (isinstance(value, complex) or hasattr(value, "__array__")):
        raise TypeError(f"a value of type {type(value).__name__}")
    array = np.asarray(value)
    if array.dtype.kind not in "biufcSU":
        raise TypeError(f"an array of type {array.dtype}")
    return array if isinstance(value, np.ndarray | np.generic) else widened(array)
