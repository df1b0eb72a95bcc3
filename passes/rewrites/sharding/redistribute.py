"""Turns each change of a value's placement on one axis into the op that makes it.

| From, to   | Replicated | Shard          | Partial |
|------------|------------|----------------|---------|
| Replicated |            | reshard        | reshard |
| Shard      | all_gather | all_to_all     | reshard |
| Partial    | all_reduce | reduce_scatter |         |

A replica's `Rows` are made by cut_rows and joined by all_gather. What its share of the rows
scales is changed by rescale. Rows are `Dispatched` by dispatch, and come back by combine.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from passes.analysis.dataflow import gradients_in
from passes.ir import GLOBAL_ROWS, REPLICA_ROWS, Op, Program
from passes.mesh import AXIS_RINGS
from passes.rewrites.builder import Builder
from passes.sections import BW, B, F, Section, W
from passes.sharding import (
    AVERAGE,
    OWN,
    PARTIAL,
    REPLICATED,
    UNSHARDED,
    Dispatched,
    Owned,
    Placement,
    Rows,
    Scaled,
    Shard,
)

# The sections that can use what another has made.
_LASTS_FOR: dict[Section | None, tuple[Section, ...]] = {F: (F, B, BW, W), B: (B, W)}
_SUFFIXES: dict[Placement, str] = {REPLICATED: "WHOLE", PARTIAL: "PARTIAL"}


class Redistributor(Builder):
    """Knows each value's placement on one axis, and adds the ops that change it."""

    def __init__(self, program: Program, axis: str, ring_id: int | None = None) -> None:
        super().__init__(program)
        self.ring_id = AXIS_RINGS[axis] if ring_id is None else ring_id
        self.axis, self.shardings = axis, dict(program.shardings)
        recorded = ((name, each.on(axis)) for name, each in program.shardings.items())
        self.declared = {name: each for name, each in recorded if each not in (REPLICATED, OWN)}
        self.partial: set[tuple[int, str]] = set()  # with the pipeline rank
        self._copies: dict[str, list[tuple[Op, Placement]]] = defaultdict(list)
        self._counts: Counter[str] = Counter()

    def placement(self, where: Op, name: str) -> Placement:
        if self.partial and (self.program.rank_of(where), name) in self.partial:
            return PARTIAL
        return self.declared.get(name, REPLICATED)

    def declare(self, name: str, placement: Placement) -> None:
        if self.declared.get(name) != placement:
            self.declared[name], before = placement, self.shardings.get(name, UNSHARDED)
            self.shardings[name] = before.with_placement(self.axis, placement)

    def note(self, where: Op, name: str, placement: Placement) -> None:
        """An op has written `name`."""
        if not name:
            return
        self._copies.pop(name, None)
        self.partial.discard((self.program.rank_of(where), name))
        if placement is PARTIAL:
            self.partial.add((self.program.rank_of(where), name))
        elif placement is not REPLICATED:
            self.declare(name, placement)

    def fresh(self, name: str, suffix: str) -> str:
        """A name for a value of the same type, and the same placements on the other axes."""
        new = stem = f"{name}@{suffix}"
        while new in self.types:
            self._counts[stem] += 1
            new = f"{stem}.{self._counts[stem]}"
        self.types[new] = self.types[name]
        others = self.shardings.get(name, UNSHARDED).with_placement(self.axis, REPLICATED)
        if others.is_sharded:
            self.shardings[new] = replace(others, pipeline=())
        return new

    def emit(
        self,
        where: Op,
        type: str,
        inputs: Sequence[str],
        results: dict[str, Placement],
        **attrs: Any,
    ) -> None:
        op = where.beside(type, inputs, *results, **attrs)
        self.ops.append(replace(op, sublayer=where.sublayer))
        for name, placement in results.items():
            self.note(where, name, placement)

    def redistribute(
        self, where: Op, sources: Sequence[str], results: dict[str, Placement], **attrs: Any
    ) -> None:
        """Gives each source's value a result's name and placement, all in one collective.

        So all must make the same kind of change. A partial sum that becomes replicated keeps its
        name. `attrs` may give a ring that reaches further, or a type for the wire.
        """
        found, wanted = self.placement(where, sources[0]), next(iter(results.values()))
        attrs = {"ring_id": self.ring_id, **attrs}
        if isinstance(wanted, Dispatched):
            self.emit(
                where, "dispatch", (wanted.route, self._gated(where, *sources)), results, **attrs
            )
        elif isinstance(found, Dispatched):
            self.emit(where, "combine", (found.route, *sources), results, **attrs)
        elif isinstance(found, Owned) and wanted is REPLICATED:
            self.emit(where, "reshard", sources, results, axis=self.axis, partial=True)
            self.add_up(where, *results)
        elif isinstance(found, Scaled):
            operands = GLOBAL_ROWS, REPLICA_ROWS, *sources
            self.emit(where, "rescale", operands, results, powers=found.powers)
        elif isinstance(wanted, Scaled) or found is AVERAGE:
            powers = wanted.powers if isinstance(wanted, Scaled) else (1,)
            self.emit(
                where, "rescale", (REPLICA_ROWS, GLOBAL_ROWS, *sources), results, powers=powers
            )
        elif isinstance(wanted, Rows):
            self.emit(where, "cut_rows", sources, results)
        elif wanted is PARTIAL or found is REPLICATED:
            how = {"partial": wanted is PARTIAL, "tokens": _is_of_tokens(found, wanted)}
            set_ones = {name: True for name, is_set in how.items() if is_set}
            self.emit(where, "reshard", sources, results, axis=self.axis, **set_ones)
        elif found is PARTIAL:
            type = "all_reduce" if wanted is REPLICATED else "reduce_scatter"
            self.emit(where, type, sources, results, **attrs)
        elif wanted is not REPLICATED:
            self.emit(where, "all_to_all", sources, results, **attrs)
        elif results.keys() <= self.program.state.keys():  # which must stay in its own memory
            self.emit(where, "all_gather_into", [*results, *sources], results, **attrs)
        else:
            self.emit(where, "all_gather", sources, results, **attrs)

    def add_up(self, where: Op, *names: str, **attrs: Any) -> None:
        for name in names:
            self.note(where, name, PARTIAL)
        self.redistribute(where, names, dict.fromkeys(names, REPLICATED), **attrs)

    def placed_as(self, where: Op, name: str, wanted: Placement, own: bool = False) -> str:
        """The name of the value with that placement. With `own`, the op may overwrite it."""
        found = self.placement(where, name)
        if found == wanted:
            return name
        assert found is not PARTIAL, "a partial sum is added up where it arises"
        if not own and (copy := self._copy_at(where, name, wanted)):
            return copy
        source = name
        if not _is_one_step(found, wanted):
            source = self.placed_as(where, name, REPLICATED)
        suffix = "THERE" if isinstance(wanted, Dispatched) else _SUFFIXES.get(wanted, "PART")
        result = self.fresh(name, "BACK" if isinstance(found, Dispatched) else suffix)
        self.redistribute(where, [source], {result: wanted})
        if not own:
            self._copies[name].append((self.ops[-1], wanted))
        return result

    def _gated(self, where: Op, name: str) -> str:
        """An expert adds up the gradients of several replicas at once, so each applies its gate."""
        scaling = self.program.scaling
        if not (scaling.factor and scaling.may_be_zero and name in self._gradients):
            return name
        gated = self.fresh(name, "GATED")
        self.emit(where, "gated", (name, scaling.factor), {gated: REPLICATED})
        return gated

    @functools.cached_property
    def _gradients(self) -> set[str]:
        return gradients_in(self.program)

    def finish(self, **changes: Any) -> Program:
        return super().finish(shardings=self.shardings, **changes)

    def _copy_at(self, where: Op, name: str, wanted: Placement) -> str | None:
        for op, placement in self._copies[name]:
            same_place = (op.stage, op.rank) == (where.stage, where.rank)
            lasts = where.section in _LASTS_FOR.get(op.section, (op.section,))
            own = self.declared.get(name)
            if wanted is REPLICATED and (_is_of_tokens(own) or isinstance(own, Owned)):
                lasts = where.section == op.section  # or else all tokens or experts would be kept
            if placement == wanted and same_place and lasts:
                return op.outputs[0]
        return None


def _is_of_tokens(*placements: Placement | None) -> bool:
    return any(isinstance(each, Shard) and each.length for each in placements)


def _is_one_step(found: Placement, wanted: Placement) -> bool:
    """Any other change goes by way of the whole value."""
    if REPLICATED in (found, wanted):
        return True
    if not isinstance(found, Shard):
        return isinstance(found, Owned) and wanted is PARTIAL
    return wanted is PARTIAL or (isinstance(wanted, Shard) and wanted.dim != found.dim)
