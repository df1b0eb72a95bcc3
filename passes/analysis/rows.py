"""Follows the rows of a batch through one op, by its rule."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from passes.analysis import sizes
from passes.analysis.batch_facts import BatchFact, Kind, MixesRows, Why
from passes.analysis.selections import Selections
from passes.analysis.sizes import Extent, alike, as_declared, has_rows, over, product, times
from passes.ir import Op
from passes.ops import structures as s
from passes.ops.dims import Dims


class RowDimension(NamedTuple):
    size: Extent
    outer: Extent | None


class RowAxis(NamedTuple):
    axis: int
    outer: Extent | None


class RowFlow:
    """Raises MixesRows unless each row's results come from that row alone, or are summed."""

    def __init__(
        self, op: Op, dims: Dims, inputs: Sequence[BatchFact], selections: Selections
    ) -> None:
        self.op, self.dims, self.inputs, self.selections = op, dims, list(inputs), selections
        self.shapes = selections.shapes
        self.given = [self.shapes.of.get(name, ()) for name in op.inputs]
        self.labels: dict[str, RowDimension] = {}  # those that have rows
        self.summed: RowDimension | None = None  # if the first result is a sum over them
        self.needs_declared_rows = False  # it works only on the declared number of rows
        self.used_indexes: set[int] = set()  # the operands that point at rows, as they should
        self.results: list[RowAxis | None] = [None] * len(op.outputs)
        self._follow()
        for name, result in zip(op.outputs, self.results):
            axes = [n for n, size in enumerate(self.shapes.of.get(name, ())) if has_rows(size)]
            if result and (axes != [result.axis] or not sizes.row_symbol(self._size(name, result))):
                raise MixesRows(Why.PAIRS_ROWS)

    def _size(self, name: str, result: RowAxis) -> Extent:
        return self.shapes.of[name][result.axis]

    def _follow(self) -> None:
        structure, first = self.dims.structure, self.inputs[0] if self.inputs else None
        if isinstance(structure, s.Reshape) and first and first.kind is Kind.ROWS:
            self.results[0] = self._reshape(first)
            return
        if isinstance(structure, s.TensorArray):
            self.results[0] = self._array(structure)
            return
        if isinstance(structure, s.Sort) and first and first.kind is Kind.ROWS:
            self.results = [self._sorted(first)] * len(self.results)
            return
        self._collect()
        if not self.op.outputs:  # an assertion
            return
        if not self.labels:
            self.results[0] = self._made_from_sizes()
            return
        self._check_constants()
        self._check_indexes()
        label = next(iter(self.labels))
        if isinstance(structure, s.Select):
            self.results[0] = self._select(structure, label)
            return
        for index, labels in enumerate(self.dims.outputs):
            if kept := [n for n, each in enumerate(labels) if each in self.labels]:
                self.results[index] = RowAxis(kept[0], self.labels[str(labels[kept[0]])].outer)
        self._restructure(label)
        if self.results[:1] == [None]:
            if not self.dims.summed.issuperset(self.labels):
                raise MixesRows(Why.ALONG_ROWS)
            self.summed = self.labels[label]

    def _collect(self) -> None:
        joined = self._structure_label(s.Concat)
        for position, fact in enumerate(self.inputs):
            if fact.kind is not Kind.ROWS:
                continue
            labels = self.dims.inputs[position]
            label = labels[fact.axis] if fact.axis is not None and labels else None
            if label is None and position in self.dims.unread:
                continue
            if label is None or label in self.dims.needed:
                raise MixesRows(Why.ALONG_ROWS)
            own = RowDimension(self.given[position][fact.axis or 0], fact.outer)
            known = self.labels.setdefault(label, own)
            if label != joined and not _line_up(own, known):
                raise MixesRows(Why.PAIRS_ROWS)
            if known.outer is None:
                self.labels[label] = own

    def _structure_label(self, kind: type[s.Concat | s.Divide | s.Interleave]) -> str | None:
        structure = self.dims.structure
        if not isinstance(structure, kind):
            return None
        return (self.dims.outputs if kind is s.Concat else self.dims.inputs)[0][structure.axis]

    def _check_constants(self) -> None:
        """What lies along the rows, and has none, must not tell one place from another."""
        joined = self._structure_label(s.Concat)
        for position, fact in enumerate(self.inputs):
            if fact.kind is Kind.ROWS:
                continue
            for axis, (label, size) in enumerate(
                zip(self.dims.inputs[position], self.given[position])
            ):
                if label in self.labels and (size != 1 or label == joined):
                    rows = self.labels[label]
                    self.needs_declared_rows = size == as_declared(rows.size)
                    if not self.needs_declared_rows or not (axis in fact.flat or fact.axis == axis):
                        raise MixesRows(Why.BY_PLACE)
                    self._promote(position, axis, rows)

    def _promote(self, position: int, axis: int, rows: RowDimension) -> None:
        """Under fixed rows, code makes constants such as zeros([rows, 4]) or arange(rows)."""
        fact, shape = self.inputs[position], self.given[position]
        pointer = fact.pointer if fact.axis == axis else None
        if pointer:
            pointer = replace(pointer, size=times(pointer.size, over(rows.size, shape[axis])))
        self.inputs[position] = BatchFact(Kind.ROWS, axis, rows.outer, pointer)
        self.given[position] = (*shape[:axis], rows.size, *shape[axis + 1 :])

    def _check_indexes(self) -> None:
        """An index along the rows must stay in its own row. Its rows then go with the data's."""
        linked = set()
        for index in self.dims.indexes:
            if index.label not in self.labels:
                continue
            rows, labels = self.labels[index.label], self.dims.inputs[index.operand]
            fact = self.inputs[index.operand]
            if fact.kind is Kind.INVARIANT and fact.pointer and fact.axis is not None:
                size = self.given[index.operand][fact.axis]
                own = RowDimension(
                    times(self.shapes.batch, over(size, as_declared(self.shapes.batch))), 1
                )
                self.labels[str(labels[fact.axis])], self.needs_declared_rows = own, True
                self._promote(index.operand, fact.axis, own)
                for result in range(len(self.op.outputs)):
                    self._resize(labels[fact.axis], own.size, result)
                fact = self.inputs[index.operand]
            pointer, width = fact.pointer, self.given[index.operand][-1:]
            column = (
                None if index.column is None or width == (1,) else (len(labels) - 1, index.column)
            )
            if fact.kind is not Kind.ROWS or not pointer or pointer.column != column:
                raise MixesRows(Why.INDEX)
            if not alike(pointer.size, rows.size) or not _line_up(
                RowDimension(pointer.size, pointer.outer), rows
            ):
                raise MixesRows(Why.INDEX)
            self.used_indexes.add(index.operand)
            linked.add(labels[fact.axis or 0])
        if (
            isinstance(structure := self.dims.structure, s.Unselect)
            and structure.label in self.labels
        ):
            mask = self.op.inputs[structure.mask]
            if self.inputs[structure.mask].kind is not Kind.ROWS:
                raise MixesRows(Why.BY_PLACE)
            selected = self.selections.size(mask, product(self.shapes.of[mask]))
            if not _line_up(RowDimension(selected, 1), self.labels[structure.label]):
                raise MixesRows(Why.PAIRS_ROWS)
            linked.add(structure.label)
        elif isinstance(structure, s.Unselect) and self._has_several(structure.label):
            raise MixesRows(Why.BY_PLACE)
        if len(self.labels.keys() - linked) > 1:
            raise MixesRows(Why.PAIRS_ROWS)
        if linked:
            self._check_constants()

    def _has_several(self, label: str) -> bool:
        pairs = (pair for each in zip(self.dims.inputs, self.given) for pair in zip(*each))
        return any(own == label and size != 1 for own, size in pairs)

    def _resize(self, label: str | None, size: Extent, index: int) -> None:
        name, labels = self.op.outputs[index], self.dims.outputs[index]
        if label in labels and name not in self.op.inputs:
            pairs = zip(labels, self.shapes.of[name])
            self.shapes.of[name] = tuple(size if own == label else old for own, old in pairs)

    def _restructure(self, label: str) -> None:
        """For ops that join, cut or repeat the very dimension that has the rows."""
        structure, rows, result = self.dims.structure, self.labels[label], self.results[0]
        new: list[RowDimension] = []
        if label == self._structure_label(s.Concat):
            axes = [fact.axis or 0 for fact in self.inputs]
            parts = [RowDimension(x[n], f.outer) for x, n, f in zip(self.given, axes, self.inputs)]
            new = [self._joined(parts)]
        elif isinstance(structure, s.Divide) and label == self._structure_label(s.Divide):
            new = self._split(rows, structure)
        elif isinstance(structure, s.Slice):
            new = self._sliced(label, structure)
        elif isinstance(structure, s.Interleave) and label == self._structure_label(s.Interleave):
            new = [self._interleaved(rows)] if structure.slot not in self.op.attrs else []
        elif result and isinstance(structure, s.Tile | s.Sized):
            size = self._size(self.op.outputs[0], result)
            new = [
                self._tiled(rows, size)
                if isinstance(structure, s.Tile)
                else self._sized(rows, size)
            ]
        for index, each in enumerate(new):
            if (kept := self.results[index]) is None:
                raise MixesRows(Why.PICKS_ROWS)
            self._resize(label, each.size, index)
            self.results[index] = RowAxis(kept.axis, each.outer)

    def _sliced(self, label: str, structure: s.Slice) -> list[RowDimension]:
        """Empty if only other dimensions are cut."""
        found, reads_sizes = [], any(fact.kind is Kind.SIZE for fact in self.inputs)
        for number, axis in enumerate(structure.axes):
            bounds = self.shapes.bounds(self.op, number, self.given[0][axis])
            if self.dims.inputs[0][axis] == label:
                found = [self._between(self.labels[label], bounds)]
            elif reads_sizes and (not bounds or any(map(has_rows, bounds))):
                raise MixesRows(Why.BATCH_SIZE)
        return found

    @staticmethod
    def _tiled(rows: RowDimension, size: Extent) -> RowDimension:
        if has_rows(copies := over(size, rows.size)):
            raise MixesRows(Why.BATCH_SIZE)
        return RowDimension(size, rows.outer and times(rows.outer, copies))

    def _sized(self, rows: RowDimension, size: Extent) -> RowDimension:
        """The op is told the size of the dimension that has the rows."""
        if alike(size, as_declared(rows.size)):
            self.needs_declared_rows |= not has_rows(size)
            return rows
        if has_rows(over(size, rows.size)) or not _line_up(RowDimension(size, None), rows):
            raise MixesRows(Why.BATCH_SIZE)
        return RowDimension(size, rows.outer)

    def _joined(self, parts: Sequence[RowDimension]) -> RowDimension:
        outers = [part.outer or 1 for part in parts]
        blocks = {over(part.size, outer) for part, outer in zip(parts, outers)}
        if len(blocks) == 1 and all(isinstance(outer, int) for outer in outers):
            count = sum(outer for outer in outers if isinstance(outer, int))
            return RowDimension(times(blocks.pop(), count), count)
        return RowDimension(self.shapes.symbols.joined(parts), 1)

    def _parts(self, rows: RowDimension) -> list[RowDimension]:
        """The runs of a dimension that each have something of every row."""
        if parts := self.shapes.symbols.parts_of(rows.size):
            return [RowDimension(*part) for part in parts]
        count = rows.outer if isinstance(rows.outer, int) else 1
        return [RowDimension(over(rows.size, count), 1)] * count if count > 1 else [rows]

    def _between(self, rows: RowDimension, bounds: Sequence[Extent | None] | None) -> RowDimension:
        parts = self._parts(rows)
        edges: list[Extent] = [0, *(self._joined(parts[: n + 1]).size for n in range(len(parts)))]
        found = []
        for bound in bounds or (None,):
            at = [n for n, edge in enumerate(edges) if bound in (edge, as_declared(edge))]
            if not at:
                raise MixesRows(Why.PICKS_ROWS)
            self.needs_declared_rows |= bound != edges[at[0]]
            found.append(at[0])
        chosen = parts[found[0] : found[1]]
        if not chosen:
            raise MixesRows(Why.PICKS_ROWS)
        return chosen[0] if len(chosen) == 1 else self._joined(chosen)

    def _split(self, rows: RowDimension, structure: s.Divide) -> list[RowDimension]:
        count = len(self.op.outputs)
        asked = self.shapes.asked(self.op, structure.slot) if structure.slot else None
        sections = asked or [over(rows.size, count)] * count
        if (structure.slot and not asked) or -1 in sections[:-1]:
            raise MixesRows(Why.PICKS_ROWS)
        edges = [self.shapes.symbols.total(sections[:n]) for n in range(count)]
        return [self._between(rows, bounds) for bounds in pairwise([*edges, rows.size])]

    def _interleaved(self, rows: RowDimension) -> RowDimension:
        """Each row says how often it is repeated."""
        if self.inputs[1].kind is not Kind.ROWS:
            raise MixesRows(Why.BY_PLACE)
        symbol = sizes.row_symbol(rows.size)
        ordered = bool(symbol and symbol.ordered and (rows.outer or 1) == 1)
        key = "repeated by", self.selections.identity(self.op.inputs[1])
        return RowDimension(
            self.shapes.symbols.rows(key, sizes.likely(rows.size), ordered=ordered), 1
        )

    def _made_from_sizes(self) -> RowAxis:
        structure, name = self.dims.structure, self.op.outputs[0]
        axes = [n for n, size in enumerate(self.shapes.of[name]) if has_rows(size)]
        if not axes or not isinstance(structure, s.Sized | s.Tile | s.Range):
            raise MixesRows(Why.BATCH_SIZE)
        label = self.dims.outputs[0][axes[0]]
        if label in self.dims.needed or (
            isinstance(structure, s.Sized) and self._has_several(str(label))
        ):
            raise MixesRows(Why.BY_PLACE)
        is_even = not isinstance(structure, s.Range) and not self._has_several(str(label))
        return RowAxis(axes[0], None if is_even else 1)

    def _select(self, structure: s.Select, label: str) -> RowAxis:
        name, mask = self.op.outputs[0], self.op.inputs[structure.mask]
        by_label: dict[str | None, Extent] = {}
        for labels, shape in zip(self.dims.inputs, self.given):
            by_label.update(pair for pair in zip(labels, shape) if by_label.get(pair[0], 1) == 1)
        order = max(self.dims.inputs, key=len)
        before = product(by_label[each] for each in order[: order.index(label)])
        if self.inputs[structure.mask].kind is Kind.ROWS:
            size = self.selections.size(mask, product(by_label.values()))
            outer: Extent | None = 1
            symbol = sizes.row_symbol(size)
            if before != 1 and symbol and symbol.ordered:  # broadcasting has put others first
                size = self.shapes.symbols.rows(name, sizes.likely(size), ordered=False)
        elif before == 1:
            size = times(self.labels[label].size, self.shapes.symbols.length(("selected by", mask)))
            outer = self.labels[label].outer
        else:
            raise MixesRows(Why.BY_PLACE)
        self.shapes.of[name] = (size, *self.shapes.of[name][1:])
        return RowAxis(0, outer)

    def _sorted(self, fact: BatchFact) -> RowAxis:
        """The entries are in an order of their own, until a sort of their places undoes that."""
        if fact.axis is None or not sizes.row_symbol(size := self.given[0][0]):
            raise MixesRows(Why.ALONG_ROWS)
        if fact.pointer:
            rows = RowDimension(fact.pointer.size, fact.pointer.outer)
        else:
            key = "sorted by", self.op.outputs[0]
            rows = RowDimension(self.shapes.symbols.rows(key, sizes.likely(size), ordered=False), 1)
        self.shapes.of.update(dict.fromkeys(self.op.outputs, (rows.size,)))
        return RowAxis(0, rows.outer)

    def _reshape(self, fact: BatchFact) -> RowAxis:
        """Finds the dimension in which the rows are still a factor."""
        before, name = self.given[0], self.op.outputs[0]
        symbol = None if fact.axis is None else sizes.row_symbol(before[fact.axis])
        if symbol is None:
            raise MixesRows(Why.RESHAPE)
        rows, after = sizes.Size.of(symbol), self.shapes.of[name]
        ahead = times(product(before[: fact.axis]), fact.outer or 1)
        count: Extent = rows
        found = _axis_with(rows, after, ahead)
        if found is None and symbol.declared:  # the new shape may spell the rows out as a number
            count, after = as_declared(rows), tuple(map(as_declared, after))
            found = _axis_with(count, after, ahead)
        if found is None:
            raise MixesRows(Why.RESHAPE)
        axis, outer = found
        self.needs_declared_rows = count is not rows
        own = times(over(after[axis], count), rows)
        self.shapes.of[name] = (*after[:axis], own, *after[axis + 1 :])
        if alike(outer, 1) or sum(sizes.as_size(outer).lengths.values()) < 0:
            outer = 1
        return RowAxis(axis, None if fact.outer is None and outer == 1 else outer)

    def _array(self, structure: s.TensorArray) -> RowAxis:
        source = self.inputs[structure.operand]
        fact = source if source.kind is Kind.ROWS else self.inputs[0]
        axes = {each.axis for each in self.inputs if each.kind is Kind.ROWS}
        others = self.inputs[structure.operand + 1 :]  # the places in the array
        if fact.axis is None or fact.axis == structure.joined_at or len(axes) > 1:
            raise MixesRows(Why.ARRAY)
        if any(each.kind in (Kind.ROWS, Kind.SIZE) for each in others):
            raise MixesRows(Why.ARRAY)
        if fact is not source:  # a constant among the elements that have rows
            self.shapes.of[self.op.outputs[0]] = self.given[0]
        shift = structure.stacked_at is not None and structure.stacked_at <= fact.axis
        return RowAxis(fact.axis + shift, fact.outer)


def _axis_with(rows: Extent, shape: Sequence[Extent], ahead: Extent) -> tuple[int, Extent] | None:
    """The dimension that has the rows as a factor, and the factor that comes before them in it.

    In the order of the elements, the sizes before the rows multiply to `ahead`.
    """
    for axis, size in enumerate(shape):
        outer = over(ahead, product(shape[:axis]))
        inner = over(size, times(outer, rows))
        if has_rows(size) == has_rows(rows) and all(map(sizes.may_be_whole, (outer, inner))):
            return axis, outer
    return None


def _line_up(a: RowDimension, b: RowDimension) -> bool:
    """Whether each entry of two dimensions of one size belongs to the same row."""
    if a == b:
        return True
    ratio = sizes.as_size(over(a.size, b.size))
    same_rows = not ratio.rows and (ratio.coefficient == 1 or bool(ratio.lengths))
    if a.outer is None or b.outer is None or alike(a.outer, b.outer):
        return same_rows
    return (
        same_rows
        and 1 not in (a.outer, b.outer)
        and bool(sizes.as_size(over(a.outer, b.outer)).lengths)
    )
