"""The Python values that a model can read or change, which a trace takes for constants.

All that lies near the model and the functions that ran is watched. Beyond that, so is whatever the
names in those functions lead to, however far and however large, and the variables of the
environment and the files that they read.
"""

import array
import collections
import contextlib
import contextvars
import ctypes
import enum
import functools
import itertools
import operator
import os
import random
import sys
import types
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import paddle

from passes.garbage import without_cycle_collection
from transpiler.bindings import eager
from transpiler.bindings.patching import Patch, Plain, applied
from transpiler.tracing import slots as kinds
from transpiler.tracing.callers import is_users, is_users_class, is_users_module, users_line
from transpiler.tracing.code_names import CodeNames
from transpiler.tracing.slots import Slots, Variable

_MOST_ITEMS, _MOST_BYTES = 4096, 1 << 20  # more is data, such as a corpus, unless the code reads it
_NEAR = 5  # steps from a Layer or a function to a value
_PARTS_OF_A_LAYER = ("_sub_layers", "_buffers", "_parameters")
_CONTAINERS = (dict, list, set, collections.deque)
_IMMUTABLE = (str, bytes, int, float, complex, type(None), paddle.pir.Value, enum.Enum, np.generic)
_CACHED_FUNCTION = type(functools.cache(len))
_READS_THE_ENVIRONMENT = type(os.environ).__getitem__.__code__
_DRAWN: dict[type, Callable[[Any], Any]] = {
    random.Random: random.Random.getstate,
    np.random.RandomState: np.random.RandomState.get_state,
    np.random.Generator: lambda generator: generator.bit_generator.state,
    itertools.count: repr,
    types.GeneratorType: lambda each: each.gi_frame and {**each.gi_frame.f_locals},
    Iterator: operator.length_hint,
}
_SET: dict[type, Callable[[Any, Any], object]] = {
    random.Random: random.Random.setstate,
    np.random.RandomState: np.random.RandomState.set_state,
    np.random.Generator: lambda generator, state: setattr(generator.bit_generator, "state", state),
}
OnCall = Callable[[types.FrameType, str, Any], Any]  # as `sys.settrace` takes


