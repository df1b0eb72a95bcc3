"""Batches and results: tuples, lists, dicts and dataclasses, nested to any depth.

Any other object counts as one while it holds traced values, as a cache of keys does.
"""

import copy
import dataclasses
import enum
import logging
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import paddle

from transpiler.bindings import pir

Trail = tuple[Any, ...]  # the keys and indices that lead to a leaf
_NOT_RECORDS = (paddle.pir.Value, paddle.Tensor, types.ModuleType, enum.Enum, logging.Logger)


def map_leaves(change: Callable[[Trail, Any], Any], nest: Any, trail: Trail = ()) -> Any:
    """A nest of the same classes, with `change(trail, leaf)` for each leaf."""
    if isinstance(nest, list | tuple):
        items = [map_leaves(change, item, (*trail, index)) for index, item in enumerate(nest)]
        return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)
    if dataclasses.is_dataclass(nest) and not isinstance(nest, type):
        # Not `replace`: the outputs of language models rearrange their fields in __post_init__.
        changed: Any = type(nest).__new__(type(nest))
        for name, item in vars(nest).items():
            object.__setattr__(changed, name, map_leaves(change, item, (*trail, name)))
        if isinstance(nest, dict):
            for key in nest:
                changed[key] = getattr(changed, key)
        return changed
    if isinstance(nest, Mapping):
        mapping = copy.copy(nest) if isinstance(nest, dict) else {}
        mapping.update({k: map_leaves(change, item, (*trail, k)) for k, item in nest.items()})
        return mapping
    if _holds_values(nest):
        changed = copy.copy(nest)
        vars(changed).update(map_leaves(change, vars(nest), trail))
        return changed
    return change(trail, nest)


def _holds_values(thing: Any, outer: tuple[int, ...] = ()) -> bool:
    """In its attributes, and with no way back to itself."""
    if isinstance(thing, _NOT_RECORDS) or callable(thing) or not hasattr(thing, "__dict__"):
        return False
    pending, found = list(vars(thing).values()), False
    while pending:
        item = pending.pop()
        if id(item) == id(thing) or id(item) in outer:
            return False
        if isinstance(item, list | tuple | dict):
            pending += item.values() if isinstance(item, dict) else item
        else:
            found |= pir.is_value(item) or _holds_values(item, (*outer, id(thing)))
    return found


def leaves(nest: Any) -> dict[Trail, Any]:
    found: dict[Trail, Any] = {}
    map_leaves(found.setdefault, nest)
    return found


def values_in(nest: Any) -> list[pir.Value]:
    return [leaf for leaf in leaves(nest).values() if pir.is_value(leaf)]


def with_values(nest: Any, values: Iterable[Any]) -> Any:
    """The nest with others, in order, in the place of its values."""
    supply = iter(values)
    return map_leaves(lambda _, leaf: next(supply) if pir.is_value(leaf) else leaf, nest)
