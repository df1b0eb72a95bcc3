"""Sizes with symbols, so that the batch's rows are never taken for a length."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction


@dataclass(frozen=True, eq=False)
class Symbol:
    """A size that is known only at run time. Unless it counts rows, all micro-batches share it."""

    likely: float  # for the planner's estimates
    counts_rows: bool = False
    # The rest is for those that count rows.
    declared: int | None = None  # the value that inputs of a fixed size give it
    ordered: bool = True  # the micro-batches' entries, one after the other, are the batch's
    additive: bool = True  # the micro-batches' values add up to the batch's
    mask: str | None = None  # it counts the elements that this value selects
    parts: tuple[tuple[Extent, Extent | None], ...] = ()  # or these, joined: size and outer size


@dataclass(frozen=True)
class Size:
    """A product of symbols."""

    coefficient: Fraction
    powers: frozenset[tuple[Symbol, int]]

    @staticmethod
    def of(symbol: Symbol) -> Size:
        return Size(Fraction(1), frozenset([(symbol, 1)]))

    @functools.cached_property
    def rows(self) -> dict[Symbol, int]:
        return {symbol: power for symbol, power in self.powers if symbol.counts_rows}

    @property
    def lengths(self) -> dict[Symbol, int]:
        return {symbol: power for symbol, power in self.powers if not symbol.counts_rows}


Extent = int | Size


def has_rows(extent: Extent | None) -> bool:
    return isinstance(extent, Size) and bool(extent.rows)


def row_symbol(extent: Extent | None) -> Symbol | None:
    """The one count of rows that a size is in proportion to."""
    rows = extent.rows if isinstance(extent, Size) else {}
    return next(iter(rows)) if list(rows.values()) == [1] else None


def times(a: Extent, b: Extent, power: int = 1) -> Extent:
    """a * b ** power."""
    if isinstance(a, int) and isinstance(b, int) and power == 1:
        return a * b
    first, second = as_size(a), as_size(b)
    powers = Counter(dict(first.powers))
    powers.update({symbol: own * power for symbol, own in second.powers})
    coefficient = first.coefficient * (second.coefficient or Fraction(power < 0)) ** power
    return _simplest(coefficient, frozenset((s, n) for s, n in powers.items() if n))


def over(a: Extent, b: Extent) -> Extent:
    return times(a, b, -1)


def product(extents: Iterable[Extent]) -> Extent:
    total: Extent = 1
    for extent in extents:
        total = times(total, extent)
    return total


def plus(a: Extent, b: Extent, sign: int = 1) -> Extent | None:
    """a + sign * b, if that is a product of symbols."""
    first, second = as_size(a), as_size(b)
    if first.powers != second.powers and 0 not in (a, b):
        return None
    powers = first.powers or second.powers
    return _simplest(first.coefficient + sign * second.coefficient, powers)


def as_size(extent: Extent) -> Size:
    return Size(Fraction(extent), frozenset()) if isinstance(extent, int) else extent


def as_declared(extent: Extent) -> Extent:
    """With the number in the place of the batch's symbol, if the inputs fix it."""
    for symbol, power in as_size(extent).rows.items():
        if symbol.declared:
            extent = times(times(extent, Size.of(symbol), -power), symbol.declared, power)
    return extent


def alike(a: Extent, b: Extent) -> bool:
    """Whether two sizes are equal, if lengths that have different symbols are."""
    if a == b:
        return True
    ratio = as_size(over(a, b))
    return not ratio.rows and ratio.coefficient == 1 and not sum(ratio.lengths.values())


def may_be_whole(extent: Extent) -> bool:
    """Whether a size with no rows can be a whole number. Lengths are taken to fit as they must."""
    size = as_size(extent)
    degree = sum(size.lengths.values())
    if degree:
        return not size.rows and (degree > 0 or size.coefficient > 1)
    return not size.rows and size.coefficient.denominator == 1


def likely(extent: Extent) -> float:
    size = as_size(extent)
    factors = sorted(max(symbol.likely, 1e-9) ** power for symbol, power in size.powers)
    return float(size.coefficient) * math.prod(factors)


def _simplest(coefficient: Fraction, powers: frozenset[tuple[Symbol, int]]) -> Extent:
    is_number = not coefficient or (not powers and coefficient.denominator == 1)
    return int(coefficient) if is_number else Size(coefficient, powers)
