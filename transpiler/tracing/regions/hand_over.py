"""Chooses the calls that stay traced when the rest of their caller becomes a region."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NoReturn

import paddle

from transpiler.bindings import pir
from transpiler.bindings.patching import Plain
from transpiler.frontend.attributes import is_random
from transpiler.tracing import nests
from transpiler.tracing.effects import values_within
from transpiler.tracing.recording import Recording
from transpiler.tracing.regions.plan import Cause
from transpiler.tracing.slots import ABSENT

_PLAIN = (paddle.pir.Value, paddle.Tensor, paddle.nn.Layer, str, int, float, type(None))


@dataclass(eq=False)
class TracedCall:
    """Its nests are copies, which later changes in place do not reach."""

    callee: Any
    function: Plain
    site: str
    parent: TracedCall | None
    arguments: dict[str, Any]  # "args" and "kwargs"
    state: dict[str, Any]  # by label, the variables that the trace had changed by then
    has_grad: bool
    start: int  # the id of the last op before it
    end: int | None = None  # and of its own last one, once it has returned
    result: Any = None
    changes: dict[str, Any] = field(default_factory=dict)  # that it has made to those variables
    may_be_skipped: bool = True  # it has no other effect
    repeats: Cause | None = None  # a line of its own that must run at each step
    children: list[TracedCall] = field(default_factory=list)

    def __iter__(self) -> Iterator[TracedCall]:
        yield self
        for child in self.children:
            yield from child


class OutOfReach:
    """Stands for an object that a region has returned. Code that uses it must join that region."""

    __slots__ = ("_kind", "_op", "_run")

    def __init__(self, run: Recording, kind: str, op: int) -> None:
        self._run, self._kind, self._op = run, kind, op

    def _refuse(self, *_: Any) -> NoReturn:
        cause = f"This uses a {self._kind} that an eager region has made"
        self._run.refuse(cause, since=self._op, until=self._op - 1)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    __bool__ = __len__ = __getitem__ = __eq__ = __float__ = __array__ = _refuse


def refuse_out_of_reach(nest: Any) -> None:
    for leaf in nests.leaves([nest]).values():
        if isinstance(leaf, OutOfReach):
            leaf._refuse()


def frozen(nest: Any) -> Any:
    def copied(_: Any, leaf: Any) -> Any:
        return paddle.pir.Value(leaf) if type(leaf) is paddle.pir.Value else leaf

    return nests.map_leaves(copied, [nest])[0]


def are_alike(one: Any, other: Any) -> bool:
    """Whether two nests hold the very same things."""

    def identities(nest: Any) -> dict[Any, Any]:
        leaves = nests.leaves([nest]).items()
        return {trail: pir.identity(x) if pir.is_value(x) else id(x) for trail, x in leaves}

    return one is other or identities(one) == identities(other)


def hides_values(nest: Any) -> bool:
    """Such as in a closure, where no tensor can be put in their place."""
    leaves = nests.leaves([nest]).values()
    return any(
        isinstance(x, OutOfReach) or values_within(x)
        for x in leaves
        if not isinstance(x, _PLAIN) and x is not ABSENT
    )


def handed_over(
    call: TracedCall, run: Recording, until: int, frames: Sequence[FrameType]
) -> list[TracedCall]:
    """Of those that have ended by the op `until`. The region repeats all that lies between them."""
    held = _values_in_locals(frames)
    found = list(_outermost(call, until, held))
    for op in run.block.ops:
        is_between = not any(each.start < op.id() <= (each.end or 0) for each in found)
        if call.start < op.id() <= until and is_between and not _can_be_repeated(op):
            found = [each for each in found if (each.end or 0) < op.id()]
            break
    while found and not nests.values_in([found[-1].result]):
        found.pop()
    return found


def _outermost(call: TracedCall, until: int, held: Sequence[pir.Value]) -> Iterator[TracedCall]:
    for child in call.children:
        is_done = child.end is not None and child.end <= until and child.may_be_skipped
        if is_done and not _leaks(child, held) and not hides_values([child.result, child.changes]):
            yield child
        else:
            yield from _outermost(child, until, held)


def _leaks(call: TracedCall, held: Sequence[pir.Value]) -> bool:
    """Whether its callers have got a value from it by another way, as through a hook."""
    given = set(map(pir.identity, nests.values_in([call.result, call.changes])))
    makers = (each.get_defining_op() for each in held if pir.identity(each) not in given)
    return any(
        op and op.num_operands() and call.start < op.id() <= (call.end or 0) for op in makers
    )


def _values_in_locals(frames: Sequence[FrameType]) -> list[pir.Value]:
    found = []
    for local in (each for frame in frames for each in frame.f_locals.values()):
        with contextlib.suppress(RecursionError):
            found += nests.values_in([local])
    return found


def _can_be_repeated(op: pir.Operation) -> bool:
    if op.num_regions() or is_random(op.name().removeprefix("pd_op."), op.attrs()):
        return False
    return not any(op.operand_source(n).persistable for n in pir.overwritten_operands(op).values())
