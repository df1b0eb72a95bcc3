"""The state of an optimizer that keeps it in Python, under keys that any process can follow."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import paddle

from transpiler.bindings import eager
from transpiler.tracing.optimizers import parameters_of

MARK = "_own"  # in a key, between the parameter's and the path
# Parameters and the rate are saved anyway, and the rest is Paddle's bookkeeping.
_NO_STATE = ("_parameter_list", "_learning_rate", "_learning_rate_map", "_accumulators_holder")
_BY_PARAMETER = {"name": lambda p: p.name, "id": id, "parameter": lambda p: p}
Step = tuple[str, Any]  # "attribute", "key" or "index" with its value, or a way to name a parameter


class StateItem(NamedTuple):
    parameter: str | None  # that it belongs to
    path: tuple[Step, ...]
    value: Any  # a tensor, an array or a number


class OwnState:
    """A key is a parameter's or the optimizer's, the path and the kind of value, and a 0."""

    def __init__(self, optimizer: Any, label: str, names: Mapping[int, str]) -> None:
        """`names` has those of its parameters, by their ids."""
        self._optimizer, self._label = optimizer, label
        self._parameters = {names[id(each)]: each for each in parameters_of(optimizer)}
        self._steps = {
            _as_key(refer(each)): (how, name)
            for name, each in self._parameters.items()
            for how, refer in _BY_PARAMETER.items()
        }

    def entries(self) -> dict[str, StateItem]:
        found = [*self._walk(self._optimizer, (), None, set())]
        for name, parameter in self._parameters.items():
            own = {key: x for key, x in vars(parameter).items() if isinstance(x, paddle.Tensor)}
            found += self._walk(own, (("on", None),), name, set())
        return {self._key_of(each): each for each in found}

    def parameter_of(self, key: str) -> str | None:
        stem = key.rpartition(f"{MARK}[")[0]
        return stem if stem in self._parameters else None

    def is_own(self, key: str) -> bool:
        return bool(self.parameter_of(key)) or key.startswith(f"{self._label}{MARK}[")

    def put(self, key: str, array: np.ndarray | None) -> None:
        """Makes what leads to it, if need be. None takes it away."""
        kind, *path = json.loads("[" + key.rpartition(f"{MARK}[")[2].removesuffix("_0"))
        parameter, holder = self._parameters.get(self.parameter_of(key) or ""), self._optimizer
        for (how, value), following in zip(path, [*path[1:], None]):
            if how == "on":
                holder = vars(parameter)
                continue
            holder = vars(holder) if how == "attribute" else holder
            at = _BY_PARAMETER[how](parameter) if how in _BY_PARAMETER else value
            if how == "index":
                holder.extend([None] * (at + 1 - len(holder)))
            old = (
                holder[at]
                if how == "index" or at in holder or (hasattr(holder, "__missing__") and following)
                else None
            )
            if following is None and array is None and how != "index":
                holder.pop(at, None)
            elif following is None:
                holder[at] = None if array is None else _as_kind(kind, array, old)
            else:
                holder[at] = old if old is not None else [] if following[0] == "index" else {}
                holder = holder[at]

    def _key_of(self, entry: StateItem) -> str:
        kind = "tensor" if isinstance(entry.value, paddle.Tensor) else type(entry.value).__name__
        return f"{entry.parameter or self._label}{MARK}{json.dumps([kind, *entry.path])}_0"

    def _walk(
        self, thing: Any, path: tuple[Step, ...], parameter: str | None, seen: set[int]
    ) -> Iterator[StateItem]:
        if isinstance(thing, paddle.Tensor | np.ndarray | np.number | int | float):
            if not eager.is_parameter(thing):
                yield StateItem(parameter, path, thing)
        elif id(thing) not in seen:
            seen.add(id(thing))
            for step, item in self._items(thing):
                owner = step[1] if step[0] in _BY_PARAMETER else parameter
                yield from self._walk(
                    item,
                    (*path, (step[0], None if step[0] in _BY_PARAMETER else step[1])),
                    owner,
                    seen,
                )

    def _items(self, thing: Any) -> Iterator[tuple[Step, Any]]:
        if isinstance(thing, dict):
            for key, item in thing.items():
                if _as_key(key) in self._steps or isinstance(key, str | int):
                    yield self._steps.get(_as_key(key), ("key", key)), item
        elif isinstance(thing, list):
            yield from ((("index", n), item) for n, item in enumerate(thing))
        elif isinstance(thing, paddle.optimizer.Optimizer):
            own = (pair for pair in vars(thing).items() if pair[0] not in _NO_STATE)
            yield from ((("attribute", name), item) for name, item in own)


def as_array(value: Any) -> np.ndarray:
    return np.asarray(value.numpy() if isinstance(value, paddle.Tensor) else value)


def _as_key(key: Any) -> Any:
    return ("tensor", id(key)) if isinstance(key, paddle.Tensor) else key


def _as_kind(kind: str, array: np.ndarray, old: Any) -> Any:
    if kind != "tensor":
        return (
            array
            if kind == "ndarray"
            else array.item()
            if kind in ("int", "float", "bool")
            else array[()]
        )
    tensor = paddle.to_tensor(array)
    if isinstance(old, paddle.Tensor):
        tensor.name = old.name
    return tensor
