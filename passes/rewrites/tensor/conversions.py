"""Gives an op its operands as it needs them: whole, split, or as partial sums."""

from collections import Counter, defaultdict
from dataclasses import replace

from passes.ir import Op, Program
from passes.mesh import TENSOR_RING
from passes.rewrites.builder import Builder
from passes.sections import BW, B, F, W
from passes.splits import PARTIAL, WHOLE, Split, Spread

_LASTS_FOR = {F: (F, B, BW, W), B: (B, W)}  # the sections that can use what another has made


class Conversions(Builder):
    """Knows how each value lies, and adds the ops that change that."""

    def __init__(self, program: Program, splits: dict[str, Split]) -> None:
        super().__init__(program)
        self.splits = splits
        self.partial: set[tuple[int, str]] = set()  # with the pipeline rank
        self._made: dict[str, list[tuple[Op, Spread]]] = defaultdict(list)
        self._counts: Counter[str] = Counter()

    def spread(self, where: Op, name: str) -> Spread:
        is_partial = (self.program.rank_of(where), name) in self.partial
        return PARTIAL if is_partial else self.splits.get(name, WHOLE)

    def note(self, where: Op, name: str, spread: Spread) -> None:
        """An op has written `name`."""
        if not name:
            return
        self._made.pop(name, None)
        self.partial.discard((self.program.rank_of(where), name))
        if isinstance(spread, Split):
            self.splits[name] = spread
        elif spread is PARTIAL:
            self.partial.add((self.program.rank_of(where), name))

    def fresh(self, name: str, suffix: str) -> str:
        """A name for a value of the same type."""
        new = stem = f"{name}@{suffix}"
        while new in self.types:
            self._counts[stem] += 1
            new = f"{stem}.{self._counts[stem]}"
        self.types[new] = self.types[name]
        return new

    def emit(self, where: Op, type: str, inputs: tuple[str, ...], name: str, to: Spread) -> Op:
        op = replace(where.beside(type, inputs, name), replica=where.replica)
        self.ops.append(replace(op, sublayer=where.sublayer))
        self.note(where, name, to)
        return op

    def add_up(self, where: Op, *names: str) -> None:
        op = where.beside("all_reduce", names, *names, ring_id=TENSOR_RING)
        self.ops.append(replace(op, replica=where.replica, sublayer=where.sublayer))
        for name in names:
            self.note(where, name, WHOLE)

    def converted(self, where: Op, name: str, wanted: Spread, own: bool = False) -> str:
        """The name of the value, lying as wanted. With `own`, the op may overwrite it."""
        found = self.spread(where, name)
        if found == wanted:
            return name
        assert found is not PARTIAL, "a partial sum is added up where it arises"
        for op, spread in () if own else self._made[name]:
            same_place = (op.stage, op.rank, op.replica) == (where.stage, where.rank, where.replica)
            lasts = where.section in _LASTS_FOR.get(op.section, (op.section,))  # type: ignore[arg-type]
            if spread == wanted and same_place and lasts:
                return op.outputs[0]
        if isinstance(wanted, Split):
            whole = self.converted(where, name, WHOLE)
            op = self.emit(where, "take_part", (whole,), self.fresh(name, "PART"), wanted)
        else:
            type = "as_addend" if found is WHOLE else "pad_part"
            op = self.emit(where, type, (name,), self.fresh(name, wanted.name), PARTIAL)
            if wanted is WHOLE:
                self.add_up(where, *op.outputs)
        if not own:
            self._made[name].append((op, wanted))
        return op.outputs[0]
