"""Sees the calls of Layers and of chosen functions, and gives each a name that later runs share."""

import contextlib
import functools
import inspect
import types
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import paddle

from transpiler.bindings.patching import Patch, Plain, applied

# It gets the Layer or function, what calls that for real, and the arguments.
Handler = Callable[[Any, Plain, tuple[Any, ...], dict[str, Any]], Any]
_DRAWING = "rand randn randint randperm uniform normal bernoulli multinomial rand_like randn_like "
_DRAWING += "randint_like nn.functional.dropout"
_handlers: list[Handler] = []


class Sites:
    """A site is the chain of calls that leads to one, such as "/blocks.0#1/blocks.0.mlp#1"."""

    def __init__(self, paths: Mapping[int, str]) -> None:
        self._paths, self.current = paths, ""
        self.counts: Counter[str] = Counter()

    @contextlib.contextmanager
    def entered(self, callee: Any) -> Iterator[str]:
        name = getattr(callee, "__qualname__", None) or type(callee).__name__
        outer, stem = self.current, f"{self.current}/{self._paths.get(id(callee), name)}"
        self.counts[stem] += 1
        self.current = f"{stem}#{self.counts[stem]}"
        try:
            yield self.current
        finally:
            self.current = outer


@contextlib.contextmanager
def intercepted(functions: Collection[Any], handler: Handler) -> Iterator[None]:
    """Within another such block, it only takes that one's place."""
    with contextlib.ExitStack() as undo:
        if not _handlers:
            undo.enter_context(applied(PATCHES, None))
            for function in (*functions, *_drawing_functions()):
                undo.callback(setattr, function, "__code__", function.__code__)
                function.__code__ = _detour_for(function)
        _handlers.append(handler)
        undo.callback(_handlers.pop)
        yield


def is_intercepting() -> bool:
    return bool(_handlers)


def function_of(frame: types.FrameType) -> Any:
    """The function of a module or of a class that is running, if its calls can be seen."""
    code = frame.f_code
    is_lazy = code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE)
    if code.co_freevars or is_lazy or code.co_name == "__init__":
        return None
    classes = (each for each in frame.f_globals.values() if isinstance(each, type))
    for table in (frame.f_globals, *map(vars, classes)):
        if (member := table.get(code.co_name)) is not None:
            function = inspect.unwrap(member, stop=lambda f: getattr(f, "__code__", None) is code)
            if inspect.isfunction(function) and function.__code__ is code:
                return function
    return None


def call_of_layer(_: None, plain: Plain, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _handlers[-1](layer, functools.partial(plain, layer), args, kwargs)


PATCHES = (Patch("paddle.nn.Layer", "__call__", call_of_layer, "Finds regions, and skips calls."),)


@functools.cache
def _drawing_functions() -> list[Any]:
    """A region cannot draw their numbers again, so it is handed those too."""
    found = (functools.reduce(getattr, name.split("."), paddle) for name in _DRAWING.split())
    own = {inspect.unwrap(each) for each in found}
    return [each for each in own if inspect.isfunction(each) and not each.__closure__]


def _detour_for(function: Any) -> types.CodeType:
    """Code for the function itself, which reaches the callers that have imported it by name."""
    plain = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    plain.__kwdefaults__ = function.__kwdefaults__

    def handle(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return _handlers[-1](function, plain, args, kwargs)

    constants = (handle if each == "handle" else each for each in _detour.__code__.co_consts)
    return _detour.__code__.replace(co_consts=tuple(constants))


def _detour(*args: Any, **kwargs: Any) -> Any:
    handle: Any = "handle"  # a constant, since it runs with another module's globals
    return handle(args, kwargs)
