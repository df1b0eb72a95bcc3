"""Stops a trace at the lines that its plan names, and at those that read what a region changes."""

import dis
import functools
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from transpiler.bindings import pir
from transpiler.frontend.attributes import short_path
from transpiler.tracing.callers import is_users
from transpiler.tracing.regions.fallback import Fallback
from transpiler.tracing.regions.plan import Cause
from transpiler.tracing.sizes import Number
from transpiler.tracing.slots import Variable

_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_CONST")
_ADDING = ("append", "extend", "add")


class _Use(NamedTuple):
    name: str
    line: int
    owner: str | None  # the local variable whose attribute it is
    is_write: bool  # as in `self.calls += 1`, whose value goes nowhere else


class WatchedLines:
    """For `sys.settrace`."""

    def __init__(self, fallback: Fallback) -> None:
        plan = self._plan = fallback.plan
        self._run, self._fallback = fallback.run, fallback
        self._sources = {*plan.refused, *plan.repeated, *plan.symbolic} - {None}
        self._files = {str(each).rpartition(":")[0] for each in self._sources}
        self._variables: dict[str, list[Variable]] = defaultdict(list)
        for variable in plan.volatile.values():
            self._variables[variable.name].append(variable)
        self._shadowed: dict[str, Any] = {}  # the globals in which `int` is ours

    def __call__(self, frame: FrameType, event: str, argument: Any) -> Any:
        self._shadowed.pop("int", None)
        if not (self._sources or self._variables) or not is_users(frame):
            return None
        is_named = short_path(frame.f_code.co_filename) in self._files
        is_user = any(use.name in self._variables for use in _uses_in(frame.f_code))
        return self._on_line if is_named or is_user else None

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        self._shadowed.pop("int", None)
        if event != "line":
            return self._on_line
        plan, source = self._plan, f"{short_path(frame.f_code.co_filename)}:{frame.f_lineno}"
        if source in plan.refused:
            self._run.refuse(plan.refused[source])
        if source in plan.repeated:
            self._fallback.repeat(Cause(plan.repeated[source], source))
        if source in plan.symbolic and "int" not in frame.f_globals:
            self._shadowed, frame.f_globals["int"] = frame.f_globals, self._as_int
        for use in _uses_in(frame.f_code):
            if use.line == frame.f_lineno and (variable := self._meant_by(use, frame)):
                cause = f"`{variable.label}` changes with each call of the model"
                if use.is_write:
                    self._fallback.repeat(Cause(cause, source))
                else:
                    self._fallback.refuse_shared(variable.label, Cause(cause, source))
        return self._on_line

    def _meant_by(self, use: _Use, frame: FrameType) -> Variable | None:
        candidates = self._variables.get(use.name, ())
        own = getattr(frame.f_locals.get(use.owner or ""), "__dict__", {}) if candidates else {}
        for variable in candidates:
            is_anothers = variable.slots.are_attributes and variable.slots.read() is not own
            if use.name not in own or not is_anothers:
                return variable
        return None

    def _as_int(self, x: Any = 0, *base: int) -> Any:
        if not pir.is_value(x):
            return int(x, *base)
        return Number(pir.ops.cast(x.detach().reshape([]), pir.data_type("int64")), self._run)


@functools.cache
def _uses_in(code: CodeType) -> list[_Use]:
    return list(_find_uses(code))


def _find_uses(code: CodeType) -> Iterator[_Use]:
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    lines = {at: line or 0 for start, end, line in code.co_lines() for at in range(start, end, 2)}
    for before, step, after in zip([steps[0], *steps], steps, steps[1:]):
        if step.opname in _LOADS and isinstance(step.argval, str):
            is_attribute = step.opname in _LOADS[:2] and before.opname == "LOAD_FAST"
            is_write = before.opname in ("COPY", "DUP_TOP") or after.argval in _ADDING
            owner = before.argval if is_attribute else None
            yield _Use(step.argval, lines[step.offset], owner, is_write)
