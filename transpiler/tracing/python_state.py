"""The Python values that a model can read or change, which a trace takes for constants."""

import collections
import contextlib
import dis
import functools
import itertools
import operator
import random
import sys
import types
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle

from transpiler.bindings import eager, pir
from transpiler.frontend.program import without_cycle_collection
from transpiler.tracing.callers import is_users, is_users_module, users_line

_MOST_ITEMS = 4096  # a larger container is data, such as a corpus, and only its length counts
_DEEPEST = 5  # steps from a Layer or a function to a value
_ABSENT = object()
_PADDLES = (paddle.nn.Layer, paddle.optimizer.Optimizer, paddle.optimizer.lr.LRScheduler)
_PLAIN = ("Namespace", "UserDict", "UserList", "ChainMap")  # of Python's own classes
_CACHED_FUNCTION = type(functools.cache(len))
# Code that uses one of these may read an attribute without naming it.
_REFLECTION = frozenset(("getattr", "vars", "__dict__", "attrgetter", "asdict", "astuple"))
_DRAWN: dict[type, Callable[[Any], Any]] = {
    random.Random: random.Random.getstate,
    np.random.RandomState: np.random.RandomState.get_state,
    np.random.Generator: lambda generator: generator.bit_generator.state,
    itertools.count: repr,
    types.GeneratorType: lambda each: each.gi_frame and {**each.gi_frame.f_locals},
    Iterator: operator.length_hint,
}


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
        return [k for k in keys if not same(self.then.get(k, _ABSENT), now.get(k, _ABSENT))]

    def name(self, key: Any) -> str:
        return self.label.replace("{}", str(key))


class PythonState:
    """What is reachable from some objects, and from the globals of the functions that run."""

    def __init__(self, roots: Mapping[str, Any], like: "PythonState | None" = None) -> None:
        self.slots: list[Slots] = []
        self.generators = [
            Slots("Python's `random`", lambda: {0: random.getstate()}),
            Slots("`np.random`", lambda: {0: np.random.get_state()}),
        ]
        self._seen: dict[int, Any] = {}
        self._codes: dict[types.CodeType, dict[str, Any]] = {}
        self._words: set[str] = set()  # the attributes that the code which ran could have read
        self._reflects = False
        self._caches: list[tuple[Any, int]] = []
        self._live: list[Any] = []  # views of the dicts, to compare them quickly at each step
        self._others: list[Slots] = []
        self._values: list[Any] = []
        for label, root in roots.items():
            self._walk(root, label, 0)
        for code, names in like._codes.items() if like else ():
            self._walk_globals(code, names)

    @contextlib.contextmanager
    def discovering(self) -> Iterator[None]:
        """Adds the globals of each function that starts within the block."""
        started: set[types.CodeType] = set()

        def on_call(frame: types.FrameType, event: str, argument: Any) -> None:
            if (code := frame.f_code) not in started:
                started.add(code)
                self._words.update(code.co_names, (c for c in code.co_consts if type(c) is str))
                if is_users(frame):
                    self._reflects |= not _REFLECTION.isdisjoint(code.co_names)
                    self._walk_globals(code, frame.f_globals)

        # The collector's callbacks and finalisers would pass for the model's own functions.
        with without_cycle_collection(), _traced_by(on_call):
            yield

    def first_change(self) -> tuple[Slots, Any] | None:
        return next(((each, key) for each in self.slots for key in each.changed()), None)

    def first_draw(self) -> tuple[Slots, Any] | None:
        return next(((each, 0) for each in self.generators if each.changed()), None)

    def change_that_matters(self) -> str | None:
        """Names a value that has changed since the trace, and that its code could have read."""
        now = list(itertools.chain.from_iterable(self._live))
        is_as_before = len(now) == len(self._values) and all(map(operator.is_, now, self._values))
        for slots in self._others if is_as_before else self.slots:
            for key in slots.changed():
                if key in self._words or self._reflects or not slots.are_attributes:
                    return slots.name(key)
        self._values = now
        return None

    def restore(self) -> None:
        """Undoes what tracing did, which includes keeping traced values."""
        for slots in self.slots:
            now, then = slots.read(), slots.then
            if slots.write and (
                len(now) != len(then) or any(now.get(k) is not then[k] for k in then)
            ):
                slots.write(then)
        for function, misses in self._caches:
            if function.cache_info().misses != misses:
                function.cache_clear()

    def _walk(self, thing: Any, label: str, depth: int) -> None:
        if isinstance(thing, str | int | float | None) or id(thing) in self._seen:
            return
        depth = 0 if isinstance(thing, paddle.nn.Layer) else depth + 1
        if depth > _DEEPEST:
            return
        self._seen[id(thing)] = thing
        for slots in (*self._contents_of(thing, label), *self._attributes_of(thing, label)):
            for key, item in slots.then.items():
                name = label if key in ("_sub_layers", "_buffers") else slots.name(key)
                self._walk(item, name, depth)

    def _contents_of(self, thing: Any, label: str) -> Iterator[Slots]:
        kind, item = type(thing), f"{label}[{{}}]"
        if drawn := next((read for cls, read in _DRAWN.items() if isinstance(thing, cls)), None):
            if kind is not random.SystemRandom:
                self.generators.append(Slots(f"`{label}`", lambda: {0: drawn(thing)}))
        elif isinstance(thing, np.ndarray):
            if thing.nbytes <= eager.MOST_CHECKED:
                yield self._watch(Slots(label, lambda: {0: zlib.crc32(thing.tobytes())}))
        elif isinstance(thing, dict | list | set | collections.deque) and len(thing) > _MOST_ITEMS:
            yield self._watch(Slots(label, lambda: {0: len(thing)}))
        elif isinstance(thing, dict):
            named = f"{label}.{{}}" if all(isinstance(key, str) for key in thing) else item
            yield self._watch(Slots(named, lambda: thing, _refill(thing)), thing.values())
        elif isinstance(thing, list | set | collections.deque):
            yield self._watch(Slots(item, lambda: dict(enumerate(thing)), _refill(thing)), thing)
        elif isinstance(thing, tuple):
            yield Slots(item, lambda: dict(enumerate(thing[:_MOST_ITEMS])))
        elif kind is types.FunctionType:
            if is_users_module(thing.__module__ or ""):
                for name, cell in zip(thing.__code__.co_freevars, thing.__closure__ or ()):
                    yield self._watch(_cell_slots(name, cell))
                yield Slots(label, lambda: {0: thing.__defaults__})
        elif kind is types.MethodType:
            yield Slots(label, lambda: {0: thing.__self__, 1: thing.__func__})
        elif kind is functools.partial:
            yield Slots(label, lambda: {0: thing.func, 1: thing.args, 2: thing.keywords})
        elif kind is _CACHED_FUNCTION:
            self._caches.append((thing, thing.cache_info().misses))
        elif isinstance(thing, type) and is_users_module(thing.__module__):
            yield self._watch(_class_slots(thing), vars(thing).values())

    def _attributes_of(self, thing: Any, label: str) -> Iterator[Slots]:
        kind = type(thing)
        if is_users_module(kind.__module__) and (names := _slot_names(kind)):
            yield self._watch(_named_slots(thing, names, label))
        if _has_watched_attributes(thing) and not isinstance(thing, type):
            own = vars(thing)
            yield self._watch(Slots(f"{label}.{{}}", lambda: own, _refill(own), True), own.values())
            yield Slots(label, lambda: dict(enumerate(kind.__mro__)))

    def _watch(self, slots: Slots, view: Any = None) -> Slots:
        self.slots.append(slots)
        if view is None:
            self._others.append(slots)
        else:
            self._live.append(view)
            self._values.extend(view)
        return slots

    def _walk_globals(self, code: types.CodeType, names: dict[str, Any]) -> None:
        self._codes[code] = names
        used = {each.argval for each in dis.get_instructions(code) if "_GLOBAL" in each.opname}
        tables = [(names, used)]
        for module in (names.get(name) for name in used):
            if isinstance(module, types.ModuleType) and is_users_module(module.__name__):
                tables.append((vars(module), set(code.co_names)))
        for table, wanted in tables:
            if kept := [name for name in sorted(wanted) if name in table]:
                read = functools.partial(_some_of, table, kept)
                for name, value in self._watch(Slots("{}", read, table.update)).then.items():
                    self._walk(value, name, 0)


