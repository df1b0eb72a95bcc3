"""Snapshots of Python values that may change: attributes, items, globals and closures' cells."""

import types
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle

from transpiler.bindings import pir
from transpiler.tracing.callers import is_users_class

ABSENT = object()
_DEEPEST = 8  # of the values that are compared by their contents
_PADDLES = (
    paddle.nn.Layer,
    paddle.Tensor,
    paddle.optimizer.Optimizer,
    paddle.optimizer.lr.LRScheduler,
)
_PLAIN = ("Namespace", "UserDict", "UserList", "ChainMap", "_local")  # of Python's own classes


@dataclass
class Slots:
    """Some values that may change, by key, and what they were."""

    label: str  # with {} for the key
    read: Callable[[], Mapping[Any, Any]]
    write: Callable[[Mapping[Any, Any]], object] | None = None
    are_attributes: bool = False

    def __post_init__(self) -> None:
        self.then = dict(self.read())

    def changed(self) -> list[Any]:
        now = self.read()
        keys = dict.fromkeys((*self.then, *now))
        return [k for k in keys if not same(self.then.get(k, ABSENT), now.get(k, ABSENT))]

    def name(self, key: Any) -> str:
        return self.label.replace("{}", str(key))


def has_watched_attributes(thing: Any) -> bool:
    kind = type(thing)
    is_plain = kind.__name__.endswith(_PLAIN) or is_users_class(kind)
    return (is_plain or isinstance(thing, _PADDLES)) and hasattr(thing, "__dict__")


def some_of(table: Mapping[str, Any], names: Set[str]) -> dict[str, Any]:
    return {name: table[name] for name in sorted(table.keys() & names)}


def refill(container: Any) -> Callable[[Mapping[Any, Any]], None]:
    def write(items: Mapping[Any, Any]) -> None:
        container.clear()
        if isinstance(container, dict):
            for key, item in items.items():
                container[key] = item
        else:
            (container.update if isinstance(container, set) else container.extend)(items.values())

    return write


def slot_names(kind: type) -> list[str]:
    members = (
        each for cls in kind.__mro__ if "__slots__" in vars(cls) for each in vars(cls).items()
    )
    return [name for name, each in members if isinstance(each, types.MemberDescriptorType)]


def named_slots(thing: Any, names: list[str], label: str) -> Slots:
    def read() -> dict[str, Any]:
        return {name: getattr(thing, name) for name in names if hasattr(thing, name)}

    def write(items: Mapping[str, Any]) -> None:
        for name, value in items.items():
            object.__setattr__(thing, name, value)

    return Slots(f"{label}.{{}}", read, write, True)


def cell_slots(name: str, cell: types.CellType) -> Slots:
    def read() -> dict[str, Any]:
        try:
            return {name: cell.cell_contents}
        except ValueError:  # not assigned yet
            return {name: ABSENT}

    return Slots("{}", read, lambda items: setattr(cell, "cell_contents", items[name]))


def class_slots(cls: type) -> Slots:
    def write(items: Mapping[str, Any]) -> None:
        for name, value in items.items():
            if vars(cls).get(name) is not value:
                setattr(cls, name, value)

    return Slots(f"{cls.__name__}.{{}}", lambda: vars(cls), write, True)


def same(old: Any, new: Any, depth: int = 0) -> bool:
    """Any traced value is like any other: comparing the traces tells whether that matters."""
    if old is new or (pir.is_value(old) and pir.is_value(new)):
        return True
    if type(old) is not type(new) or depth > _DEEPEST:
        return False
    if isinstance(old, np.ndarray):
        return np.array_equal(old, new)
    if isinstance(old, dict):
        return old.keys() == new.keys() and all(same(old[k], new[k], depth + 1) for k in old)
    if isinstance(old, list | tuple):
        pairs = zip(old, new)
        return len(old) == len(new) and all(same(a, b, depth + 1) for a, b in pairs)
    if isinstance(old, str | bytes | int | float | np.generic | set | frozenset | range):
        return bool(old == new)
    is_record = has_watched_attributes(old) and not isinstance(old, _PADDLES)
    return is_record and same(vars(old), vars(new), depth + 1)
