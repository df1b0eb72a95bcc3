"""Replaces an attribute of Paddle's."""

import contextlib
import functools
import inspect
import pkgutil
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

Plain = Callable[..., Any]  # Paddle's own function


class Patch(NamedTuple):
    """Calls go to `handler`, which gets the first owner's own function and then the arguments."""

    owners: str  # dotted names, with spaces between
    attribute: str
    handler: Callable[..., Any]
    reason: str

    def apply(self, *context: Any) -> Any:
        """Returns what it replaced. The handler gets `context` before all else."""
        owners = [pkgutil.resolve_name(name) for name in self.owners.split()]
        plain: Any = getattr(owners[0], self.attribute, None)
        replaced = inspect.getattr_static(owners[0], self.attribute, None)

        @functools.wraps(plain or self.handler)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return self.handler(*context, plain, *args, **kwargs)

        is_static = isinstance(replaced, staticmethod)
        for owner in owners:
            setattr(owner, self.attribute, staticmethod(patched) if is_static else patched)
        return replaced


@contextlib.contextmanager
def applied(patches: Iterable[Patch], context: Any) -> Iterator[None]:
    """For the length of a block. Each patch has one owner."""
    with contextlib.ExitStack() as undo:
        for patch in patches:
            owner = pkgutil.resolve_name(patch.owners)
            undo.callback(setattr, owner, patch.attribute, patch.apply(context))
        yield