def line_that_changes(slots: Slots, key: Any, run: Callable[[], object]) -> str | None:
    """Runs the model once more, line by line, until the value changes."""
    slots.then = dict(slots.read())
    lines: list[str | None] = [None]
    is_found = False

    def on_line(frame: types.FrameType, event: str, argument: Any) -> Any:
        nonlocal is_found
        if is_found or not is_users(frame):
            return None
        if not (is_found := bool(slots.changed())):
            # After a return, the rest of the caller's line runs.
            at = frame.f_back if event == "return" and frame.f_back else frame
            lines.append(users_line([(at, at.f_lineno)]) or lines[-1])
        return on_line

    with _traced_by(on_line), contextlib.suppress(Exception):
        run()
    return lines[-1]


@contextlib.contextmanager
def _traced_by(function: Any) -> Iterator[None]:
    before = sys.gettrace()
    sys.settrace(function)
    try:
        yield
    finally:
        sys.settrace(before)


def _has_watched_attributes(thing: Any) -> bool:
    kind = type(thing)
    is_plain = kind.__name__.endswith(_PLAIN) or is_users_module(kind.__module__)
    return (is_plain or isinstance(thing, _PADDLES)) and hasattr(thing, "__dict__")


def _some_of(table: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    return {name: table[name] for name in names if name in table}


def _refill(container: Any) -> Callable[[Mapping[Any, Any]], None]:
    def write(items: Mapping[Any, Any]) -> None:
        container.clear()
        if isinstance(container, dict):
            for key, item in items.items():
                container[key] = item
        else:
            (container.update if isinstance(container, set) else container.extend)(items.values())

    return write


def _slot_names(kind: type) -> list[str]:
    members = (
        each for cls in kind.__mro__ if "__slots__" in vars(cls) for each in vars(cls).items()
    )
    return [name for name, each in members if isinstance(each, types.MemberDescriptorType)]


def _named_slots(thing: Any, names: list[str], label: str) -> Slots:
    def read() -> dict[str, Any]:
        return {name: getattr(thing, name) for name in names if hasattr(thing, name)}

    def write(items: Mapping[str, Any]) -> None:
        for name, value in items.items():
            object.__setattr__(thing, name, value)

    return Slots(f"{label}.{{}}", read, write, True)


def _cell_slots(name: str, cell: types.CellType) -> Slots:
    def read() -> dict[str, Any]:
        try:
            return {name: cell.cell_contents}
        except ValueError:  # not assigned yet
            return {name: _ABSENT}

    return Slots("{}", read, lambda items: setattr(cell, "cell_contents", items[name]))


def _class_slots(cls: type) -> Slots:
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
    is_record = _has_watched_attributes(old) and not isinstance(old, _PADDLES)
    return is_record and same(vars(old), vars(new), depth + 1)
