"""Finds where a trace differs from what eager code does, by comparing it with other traces."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from transpiler.bindings import pir
from transpiler.frontend.attributes import is_random, plain_attributes, source_line
from transpiler.tracing.recording import VIEWS, Recording
from transpiler.tracing.untraceable import Untraceable

_CONSTANTS = ("pd_op.full_int_array", "pd_op.full")
_TAKES_MINUS_ONE = (
    "The function of Paddle's that this calls computes with a size that is free in a pipeline, and "
    "would take it for -1"
)
_WRITE_IT_OUT = "Write it out with simpler ops, using x.shape."
Described = Sequence[tuple[pir.Operation, dict[str, Any]]]  # ops with their attributes


def described(ops: Iterable[pir.Operation]) -> Described:
    return [(op, op.attrs()) for op in ops]


class Digests:
    """Equal for values that are computed alike, in however many calls of the model."""

    def __init__(self, run: Recording) -> None:
        self._run = run
        self._of: dict[int, bytes] = {}
        self._varying: set[int] = set()  # the values that may differ from step to step
        self.sources: dict[bytes, str | None] = {}  # of the latest call's ops, in order

    def of_call(self, ops: Described, results: Iterable[Any]) -> bytes:
        """Covers the results, and the changes to state."""
        # What an earlier call left behind is no longer what this one would compute.
        for known in self._varying - {*self._run.inputs, *self._run.state_names}:
            self._of[known] = b"stale"
        names = self._run.state_names
        writers = {op.id(): written for op, _ in ops if (written := _written(op) & names.keys())}
        learning = (value for value in self._run.state.values() if not value.stop_gradient)
        self._varying.update(self._run.inputs, map(pir.identity, learning), *writers.values())
        self.sources = {}
        digests = {op.id(): self._add(op, attrs) for op, attrs in ops}
        found = [self._digest(each) if pir.is_value(each) else repr(each) for each in results]
        return _hash(found, [digests[number] for number in writers])

    def varies(self, value: pir.Value) -> bool:
        return pir.identity(value) in self._varying

    def _digest(self, value: pir.Value) -> bytes:
        known = pir.identity(value)
        name = self._run.inputs.get(known) or self._run.state_names.get(known)
        return name.encode() if name else self._of.get(known, b"")

    def _add(self, op: pir.Operation, attrs: dict[str, Any]) -> bytes:
        operands = [value for value in op.operands_source() if value.initialized()]
        inner = described(pir.nested_ops(op)) if op.num_regions() else []
        # Paddle lists what a block captures in no fixed order.
        operands += sorted(pir.captured_values(op), key=self._digest) if inner else []
        own = [(each.name(), plain_attributes(raw)) for each, raw in [(op, attrs), *inner]]
        digest = _hash(own, attrs.get("stop_gradient"), [self._digest(each) for each in operands])
        varies = any(is_random(name.removeprefix("pd_op."), plain) for name, plain in own) or (
            op.name() not in pir.SHAPES
            and not self._varying.isdisjoint(map(pir.identity, operands))
        )
        for index, result in enumerate(op.results()):
            self._of[pir.identity(result)] = digest + b"%d" % index
            if varies:
                self._varying.add(pir.identity(result))
        if operands:
            self.sources.setdefault(digest, _line(attrs))
        return digest


def check_overwrites(run: Recording, ops: Described, results: Iterable[Any]) -> None:
    """An eager view sees a later change to its base, and a base sees one to its view."""
    returned = {pir.identity(each) for each in results if pir.is_value(each)}
    for old, last_op, source in run.overwrites:
        is_state = pir.identity(old) in run.state_names
        for alias in _aliases(old, last_op):
            if is_state and alias.is_same(old):
                continue
            later = (op for op in alias.all_used_ops() if op.id() > last_op)
            outlives = pir.identity(alias) in returned or pir.identity(alias) in run.state_names
            if outlives or any(op.name() not in pir.SHAPES for op in later):
                raise Untraceable(
                    "This changes a tensor in place that shares its memory with another, as a "
                    "slice or a reshape does, and the other is used afterwards",
                    source,
                    "Assign to the whole tensor, as in x[i, j] = y, or clone() first.",
                )
    for op, attrs in ops:
        for result, operand in pir.overwritten_operands(op).items():
            old = op.operand_source(operand)
            if op.result(result).stop_gradient or pir.identity(old) in run.state_names:
                continue
            if any(user.id() > op.id() for user in old.all_used_ops()):
                raise Untraceable(
                    f"`{op.name()}` works in place, and a trace would lose its gradient",
                    _line(attrs),
                    "Use its result in place of its operand.",
                )


def free_size_faults(free: Described, fixed: Described) -> Iterator[Untraceable]:
    """Paddle's own Python sees -1 for a free size, and may compute with it unawares.

    So what a line of Paddle's builds must have the constants and the shapes that it has in a trace
    whose sizes are all known.
    """
    for op, attrs in free:
        if _asks_for_unknown_size(op):
            yield Untraceable(_TAKES_MINUS_ONE, _line(attrs), _WRITE_IT_OUT)
    known = defaultdict(set)
    for place, fact in _facts(fixed):
        known[place].add(fact)
    for place, (constants, shape) in _facts(free):
        if place in known and not any(
            all(own in ("None", their) for own, their in zip(constants, theirs))  # None: a size
            and _may_be_equal(shape, their_shape)
            for theirs, their_shape in known[place]
        ):
            yield Untraceable(_TAKES_MINUS_ONE, source_line(place[1:]), _WRITE_IT_OUT)


def _asks_for_unknown_size(op: pir.Operation) -> bool:
    """Such as a draw of -1 rows."""
    if not (op.num_results() and op.result(0).initialized()):
        return False
    if pir.type_of(op.result(0)).is_static:
        return False
    makers = [value.get_defining_op() for value in op.operands_source() if value.initialized()]
    if not all(each and each.name() in _CONSTANTS for each in makers):
        return False
    return any(-1 in each.attrs()["value"] for each in makers if each.name() == _CONSTANTS[0])


def _facts(ops: Described) -> Iterator[tuple[tuple[str, ...], tuple[Any, ...]]]:
    """For each op that gives floats: its frames from the user's on, its constants and its shape."""
    floats = {}
    for op, attrs in ops:
        if not (op.num_results() and op.result(0).initialized()):
            continue
        type = pir.type_of(op.result(0))
        frames = [line for line in attrs.get("op_callstack", ()) if line.startswith("  File")]
        if type.is_float and op.name() == "pd_op.full" and not frames:  # another op's argument
            floats[pir.identity(op.result(0))] = attrs["value"]
        users = (index for index in reversed(range(len(frames))) if source_line([frames[index]]))
        if type.is_float and (start := next(users, None)) is not None:
            operands = (floats.get(pir.identity(value)) for value in op.operands_source())
            constants = attrs.get("value"), attrs.get("bias"), *operands
            yield (op.name(), *frames[start:]), (tuple(map(repr, constants)), type.shape)