class PythonState:
    """What is reachable from some objects, and from the globals of the functions that run."""

    def __init__(self, roots: Mapping[str, Any], like: "PythonState | None" = None) -> None:
        self.slots: list[Slots] = []
        self.generators = [
            Slots(
                "Python's `random`", lambda: {0: random.getstate()}, lambda s: random.setstate(s[0])
            ),
            Slots(
                "`np.random`",
                lambda: {0: np.random.get_state()},
                lambda s: np.random.set_state(s[0]),
            ),
        ]
        self.ignored: set[str] = set()  # the labels of the variables that eager regions change
        self.names: CodeNames = like.names if like else CodeNames()
        self._given, self._roots = roots, list(roots.items())
        self._seen: dict[int, tuple[Any, list[Slots]]] = {}
        self._parts: set[int] = set()  # the dicts that hold a Layer's tensors and sublayers
        self._partly_seen: set[int] = set()  # large, so that only their lengths are watched
        self._of_modules: dict[int, set[str]] = {}  # the names that are watched in each
        self._codes: dict[types.CodeType, dict[str, Any]] = {}
        self._outside: set[str] = set()  # the labels of variables of the environment, and of files
        self._opaque: str | None = None  # an object whose state nothing can read
        self._caches: list[tuple[Any, int]] = []
        self._live: list[Any] = []  # views of the containers, to compare them quickly at each step
        self._others: list[Slots] = []
        self._lengths: list[int] = []
        self._values: list[Any] = []
        with without_cycle_collection():
            for label, root in roots.items():
                self._walk(root, label, 0)
        if like:
            for code, table in like._codes.items():
                self._walk_globals(code, table)
            self._follow_names()

    @contextlib.contextmanager
    def discovering(self, also: OnCall | None = None) -> Iterator[None]:
        """Adds what the functions that start within the block could read. `also` traces too."""
        started: set[types.CodeType] = set()

        def on_call(frame: types.FrameType, event: str, argument: Any) -> Any:
            if (code := frame.f_code) is _READS_THE_ENVIRONMENT:
                key = frame.f_locals["key"]
                self._watch_outside(f"os.environ[{key!r}]", lambda: os.environ.get(key))
            elif code not in started:
                started.add(code)
                self.names.add(code, is_users(frame))
                if is_users(frame):
                    self._walk_globals(code, frame.f_globals)
            return also and also(frame, event, argument)

        # The collector's callbacks and finalisers would pass for the model's own functions.
        with without_cycle_collection(), applied(PATCHES, self), traced_by(on_call):
            yield
        self._follow_names()

    def changes(self) -> Iterator[tuple[Slots, Any]]:
        return ((each, key) for each in self.slots for key in each.changed())

    def lasting_changes(self) -> list[tuple[Slots, Any]]:
        """Not those to a container that the model has since let go of."""
        if not (changes := list(self.changes())):
            return []
        now = PythonState(self._given, self)
        gone = {s for known, (_, own) in self._seen.items() if known not in now._seen for s in own}

        def is_renewed(slots: Slots, key: Any) -> bool:
            """A container has been used up, and replaced by one like it was."""
            old, new = slots.then.get(key), slots.read().get(key)
            if type(old) is not type(new) or id(old) not in self._seen or id(new) not in now._seen:
                return False
            before, after = (
                [s.then for s in each._seen[id(x)][1]] for each, x in ((self, old), (now, new))
            )
            return isinstance(old, _CONTAINERS) and kinds.same(before, after)

        return [change for change in changes if change[0] not in gone and not is_renewed(*change)]

    def changed_variables(self) -> dict[str, Variable]:
        """By their labels. They include the generators."""
        changes = (*self.changes(), *((each, 0) for each in self.generators if each.changed()))
        return {each.label: each for each in (Variable.of(*change) for change in changes)}

    def tensors(self) -> list[Any]:
        return [thing for thing, _ in self._seen.values() if isinstance(thing, paddle.Tensor)]

    def first_draw(self) -> tuple[Slots, Any] | None:
        return next(((each, 0) for each in self.generators if each.changed()), None)

    def change_that_matters(self) -> str | None:
        """Names a value that may have changed since the trace, and that its code could read."""
        now, lengths = [*itertools.chain.from_iterable(self._live)], [*map(len, self._live)]
        is_as_before = lengths == self._lengths and all(map(operator.is_, now, self._values))
        suspects = self._others if is_as_before else self.slots
        for slots in suspects:
            for key in slots.changed():
                is_read = not slots.are_attributes or self.names.may_read(key)
                if is_read and Variable.of(slots, key).label not in self.ignored:
                    return slots.name(key)
        self._lengths, self._values = lengths, now
        return self._opaque

    def restore(self) -> None:
        """Undoes what tracing did, which includes keeping traced values."""
        for slots in self.slots:
            now, then = slots.read(), slots.then
            if slots.write and (
                len(now) != len(then) or any(now.get(k) is not then[k] for k in then)
            ):
                slots.write(then)
        for slots in self.generators:
            if slots.write and slots.changed():
                slots.write(slots.then)
        for function, misses in self._caches:
            if function.cache_info().misses != misses:
                function.cache_clear()

    def _walk(self, thing: Any, label: str, depth: int) -> None:
        depth = 0 if isinstance(thing, paddle.nn.Layer) else depth + 1
        if isinstance(thing, _IMMUTABLE) or id(thing) in self._seen or depth > _NEAR:
            return
        for slots in self._slots_of(thing, label, is_read=False):
            for key, item in slots.then.items():
                if key != eager.PROBES:
                    self._walk(item, label if key in _PARTS_OF_A_LAYER else slots.name(key), depth)

    def _follow_names(self) -> None:
        waiting = [(root, label, label in self.names.whole) for label, root in self._roots]
        followed: dict[int, bool] = {}
        while waiting:
            thing, label, is_read = waiting.pop()
            if isinstance(thing, _IMMUTABLE) or followed.get(id(thing)) in (True, is_read):
                continue
            followed[id(thing)] = is_read
            for slots in self._slots_of(thing, label, is_read):
                for key, item in slots.then.items():
                    if key in _PARTS_OF_A_LAYER:
                        waiting.append((item, label, True))
                    elif not (slots.are_attributes or slots.label == "{}"):
                        waiting.append((item, slots.name(key), is_read))
                    elif key in self.names.loaded or self._has_run(item):
                        waiting.append((item, slots.name(key), key in self.names.whole))
            if self._is_opaque(thing):
                self._opaque = label

    def _has_run(self, member: Any) -> bool:
        """Such as `forward`, which only Paddle's code names."""
        is_wrapped = type(member) in (staticmethod, classmethod)
        function = member.__func__ if is_wrapped else member
        return type(function) is types.FunctionType and function.__code__ in self._codes

    def _is_opaque(self, thing: Any) -> bool:
        """An object of an extension module, one of whose members the code may have used."""
        kind = type(thing)
        is_known = self._seen[id(thing)][1] or callable(thing) or hasattr(kind, "__slots__")
        return (
            not is_known and is_users_class(kind) and not self.names.loaded.isdisjoint(vars(kind))
        )

    def _slots_of(self, thing: Any, label: str, is_read: bool) -> list[Slots]:
        """Watches it. If the code `is_read`ing its contents, then also however large it is."""
        if id(thing) not in self._seen:
            self._seen[id(thing)] = thing, [*self._contents_of(thing, label)]
            self._seen[id(thing)][1].extend(self._attributes_of(thing, label))
        if is_read and id(thing) in self._partly_seen:
            self._partly_seen.remove(id(thing))
            self._seen[id(thing)][1].extend(self._items_of(thing, label))
        if isinstance(thing, types.ModuleType) and is_users_module(thing.__name__):
            watched = self._of_modules.setdefault(id(thing), set())
            if names := self.names.loaded - watched:
                watched |= names
                read = functools.partial(kinds.some_of, vars(thing), names)
                slots = Slots(f"{label}.{{}}", read, vars(thing).update, True)
                self._seen[id(thing)][1].append(self._watch(slots))
        return self._seen[id(thing)][1]

    def _contents_of(self, thing: Any, label: str) -> Iterator[Slots]:
        kind = type(thing)
        if drawn := next((read for cls, read in _DRAWN.items() if isinstance(thing, cls)), None):
            put = next((put for cls, put in _SET.items() if isinstance(thing, cls)), None)
            if kind is not random.SystemRandom:
                write = (lambda items: put(thing, items[0])) if put else None
                self.generators.append(Slots(f"`{label}`", lambda: {0: drawn(thing)}, write))
        elif isinstance(thing, (*_CONTAINERS, tuple)) or _has_bytes(thing):
            if _is_large(thing):
                self._partly_seen.add(id(thing))
                yield self._watch(Slots(label, lambda: {0: len(thing)}))
            else:
                yield from self._items_of(thing, label)
        elif kind is types.FunctionType:
            if is_users_class(thing):
                for name, cell in zip(thing.__code__.co_freevars, thing.__closure__ or ()):
                    yield self._watch(kinds.cell_slots(name, cell))
                yield Slots(label, lambda: {0: thing.__defaults__, 1: thing.__kwdefaults__})
        elif kind in (staticmethod, classmethod, property):
            yield Slots(label, lambda: {0: thing.fget if kind is property else thing.__func__})
        elif kind is types.MethodType:
            yield Slots(label, lambda: {0: thing.__self__, 1: thing.__func__})
        elif kind is types.BuiltinMethodType and not isinstance(thing.__self__, types.ModuleType):
            yield Slots(label, lambda: {0: thing.__self__})
        elif kind is functools.partial:
            yield Slots(label, lambda: {0: thing.func, 1: thing.args, 2: thing.keywords})
        elif kind is contextvars.ContextVar:
            yield self._watch(Slots(label, lambda: {0: thing.get(None)}))
        elif kind is _CACHED_FUNCTION:
            self._caches.append((thing, thing.cache_info().misses))
        elif isinstance(thing, type) and is_users_class(thing):
            yield self._watch(kinds.class_slots(thing), vars(thing).values())

    def _items_of(self, thing: Any, label: str) -> Iterator[Slots]:
        item = f"{label}[{{}}]"
        if isinstance(thing, dict):
            named = f"{label}.{{}}" if all(isinstance(key, str) for key in thing) else item
            slots = Slots(
                named, lambda: thing, kinds.refill(thing), False, id(thing) in self._parts
            )
            yield self._watch(slots, thing.keys(), thing.values())
        elif isinstance(thing, _CONTAINERS):
            yield self._watch(
                Slots(item, lambda: dict(enumerate(thing)), kinds.refill(thing)), thing
            )
        elif isinstance(thing, tuple):
            yield Slots(item, lambda: dict(enumerate(thing)))
        elif not _is_large(thing):
            yield self._watch(kinds.byte_slots(thing, label))
        else:
            yield self._watch(Slots(label, lambda: {0: zlib.crc32(np.asarray(thing).tobytes())}))

    def _attributes_of(self, thing: Any, label: str) -> Iterator[Slots]:
        kind = type(thing)
        if is_users_class(kind) and (names := kinds.slot_names(kind)):
            yield self._watch(kinds.named_slots(thing, names, label))
        if kinds.has_watched_attributes(thing) and not isinstance(thing, type | types.ModuleType):
            own = vars(thing)
            self._parts.update(id(own[name]) for name in _PARTS_OF_A_LAYER if name in own)
            slots = Slots(f"{label}.{{}}", lambda: own, kinds.refill(own), True)
            yield self._watch(slots, own.values())
            yield Slots(label, lambda: dict(enumerate(kind.__mro__)))

    def _watch(self, slots: Slots, *views: Any) -> Slots:
        self.slots.append(slots)
        if not views:
            self._others.append(slots)
        for view in views:
            self._live.append(view)
            self._lengths.append(len(view))
            self._values.extend(view)
        return slots

    def _watch_outside(self, label: str, read: Callable[[], Any]) -> None:
        if label not in self._outside:
            self._outside.add(label)
            self._watch(Slots(label, lambda: {0: read()}))

    def _walk_globals(self, code: types.CodeType, table: dict[str, Any]) -> None:
        self._codes[code] = table
        used = CodeNames.globals_of(code)
        tables = [(table, used)]
        for module in (table.get(name) for name in used):
            if isinstance(module, types.ModuleType) and is_users_module(module.__name__):
                tables.append((vars(module), set(code.co_names)))
        for each, wanted in tables:
            if kept := wanted & each.keys():
                read = functools.partial(kinds.some_of, each, kept)
                for name, value in self._watch(
                    Slots("{}", read, each.update, are_named=True)
                ).then.items():
                    self._roots.append((name, value))
                    self._walk(value, name, 0)


