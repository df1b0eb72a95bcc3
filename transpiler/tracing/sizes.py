"""Stand-ins for the Python numbers that eager code gets from `x.shape` and `x.item()`."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import paddle

from transpiler.bindings import pir
from transpiler.tracing.callers import is_users, users_line

Shape = tuple[int, ...]
_Value = paddle.pir.Value


class UnknownSize(Exception):
    """A size that only the data decide, such as that of a masked selection."""


class Decision(NamedTuple):
    """The value of a tensor that Python has read."""

    array: np.ndarray
    reads_contents: bool  # of the inputs, and not only their sizes


@dataclass
class Reads:
    """What the code asks for, in order."""

    shapes: list[Shape] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)


@dataclass
class Sizes:
    """What eager code would see of one batch."""

    inputs: Mapping[str, Shape]
    find_reads: Callable[[], Reads] = Reads
    earlier: Sequence[Decision] = ()  # those of an earlier run, which a later one keeps to
    arrays: Mapping[str, np.ndarray] = field(default_factory=dict)  # with all replicas' rows
    own: Mapping[str, np.ndarray] = field(default_factory=dict)  # this replica's

    @functools.cached_property
    def reads(self) -> Reads:
        """Finding them takes a trace."""
        return self.find_reads()

    def sample(self, name: str) -> np.ndarray:
        """An input in that shape. Its rows are repeated if they are too few."""
        array, shape = self.arrays.get(name, self.own[name]), self.inputs[name]
        if array.shape == shape or not array.size:
            return array if array.size else np.zeros(shape, array.dtype)
        places = [np.minimum(np.arange(n), own - 1) for n, own in zip(shape, array.shape)]
        return array[np.ix_(np.arange(shape[0]) % len(array), *places[1:])]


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

    def read(self, value: pir.Value, how: str) -> Any: ...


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
        if self.is_known and is_users(sys._getframe(1)):
            return hash(self.decided(self.formula))
        return super().__hash__()

    @property
    def python_type(self) -> type:
        dtype = pir.dtype_name(self.dtype)
        return bool if dtype == "bool" else float if "float" in dtype else int

    @property
    def is_known(self) -> bool:
        """Whether the sizes of the inputs decide it."""
        return _is_known(self.formula, self.run.sizes)

    def decided(self, formula: Formula | None, is_count: bool = False) -> Any:
        assert formula is not None
        outcome = formula(self.run.sizes)
        self.run.guards.append(Guard(formula, outcome, users_line(), is_count))
        return outcome

    def __bool__(self) -> bool:
        return bool(self._as(bool, "__bool__"))

    def __index__(self) -> int:
        return int(self._as(int, "__int__"))

    __int__ = __index__

    def __float__(self) -> float:
        return float(self._as(float, "__float__"))

    def _as(self, kind: type, how: str) -> Any:
        if self.is_known:
            return self.decided(_applied(kind, self), is_count=kind is int)
        return self.run.read(self, how)

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return Number(_Value(self).abs(), self.run, _applied(abs, self))

    def __round__(self, digits: int | None = None) -> Any:
        if not self.is_known:
            return round(self.run.read(self, "item"), digits)
        return self.decided(_applied(round, self, digits), is_count=digits is None)

    def __format__(self, spec: str = "") -> str:
        if self.is_known and is_users(sys._getframe(1)):
            return format(self.decided(self.formula), spec)
        return "<traced number>"

    __repr__ = __str__ = __format__


def _is_known(formula: Formula | None, sizes: Sizes) -> bool:
    try:
        return formula is not None and formula(sizes) is not None
    except UnknownSize:
        return False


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
        if is_comparison and is_users(sys._getframe(1)) and _is_known(formula, self.run.sizes):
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
