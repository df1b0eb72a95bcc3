"""Makes the symbols of one program, so that sizes that must be equal get the same."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from passes.analysis.sizes import Extent, Size, Symbol, as_size, has_rows, likely, plus

ASSUMED_SIZE = 128  # for estimates, where nothing tells a length


class Symbols:
    def __init__(self, rows: int, declared: int | None) -> None:
        """A micro-batch is likely to have `rows` rows."""
        self.batch = Symbol(rows, counts_rows=True, declared=declared)
        self._known: dict[Hashable, Size] = {}

    def length(self, key: Hashable, likely: float = ASSUMED_SIZE, **fields: Any) -> Size:
        if key not in self._known:
            self._known[key] = Size.of(Symbol(likely, **fields))
        return self._known[key]

    def rows(self, key: Hashable, likely: float, **fields: Any) -> Size:
        return self.length(key, likely, counts_rows=True, **fields)

    def joined(self, parts: Sequence[tuple[Extent, Extent | None]]) -> Size:
        """The rows of parts that lie one after the other."""
        flat = tuple(inner for part in parts for inner in self.parts_of(part[0]) or [part])
        total = sum(likely(size) for size, _ in flat)
        return self.rows(tuple(size for size, _ in flat), total, ordered=False, parts=flat)

    @staticmethod
    def parts_of(extent: Extent) -> tuple[tuple[Extent, Extent | None], ...]:
        whole = (symbol for symbol in as_size(extent).rows if Size.of(symbol) == extent)
        return next((symbol.parts for symbol in whole), ())

    def total(self, extents: Iterable[Extent]) -> Extent | None:
        total: Extent | None = 0
        for extent in extents:
            total = None if total is None else self.add(total, extent)
        return total

    def add(self, a: Extent, b: Extent, sign: int = 1) -> Extent | None:
        """a + sign * b. It is None for the likes of n - 1, which micro-batches cannot share out."""
        if (exact := plus(a, b, sign)) is not None:
            return exact
        if not has_rows(a) and not has_rows(b):
            return self.length(("+", a, b, sign), likely(a) + sign * likely(b))
        return self.joined([(a, 1), (b, 1)]) if has_rows(a) and has_rows(b) and sign > 0 else None
