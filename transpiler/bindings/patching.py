"""Replaces an attribute of Paddle's."""

import contextlib
import functools
import inspect
import pkgutil
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

Plain = Callable[..., Any]  # Paddle's own function
_ABSENT = object()


class Patch(NamedTuple):
    """Calls go to `handler`, which gets the first owner's own function and then the arguments.

    Of a property it replaces the getter.
    """

    owners: str  # dotted names, with spaces between
    attribute: str
    handler: Callable[..., Any]
    reason: str

    def apply(self, *context: Any) -> None:
        """The handler gets `context` before all else."""
        for owner, name, replacement in self.replacements(*context):
            setattr(owner, name, replacement)

    def replacements(self, *context: Any) -> list[tuple[Any, str, Any]]:
        owners = [pkgutil.resolve_name(name) for name in self.owners.split()]
        new = _wrapped(owners[0], self.attribute, self.handler, context)
        return [(owner, self.attribute, new) for owner in owners]


class Patches(Patch):
    """For all functions whose names match a pattern. The handler also gets the name."""

    def replacements(self, *context: Any) -> list[tuple[Any, str, Any]]:
        return [
            (owner, name, _wrapped(owner, name, self.handler, (*context, name)))
            for owner in map(pkgutil.resolve_name, self.owners.split())
            for name in filter(re.compile(self.attribute).fullmatch, list(vars(owner)))
            if self.takes(getattr(owner, name))
        ]

    takes = staticmethod(inspect.isroutine)


class BuiltIns(Patches):
    """For those of them that are written in C++."""

    @staticmethod
    def takes(function: Any) -> bool:
        return callable(function) and inspect.isbuiltin(inspect.unwrap(function))


def _wrapped(owner: Any, name: str, handler: Callable[..., Any], context: tuple[Any, ...]) -> Any:
    replaced, plain = inspect.getattr_static(owner, name, None), getattr(owner, name, None)
    if inspect.isgetsetdescriptor(replaced):  # a property of a class that is written in C
        replaced = property(replaced.__get__, replaced.__set__)
    if isinstance(replaced, property):
        plain = replaced.fget

    @functools.wraps(plain or handler)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return handler(*context, plain, *args, **kwargs)

    if isinstance(replaced, property):
        return property(patched, replaced.fset)
    if inspect.isclass(owner) and getattr(plain, "__self__", None) is owner:
        return classmethod(patched)
    return staticmethod(patched) if isinstance(replaced, staticmethod) else patched


Lift = Callable[[], contextlib.AbstractContextManager[None]]


@contextlib.contextmanager
def applied(patches: Iterable[Patch], context: Any) -> Iterator[Lift]:
    """For the length of a block. What it gives lifts them again, for an inner one."""
    changes: list[tuple[Any, str, Any, Any]] = []

    def undo() -> None:
        for owner, name, old, _ in reversed(changes):
            if old is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, old)

    @contextlib.contextmanager
    def lifted() -> Iterator[None]:
        undo()
        try:
            yield
        finally:
            for owner, name, _, new in changes:
                setattr(owner, name, new)

    try:
        for owner, name, new in (each for patch in patches for each in patch.replacements(context)):
            old = vars(owner).get(name, _ABSENT)
            setattr(owner, name, new)
            changes.append((owner, name, old, new))
        yield lifted
    finally:
        undo()
