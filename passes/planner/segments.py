"""Linearises the forward ops into segments, between any two of which a cut is legal.

The line follows the ops that depend on both the inputs and the weights. The others, such as a
transposed table, a mask or a reshaped label, join the segment of their first user.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from passes.analysis.dataflow import fed_ops, forward_ops, needed_for
from passes.errors import TranspileError
from passes.ir import EVERYWHERE, FORWARD, OPAQUE, Program, Trait
from passes.ops.experts import BY_EXPERT, experts_of
from passes.planner.timings import is_arithmetic

Cuts = tuple[int, ...]  # the first segment of each stage, and then the number of segments


@dataclass(frozen=True)
class Segments:
    """The lists run over the forward ops."""

    segment: Sequence[int]
    copied: Sequence[bool]  # computed on each stage that uses it
    marks: Sequence[int | None]  # by segment
    last_cut: int | None = None  # the latest that it may be, if the stages leave room for that

    @property
    def count(self) -> int:
        return len(self.marks)

    @classmethod
    def of_stages(cls, placed: Program, stages: int) -> Segments:
        """One segment for each stage of a program that needs no more cuts."""
        ops = forward_ops(placed)
        copied = [Trait.EVERYWHERE in op.traits for op in ops]
        return cls([op.stage or 0 for op in ops], copied, range(stages))

    def ranges(self, stages: int) -> list[range]:
        """Where each cut can be, if all marks are kept and no stage is empty."""
        low, high = [0] * (stages + 1), [self.count] * (stages + 1)
        low[stages], high[0] = self.count, 0
        if self.last_cut is not None and 0 < stages - 1 <= self.last_cut:
            high[stages - 1] = self.last_cut
        for segment, mark in enumerate(self.marks):
            if mark is not None:
                low[mark + 1] = max(low[mark + 1], segment + 1)
                high[mark] = min(high[mark], segment)
        for cut in range(stages):
            low[cut + 1] = max(low[cut + 1], low[cut] + 1)
            high[stages - cut - 1] = min(high[stages - cut - 1], high[stages - cut] - 1)
        return [range(first, last + 1) for first, last in zip(low, high)]

    def padded(self, stages: int) -> Segments:
        """With empty ones in front, if there are fewer than stages."""
        missing = max(stages - self.count, 0)
        shifted = [each + missing for each in self.segment]
        return Segments(shifted, self.copied, [*[None] * missing, *self.marks])

    def ending_with(self, graph: Program, key: int) -> Segments:
        """The last stage has all from this op on, unless more arithmetic follows it."""
        ops = forward_ops(graph)
        own = next(at for op, at in zip(ops, self.segment) if op.key == key)
        goes_on = any(at > own and is_arithmetic(op) for op, at in zip(ops, self.segment))
        return self if goes_on else replace(self, last_cut=own)

    def refuse_too_few(self, stages: int) -> None:
        if stages > self.count:
            raise TranspileError(
                f"The program cannot be cut into {stages} stages: it has only {self.count} "
                "parts that can run apart. Lower pipeline_degree or chunks."
            )
        if not all(self.ranges(stages)):
            raise TranspileError(
                f"The program cannot be cut into {stages} stages: its marks leave too few "
                "unmarked ops for the stages that have none. Mark fewer ops, renumber the marks, "
                "or lower pipeline_degree or chunks."
            )

    def marked(self, graph: Program, cuts: Cuts) -> Program:
        """The program with a mark on each forward op."""
        stage_of = [s for s in range(len(cuts) - 1) for _ in range(cuts[s], cuts[s + 1])]
        marks = (EVERYWHERE if copy else stage_of[s] for s, copy in zip(self.segment, self.copied))
        ops = [replace(op, stage=next(marks)) if op.role == FORWARD else op for op in graph.ops]
        # The guard that a layer was built under has had its say, and must not move a copied op.
        return graph.with_ops(ops, marks=frozenset())


def linearise(graph: Program, loss_weight: str | None = None) -> Segments:
    return _Line(graph, loss_weight).segments()


class _Line:
    """Ops are known by their index among the forward ops."""

    def __init__(self, graph: Program, loss_weight: str | None) -> None:
        self.graph, self.ops, self.loss_weight = graph, forward_ops(graph), loss_weight
        self.changed = {name for op in self.ops for name in op.overwrites}
        self.maker: dict[str, int] = {}
        self.sources: list[list[int]] = []
        self.users: list[list[int]] = [[] for _ in self.ops]
        # The values that depend on an input.
        self.fed = {n for op in fed_ops(graph) for n in op.outputs if n not in op.inputs}
        self.fed.update(graph.feeds)
        for index, op in enumerate(self.ops):
            self.sources.append([self.maker[name] for name in op.inputs if name in self.maker])
            for source in self.sources[index]:
                self.users[source].append(index)
            fresh = [name for name in op.outputs if name not in op.inputs]
            self.maker.update(dict.fromkeys(fresh, index))
        self.marks = self._marks()
        self.on_line = self._on_line()
        self.copied = self._copied()

    def segments(self) -> Segments:
        order = self._order()
        place = self._places(order)
        marks = [self.marks[index] for index in order] or [None]
        # A cut between two different marks is the user's, and the passes judge it.
        changes = _mark_changes(marks)
        depth = [0] * (len(marks) + 1)
        for group in self._inseparable(place, len(marks) - 1):
            first, last = min(group), max(group)
            if changes[first][0] >= changes[last][1]:
                depth[first + 1] += 1
                depth[last + 1] -= 1
        segment_at = [n - 1 for n in accumulate(int(not d) for d in accumulate(depth[:-1]))]
        segment_marks: list[int | None] = [None] * (segment_at[-1] + 1)
        for segment, mark in zip(segment_at, marks):
            if mark is not None:
                if segment_marks[segment] not in (None, mark):
                    raise TranspileError(
                        f"The ops between stages {segment_marks[segment]} and {mark} share state "
                        "or tensor arrays, so no cut fits between the marks. Give them one stage."
                    )
                segment_marks[segment] = mark
        return Segments([segment_at[each] for each in place], self.copied, segment_marks)

    def _marks(self) -> list[int | None]:
        """A layer that is built under a guard, and called under none, runs where it was built."""
        marks = [None if op.stage == EVERYWHERE or not op.inputs else op.stage for op in self.ops]
        if not self.graph.marks:
            return marks
        guarded = {n for op, mark in zip(self.ops, marks) if mark is not None for n in op.inputs}
        built = {
            name: state.stage
            for name, state in self.graph.state.items()
            if state.stage in self.graph.marks and name not in guarded
        }
        earliest = [0] * len(marks)
        for index, op in enumerate(self.ops):
            earliest[index] = max((earliest[each] for each in self.sources[index]), default=0)
            stages = [built.pop(name) or 0 for name in op.inputs if name in built]
            if op.stage is None and stages:
                marks[index] = max(*stages, earliest[index])
            elif op.random and op.stage != EVERYWHERE:
                marks[index] = op.stage
            earliest[index] = max(earliest[index], marks[index] or 0)
        return marks

    def _on_line(self) -> list[bool]:
        weighted = {name for name, state in self.graph.state.items() if state.kind == "parameter"}
        followed: set[str] = set()
        on_line = []
        for op, mark in zip(self.ops, self.marks):
            if has_weights := not weighted.isdisjoint(op.inputs):
                weighted.update(op.outputs)
            joins = has_weights and not self.fed.isdisjoint(op.inputs)
            if is_on := mark is not None or joins or not followed.isdisjoint(op.inputs):
                followed.update(op.outputs)
            on_line.append(is_on and op.stage != EVERYWHERE)
        return on_line

    def _copied(self) -> list[bool]:
        """Masks and their like are cheaper to compute again than to send."""
        copied: list[bool] = []
        for op, sources, on_line in zip(self.ops, self.sources, self.on_line):
            opaque = any(self.graph.types[name].dtype == OPAQUE for name in op.outputs if name)
            plain = not (on_line or op.random or opaque) and self.changed.isdisjoint(op.inputs)
            trained = any(name in self.graph.gradients for name in op.inputs)
            cheap = not (trained or is_arithmetic(op)) and all(copied[each] for each in sources)
            copied.append(plain and (cheap or op.stage == EVERYWHERE))
        return copied

    def _order(self) -> list[int]:
        """The order of the program, as far as the marks allow."""
        line = [index for index, is_on in enumerate(self.on_line) if is_on]
        if not self.graph.marks:
            return line
        latest = [math.inf] * len(self.ops)
        for index in reversed(range(len(self.ops))):
            bound = min((latest[user] for user in self.users[index]), default=math.inf)
            latest[index] = bound if (mark := self.marks[index]) is None else mark
        near: list[float] = []
        current = 0
        for index, mark in enumerate(self.marks):
            current = current if mark is None else mark
            wanted = max([current, *(near[each] for each in self.sources[index])])
            near.append(min(wanted, latest[index]) if mark is None else mark)
        return sorted(line, key=near.__getitem__)

    def _places(self, order: Sequence[int]) -> list[int]:
        """Each op's position on the line, or that of the op that it joins."""
        end = max(len(order) - 1, 0)
        place = [end] * len(self.ops)
        home: dict[str, int] = {}  # where a value is first used on the line
        for position, index in enumerate(order):
            place[index] = position
            for name in self.ops[index].inputs:
                home.setdefault(name, position)
        weights = self._only_weights()
        penalty = [False] * len(self.ops)
        for index in reversed(range(len(self.ops))):
            if self.on_line[index]:
                continue
            op, users = self.ops[index], self.users[index]
            place[index] = min((place[user] for user in users), default=end)
            # A penalty stays with its weight, so that only a number travels to the loss.
            if (weight := weights[index]) in home:
                is_number = all(self.graph.types[name].is_scalar for name in op.outputs if name)
                penalty[index] = is_number or all(penalty[user] for user in users)
                if penalty[index]:
                    place[index] = min(place[index], home[weight])
        return place

    def _only_weights(self) -> list[str]:
        """For each op, the one trained weight that it depends on, if it depends on nothing else.

        The others get "". Each op collects its weights from its sources: none for a constant, one
        for a penalty or a transposed table, and None once it has several, or sees the batch.
        """
        found: list[set[str] | None] = []
        for op, sources, on_line in zip(self.ops, self.sources, self.on_line):
            inherited = [each for source in sources if (each := found[source]) is not None]
            weights = {name for name in op.inputs if name in self.graph.gradients}.union(*inherited)
            sees_batch = on_line or not self.fed.isdisjoint(op.inputs)
            alone = not sees_batch and len(inherited) == len(sources)
            found.append(weights if alone and len(weights) < 2 else None)
        return [min(weights or [""]) for weights in found]

    def _inseparable(self, place: Sequence[int], end: int) -> Iterator[list[int]]:
        """Groups of positions that must share a stage."""
        touching: dict[str, list[int]] = {name: [] for name in self.changed}
        steady: list[str] = []
        for index, op in enumerate(self.ops):
            for name in self.changed.intersection(op.inputs):
                touching[name].append(place[index])
                if self.fed.isdisjoint(op.inputs):
                    steady += op.outputs
            for name in op.inputs:
                if self.graph.types[name].dtype == OPAQUE and name in self.maker:
                    yield [place[self.maker[name]], place[index]]
        for index, op in enumerate(self.ops):
            if op.type in BY_EXPERT:  # whose rows may be with other replicas
                touching.setdefault(experts_of(op), []).append(place[index])
        yield from touching.values()
        # What changes state without the batch runs before the pipeline, and so receives nothing.
        hoisted = {id(op) for op in needed_for(self.ops, steady)} if steady else set()
        for index, op in enumerate(self.ops):
            if id(op) in hoisted:
                yield [place[index], *(place[s] for s in self.sources[index] if not self.copied[s])]
        if (loss := self.maker.get(self.graph.loss or "")) is not None:
            yield [place[loss], end]
            if (weight := self.maker.get(self.loss_weight or "")) is not None:
                yield [place[loss], max(place[loss], place[weight])]


def _mark_changes(marks: Sequence[int | None]) -> list[tuple[float, float]]:
    """For each position, the next mark at or after it and the last one at or before it."""
    ahead = accumulate((math.inf if mark is None else mark for mark in reversed(marks)), min)
    behind = accumulate((-1 if mark is None else mark for mark in marks), max)
    return list(zip(reversed(list(ahead)), behind))
