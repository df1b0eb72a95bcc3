"""Snapshots of Python values that may change: attributes, items, globals and closures' cells."""

import re
import types
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import paddle

from transpiler.bindings import pir
from transpiler.tracing.callers import is_users_class

ABSENT, _ALL = object(), object()
_DEEPEST = 8  # of the values that are compared by their contents
_PADDLES = (
    paddle.nn.Layer,
    paddle.Tensor,
    paddle.optimizer.Optimizer,
    paddle.optimizer.lr.LRScheduler,
)
_PLAIN = ("Namespace", "UserDict", "UserList", "ChainMap", "_local")  # of Python's own classes


@dataclass(eq=False)
class Slots:
    """Some values that may change, by key, and what they were."""

    label: str  # with {} for the key
    read: Callable[[], Mapping[Any, Any]]
    write: Callable[[Mapping[Any, Any]], object] | None = None
    are_attributes: bool = False
    are_named: bool = False  # code spells their keys out, although they are no attributes

    def __post_init__(self) -> None:
        self.then = dict(self.read())

    def changed(self) -> list[Any]:
        now = self.read()
        keys = dict.fromkeys((*self.then, *now))
        return [k for k in keys if not same(self.then.get(k, ABSENT), now.get(k, ABSENT))]

    def name(self, key: Any) -> str:
        return self.label.replace("{}", str(key))


class Variable(NamedTuple):
    """An attribute, a global, or all the contents of a container or a generator."""

    slots: Slots
    key: Any

    @classmethod
    def of(cls, slots: Slots, key: Any) -> "Variable":
        return cls(slots, key if slots.are_attributes or slots.are_named else _ALL)

    @property
    def label(self) -> str:
        """The same on all ranks."""
        whole = self.slots.label.removesuffix("[{}]").removesuffix(".{}")
        return whole if self.key is _ALL else self.slots.name(self.key)

    @property
    def name(self) -> str:
        """The last one by which code reaches it."""
        return str(("", *re.findall(r"[^\W\d]\w*", self.label))[-1])

    @property
    def is_generator(self) -> bool:
        return self.slots.label.endswith("`")

    @property
    def first(self) -> Any:
        return self.slots.then if self.key is _ALL else self.slots.then.get(self.key, ABSENT)

    def get(self) -> Any:
        items = self.slots.read()
        return dict(items) if self.key is _ALL else items.get(self.key, ABSENT)

    def set(self, value: Any) -> None:
        assert self.slots.write
        items = self.slots.read()
        if self.key is _ALL:
            self.slots.write(value)
        elif value is not ABSENT and isinstance(items, dict) and items is self.slots.read():
            items[self.key] = value
        else:
            pairs = {**items, self.key: value}.items()
            self.slots.write({key: item for key, item in pairs if item is not ABSENT})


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


def byte_slots(thing: Any, label: str) -> Slots:
    def write(items: Mapping[Any, Any]) -> None:
        if (array := np.asarray(thing)).tobytes() != items[0]:
            array[...] = np.frombuffer(items[0], array.dtype).reshape(array.shape)

    return Slots(label, lambda: {0: np.asarray(thing).tobytes()}, write)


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

    return Slots(
        "{}", read, lambda items: setattr(cell, "cell_contents", items[name]), are_named=True
    )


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