def _open(
    state: PythonState, plain: Plain, file: Any, mode: str = "r", *args: Any, **kwargs: Any
) -> Any:
    if isinstance(file, str | os.PathLike) and set(mode) <= set("rbt"):
        path = os.path.abspath(file)
        state._watch_outside(path, lambda: _version_of(path))
    return plain(file, mode, *args, **kwargs)


PATCHES = (Patch("builtins io", "open", _open, "Notes the files that the model reads."),)


def _version_of(path: str) -> tuple[int, int, int] | None:
    with contextlib.suppress(OSError):
        found = os.stat(path)
        return found.st_ino, found.st_size, found.st_mtime_ns
    return None


def _has_bytes(thing: Any) -> bool:
    return isinstance(thing, np.ndarray | bytearray | array.array | ctypes.Array)


def _is_large(thing: Any) -> bool:
    return np.asarray(thing).nbytes > _MOST_BYTES if _has_bytes(thing) else len(thing) > _MOST_ITEMS


def line_that_changes(slots: Slots, run: Callable[[Any], object]) -> str | None:
    """Runs the model once more, line by line, until one of the values changes.

    `run` gets what sets a function for `sys.settrace`.
    """
    now = replace(slots)
    lines: list[str | None] = [None]
    is_found = False

    def on_line(frame: types.FrameType, event: str, argument: Any) -> Any:
        nonlocal is_found
        if is_found or not is_users(frame):
            return None
        if not (is_found := bool(now.changed())):
            # After a return, the rest of the caller's line runs.
            at = frame.f_back if event == "return" and frame.f_back else frame
            lines.append(users_line([(at, at.f_lineno)]) or lines[-1])
        return on_line

    with contextlib.suppress(Exception):
        run(lambda _: traced_by(on_line))
    return lines[-1]


@contextlib.contextmanager
def traced_by(function: OnCall | None) -> Iterator[None]:
    before = sys.gettrace()
    sys.settrace(function)
    try:
        yield
    finally:
        sys.settrace(before)
