"""Counts the rows that masks select."""

from collections.abc import Hashable, Mapping

from passes.analysis.batch_facts import BatchFact
from passes.analysis.shapes import Shapes
from passes.analysis.sizes import Extent, Size, as_size, likely, over, product, row_symbol, times
from passes.ir import ROWS, Op
from passes.ops.registry import rule_of

_DEPTH = 4  # of the ops that are compared to tell that two masks are equal


class Selections:
    def __init__(self, shapes: Shapes, facts: Mapping[str, BatchFact]) -> None:
        self.shapes, self.facts = shapes, facts
        self.made_by: dict[str, Op] = {}
        self.hidden: set[str] = set()  # the values inside control flow
        self._equal: dict[str, set[str]] = {}  # by a symbol's mask, the others that select alike

    def size(self, mask: str, elements: Extent) -> Extent:
        """How many of so many elements a mask with rows selects, when it is broadcast to them."""
        shapes, root = self.shapes, mask
        while self._keeps_order(root) and (source := self._copied_from(root)):
            root = source
        if not (ordered := self._keeps_order(root)):
            root = mask
        own = product(shapes.of[root])
        visible = None if root in self.hidden else root
        key = "selected by", self.identity(root)
        count = shapes.symbols.rows(key, likely(own), ordered=ordered, mask=visible)
        if (symbol := row_symbol(count)) and symbol.mask and visible not in (None, symbol.mask):
            self._equal.setdefault(symbol.mask, {symbol.mask}).add(root)
        return times(count, over(elements, own))

    def identity(self, name: str, depth: int = _DEPTH) -> Hashable:
        """Equal for values that the same ops compute from the same values."""
        op = self.made_by.get(name)
        if op is None or op.random or op.overwrites or not depth or op.type in ("if", "while"):
            return name
        operands = tuple(self.identity(each, depth - 1) for each in op.inputs)
        return op.type, repr(op.attrs), op.outputs.index(name), operands

    def counter(self, op: Op, size: Extent) -> Op | None:
        """For a mean over a dimension of this size, an op that counts its terms up to a factor."""
        symbol, name = row_symbol(size), f"{op.outputs[0]}@COUNT"
        if symbol is None or symbol is self.shapes.symbols.batch:
            return None
        if symbol.mask:
            return op.beside("count_nonzero", [self._behind(op, symbol.mask)], name)
        parts = [as_size(part) for part, _ in symbol.parts]
        masks = [self._behind(op, self._counted_by(part)) for part in parts]
        if parts and all(masks) and all(part.lengths == parts[0].lengths for part in parts):
            factors = tuple(float(part.coefficient) for part in parts)
            if all(mask == ROWS or self.facts[mask].feed_only for mask in masks):
                return op.beside("count_rows", masks, name, factors=factors)
        return op.beside("count_elements", op.inputs[:1], name)

    def _behind(self, op: Op, mask: str) -> str:
        """Of the masks that equal this one, the op's own. Another may be on a later stage."""
        pending, seen = list(op.inputs) if mask in self._equal else [], set(op.inputs)
        for name in pending:
            if name in self._equal[mask]:
                return name
            if maker := self.made_by.get(name):
                pending += [each for each in maker.inputs if each not in seen]
                seen.update(maker.inputs)
        return mask

    def _counted_by(self, size: Size) -> str:
        symbol = row_symbol(size)
        return ROWS if symbol is self.shapes.symbols.batch else (symbol and symbol.mask) or ""

    def _keeps_order(self, name: str) -> bool:
        """Whether a value's elements come row after row."""
        fact, shape = self.facts[name], self.shapes.of[name]
        symbol = None if fact.axis is None else row_symbol(shape[fact.axis])
        return bool(
            symbol and symbol.ordered and product(shape[: fact.axis]) == (fact.outer or 1) == 1
        )

    def _copied_from(self, name: str) -> str | None:
        """The mask that this one is a reshaped, broadcast or cast copy of."""
        op = self.made_by.get(name)
        if op is None or not rule_of(op.type).keeps_order:
            return None
        source, types = op.inputs[0], self.shapes.types
        is_exact = types[source].dtype == "bool" or types[name].dtype in (
            "bool",
            types[source].dtype,
        )
        return source if is_exact and self._keeps_order(source) else None