def _may_be_equal(one: Sequence[int], other: Sequence[int]) -> bool:
    return len(one) != len(other) or all(a == b or -1 in (a, b) for a, b in zip(one, other))


def _aliases(value: pir.Value, last_op: int) -> Iterator[pir.Value]:
    """The value, its bases and their views. The parts of one split do not overlap."""
    seen, waiting = set(), [value]
    while waiting:
        yield (value := waiting.pop())
        maker = value.get_defining_op()
        if maker and maker.name() in VIEWS and maker.id() not in seen:
            seen.add(maker.id())
            waiting.append(maker.operand_source(0))
        for user in value.all_used_ops():
            is_view = user.name() in VIEWS and user.operand_source(0).is_same(value)
            if is_view and user.id() <= last_op and user.id() not in seen:
                seen.add(user.id())
                waiting += [result for result in user.results() if result.initialized()]


def _written(op: pir.Operation) -> set[int]:
    return {
        pir.identity(each.operand_source(index))
        for each in pir.walk([op])
        for index in pir.overwritten_operands(each).values()
    }


def _line(attrs: dict[str, Any]) -> str | None:
    return source_line(attrs.get("op_callstack", ()))


def _hash(*parts: Any) -> bytes:
    return hashlib.blake2s(repr(parts).encode(), digest_size=16).digest()
