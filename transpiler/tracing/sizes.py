"""Stand-ins for the Python numbers that eager code gets from `x.shape` and `x.item()`."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np
import paddle

from transpiler.bindings import pir
from transpiler.tracing.callers import is_users, users_line

Shape = tuple[int, ...]
_Value = paddle.pir.Value
ON_DATA = (
    "This needs a tensor's value in Python, which a trace does not have. Keep to tensors: choose "
    "with paddle.where or paddle.static.nn.cond, and compute with Paddle's ops or with .item()."
)


class UnknownSize(Exception):
    """A size that only the data decide, such as that of a masked selection."""


@dataclass
class Sizes:
    """The shapes that eager code would see for one batch."""

    inputs: Mapping[str, Shape]
    find_reads: Callable[[], Sequence[Shape]]

    @functools.cached_property
    def reads(self) -> Sequence[Shape]:
        """Each shape that the code asks for, in order. Finding them takes a trace."""
        return self.find_reads()


Formula = Callable[[Sizes], Any]


class Guard(NamedTuple):
    """The trace is right for the batches for which the formula gives this outcome."""

    formula: Formula
    outcome: Any
    source: str | None
    is_count: bool  # the number went into the graph's structure, so micro-batches must share it

    def holds(self, sizes: Sizes) -> bool:
        try:
            return bool(self.formula(sizes) == self.outcome)
        except (UnknownSize, LookupError, ArithmeticError):
            return False


class Guarding(Protocol):
    guards: list[Guard]
    sizes: Sizes
    is_double: bool  # the model has float64 weights
    calls: int
    reads_earlier_number: bool

    def refuse(self, message: str) -> NoReturn: ...


class Number(_Value):  # type: ignore[misc, valid-type]
    """A 0-D value that acts as a Python number does: it takes the dtype of a tensor that it meets.

    One that depends on sizes alone has a formula. Python may then branch on it, under a guard.
    """

    def __init__(self, value: pir.Value, run: Guarding, formula: Formula | None = None) -> None:
        super().__init__(value)
        self.run, self._formula, self._call = run, formula, run.calls

    @property
    def formula(self) -> Formula | None:
        self.run.reads_earlier_number |= self._call != self.run.calls
        return self._formula

    def __hash__(self) -> int:
        if self.formula and is_users(sys._getframe(1)):
            return hash(self.decided(self.formula))
        return super().__hash__()

    @property
    def python_type(self) -> type:
        dtype = pir.dtype_name(self.dtype)
        return bool if dtype == "bool" else float if "float" in dtype else int

    def decided(self, formula: Formula | None, is_count: bool = False) -> Any:
        try:
            if formula is None:
                raise UnknownSize
            outcome = formula(self.run.sizes)
        except UnknownSize:
            self.run.refuse(ON_DATA)
        self.run.guards.append(Guard(formula, outcome, users_line(), is_count))
        return outcome

    def __bool__(self) -> bool:
        return bool(self.decided(_applied(bool, self)))

    def __index__(self) -> int:
        return int(self.decided(_applied(int, self), is_count=True))

    __int__ = __index__

    def __float__(self) -> float:
        return float(self.decided(self.formula))

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return Number(_Value(self).abs(), self.run, _applied(abs, self))

    def __round__(self, digits: int | None = None) -> Any:
        return self.decided(_applied(round, self, digits), is_count=digits is None)

    def __format__(self, spec: str = "") -> str:
        if self.formula and is_users(sys._getframe(1)):
            with contextlib.suppress(UnknownSize):
                self.formula(self.run.sizes)
                return format(self.decided(self.formula), spec)
        return "<traced number>"

    __repr__ = __str__ = __format__


def _applied(function: Callable[..., Any], *numbers: Any) -> Formula | None:
    formulas = [n.formula if isinstance(n, Number) else lambda _, n=n: n for n in numbers]
    known = [formula for formula in formulas if formula is not None]
    if len(known) < len(numbers):
        return None
    return lambda sizes: function(*(formula(sizes) for formula in known))


def _is_float(number: Any) -> bool:
    return pir.type_of(number).is_float if pir.is_value(number) else isinstance(number, float)


def _method(name: str, is_reflected: bool, is_comparison: bool) -> Callable[[Number, Any], Any]:
    function = getattr(operator, name)

    def method(self: Number, other: Any) -> Any:
        if isinstance(other, np.generic):
            other = other.item()
        if not isinstance(other, int | float | _Value | paddle.Tensor):
            return NotImplemented

        def in_order(mine: Any, theirs: Any) -> tuple[Any, Any]:
            return (theirs, mine) if is_reflected else (mine, theirs)

        if not isinstance(other, int | float | Number):
            keeps_own = _is_float(self) and "float" not in str(other.dtype)
            own = _Value(self) if keeps_own else _Value(self).astype(other.dtype)
            return function(*in_order(own, other.astype(own.dtype)))
        formula = _applied(function, *in_order(self, other))
        if is_comparison and formula and is_users(sys._getframe(1)):
            return self.decided(formula)
        operands = in_order(self, other)
        is_negative_power = name == "pow" and isinstance(operands[1], int) and operands[1] < 0
        dtype = "int64"
        if name == "truediv" or is_negative_power or any(map(_is_float, operands)):
            is_double = any(getattr(each, "dtype", None) == paddle.float64 for each in operands)
            dtype = "float64" if is_double or self.run.is_double else "float32"
        values = (_Value(n).astype(dtype) if isinstance(n, Number) else n for n in operands)
        return Number(function(*values), self.run, formula)

    return method


for _name in "add sub mul truediv floordiv mod pow".split():
    setattr(Number, f"__{_name}__", _method(_name, False, False))
    setattr(Number, f"__r{_name}__", _method(_name, True, False))
for _name in "eq ne lt le gt ge".split():
    setattr(Number, f"__{_name}__", _method(_name, False, True))
