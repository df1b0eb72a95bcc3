"""What the ranks tell each other of a batch before they choose a program for it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from passes.errors import FeedError
from transpiler.cluster import codec, session
from transpiler.cluster.all_gather import all_gather
from transpiler.tracing.batches import ModelBatch, name_of
from transpiler.tracing.sizes import Shape
from transpiler.training import sides

_FEW_ROWS = 2
Shapes = dict[str, Shape]
Free = set[tuple[str, int]]  # inputs' axes, other than those of the rows


@dataclass(frozen=True)
class GlobalBatch:
    own: ModelBatch
    shapes: list[Shapes]  # with the rows of all replicas; several if their other sizes differ
    row_axes: Mapping[str, int | None]
    arrays: Mapping[str, np.ndarray]  # those that are known with all replicas' rows
    joined: Collection[str] = ()  # the sides that are made of several replicas' own

    @property
    def rows(self) -> int:
        axes = self.row_axes.items()
        return next(self.shapes[0][name][axis] for name, axis in axes if axis is not None)

    def differing(self, others: Sequence[Mapping[str, Shape]] = ()) -> Free:
        """The axes on which the replicas differ from each other, or from the others."""
        sized = (name for name in self.own.sides if self.shapes[0][name])
        return {(name, 0) for name in sized} | {
            (name, axis)
            for shapes in (*self.shapes, *others)
            for name, shape in self.shapes[0].items()
            if len(shapes.get(name, ())) == len(shape)
            for axis, size in enumerate(shape)
            if size != shapes[name][axis] and axis != self.row_axes[name]
        }

    def few_rows(self) -> Shapes | None:
        """None if it has few already, or has sides, which may refer to the rows."""
        shapes, axes = self.shapes[0], self.row_axes
        few = {name: _with_rows(shape, axes[name], _FEW_ROWS) for name, shape in shapes.items()}
        is_fewer = any(few[name] < shapes[name] for name in shapes)
        return few if is_fewer and not self.own.sides else None

    def declared(self, free: Collection[tuple[str, int]]) -> Shapes:
        return {
            name: tuple(
                -1 if axis == self.row_axes[name] or (name, axis) in free else size
                for axis, size in enumerate(shape)
            )
            for name, shape in self.shapes[0].items()
        }


class _Described(NamedTuple):
    """One rank's batch. It is sent as JSON."""

    rows: int
    inputs: dict[str, tuple[str, Shape]]  # the dtype and the shape of each array
    lists: dict[str, tuple[int, list[str]]]  # the length of each, and the arrays in it


@dataclass
class Batches:
    """The same on all ranks that read the same batches."""

    batch_axes: Mapping[str, int | None]
    decisive: set[str] = field(default_factory=set)  # the inputs that Python reads
    sides: set[str] = field(default_factory=set)  # the arrays and lists that were seen to be such

    def agree(self, call: str, given: Any, replicas: Sequence[Sequence[int]]) -> GlobalBatch:
        """All the ranks get the same shapes, and so choose alike, or all refuse."""
        batch, parts = self._describe(call, given, replicas)
        return self._put_together(call, batch, parts, replicas)

    def agree_on_example(self, given: Any) -> GlobalBatch:
        """The replicas are not known yet. Each rank may have its own, but all trace one program."""
        call, replicas = "parallelize", [[rank] for rank in session.current().live_ranks]
        batch, parts = self._describe(call, given, replicas)
        return self._put_together(call, batch, parts, replicas, is_example=True)

    def _describe(
        self, call: str, given: Any, replicas: Sequence[Sequence[int]]
    ) -> tuple[ModelBatch, list[_Described]]:
        ranks = [rank for replica in replicas for rank in replica]
        with all_gather(call, ranks, blame="Rank {}: ", interruptible=True) as gathered:
            batch = ModelBatch.read(given)
            inputs = {x.name: (x.dtype, batch.arrays[x.name].shape) for x in batch.inputs.values()}
            lists = {
                name_of(trail): (len(items), sides.inputs_under(batch, trail))
                for trail, items in sides.lists_in(batch).items()
            }
            gathered.own = _Described(self._rows(batch, lists), inputs, lists)
        by_rank = {rank: _Described(*each) for rank, each in zip(ranks, gathered.all)}
        for first, *others in replicas:
            if other := next((rank for rank in others if by_rank[rank] != by_rank[first]), None):
                _check_kinds(call, {rank: by_rank[rank].inputs for rank in (first, other)})
                one, two = (
                    {n: s for n, (_, s) in by_rank[r].inputs.items()} for r in (first, other)
                )
                raise FeedError(
                    f"Ranks {first} and {other} are one pipeline, but gave {call} different "
                    f"shapes: {one} and {two}. Give all ranks of a replica the same batch, as "
                    "transpiler.BatchSampler does."
                )
        return batch, [by_rank[replica[0]] for replica in replicas]

    def _rows(self, batch: ModelBatch, lists: Mapping[str, tuple[int, list[str]]]) -> int:
        """Those of the inputs that `batch_axes` names, or else of the first that can have any."""
        axes, listed = self.batch_axes, {name for _, names in lists.values() for name in names}
        for name, array in batch.arrays.items():
            if (axis := axes.get(name)) is not None and not 0 <= axis < array.ndim:
                raise FeedError(f"batch_axes has {axis} for `{name}`, of shape {[*array.shape]}.")
        rows = {
            name: array.shape[axis]
            for name, array in batch.arrays.items()
            if array.ndim and (axis := axes.get(name, 0)) is not None
        }
        if not rows:
            raise FeedError(
                "No input of the batch has rows, so it cannot be cut into micro-batches."
            )
        first = min(rows, key=lambda name: (name not in axes, name in listed, name in self.sides))
        for name in rows.keys() & axes.keys():
            if rows[name] != rows[first]:
                raise FeedError(
                    f"`{first}` has {rows[first]} rows and `{name}` has {rows[name]}, on the axes "
                    "that batch_axes gives. Give them the same number."
                )
        return rows[first]

    def _put_together(
        self,
        call: str,
        batch: ModelBatch,
        parts: Sequence[_Described],
        replicas: Sequence[Sequence[int]],
        is_example: bool = False,
    ) -> GlobalBatch:
        by_row = self._lists_by_row(parts)
        inputs = [
            {
                n: x
                for n, x in part.inputs.items()
                if not any(n in part.lists[each][1] for each in by_row)
            }
            for part in parts
        ]
        _check_kinds(call, {replica[0]: own for replica, own in zip(replicas, inputs)})
        axes = {
            n: self.batch_axes.get(n, 0) if shape else None for n, (_, shape) in inputs[0].items()
        }
        apart = [
            name
            for name in axes.keys() - self.batch_axes.keys()
            if axes[name] is not None
            and any(part.inputs[name][1][0] != part.rows for part in parts)
        ]
        if not (total := sum(part.rows for part in parts)):
            raise FeedError("The batch has no rows.")
        # One that has as many as the rows by chance would only take a trace of its own.
        self.sides.update(apart, by_row)
        apart = sorted(self.sides & axes.keys())
        if not any(axis is not None and name not in apart for name, axis in axes.items()):
            apart = [n for n in apart if any(p.inputs[n][1][0] != p.rows for p in parts)]
        arrays, joined = dict(batch.arrays), list[str]()
        if len(parts) > 1:
            batch, arrays, joined = self._exchange(
                call, batch, replicas, apart, by_row, axes, is_example
            )
        own_sides = batch.arrays.keys() - axes.keys() | {*apart}
        axes = {name: None if name in own_sides else axes[name] for name in batch.arrays}
        rows = max(total // len(parts), 1) if is_example and not own_sides else total
        if is_example and (own_sides or self.decisive):
            rows = parts[0].rows or 1
        shapes = []
        for own in inputs:
            sizes = {n: batch.arrays[n].shape if n in own_sides else own[n][1] for n in axes}
            shapes.append({n: _with_rows(sizes[n], axes[n], rows) for n in axes})
        longest = {name: tuple(map(max, zip(*(each[name] for each in shapes)))) for name in axes}
        distinct = list({repr(each): each for each in (longest, *shapes)}.values())
        return GlobalBatch(
            replace(batch, sides=frozenset(own_sides)), distinct, axes, arrays, joined
        )

    def _lists_by_row(self, parts: Sequence[_Described]) -> list[str]:
        """Those that have an item for each row, rather than arrays that have the rows."""

        def is_ragged(part: _Described, name: str) -> bool:
            arrays = [each for each in part.lists[name][1] if each not in self.batch_axes]
            return any(part.inputs[each][1][:1] != [part.rows] for each in arrays)

        return [
            name
            for name in parts[0].lists
            if all(name in part.lists and part.lists[name][0] == part.rows for part in parts)
            if name in self.sides or any(is_ragged(part, name) for part in parts)
            if any(set(part.inputs) - set(part.lists[name][1]) for part in parts)
        ]

    def _exchange(
        self,
        call: str,
        batch: ModelBatch,
        replicas: Sequence[Sequence[int]],
        apart: Sequence[str],
        by_row: Sequence[str],
        axes: Mapping[str, int | None],
        is_example: bool,
    ) -> tuple[ModelBatch, dict[str, np.ndarray], list[str]]:
        """Of examples, only the first counts."""
        read = sorted(self.decisive & axes.keys() - {*apart})
        if not (apart or by_row or read):
            return batch, {}, []
        ranks, senders = [r for each in replicas for r in each], [each[0] for each in replicas]
        senders = senders[:1] if is_example else senders
        with all_gather(call, ranks, blame="Rank {}: ") as gathered:
            gathered.arrays = {}
            if session.current().membership.rank in senders:
                trails = [trail for trail in sides.lists_in(batch) if name_of(trail) in by_row]
                own = {name_of(trail): sides.list_at(batch, trail) for trail in trails}
                try:
                    gathered.own = codec.encode(
                        own | {n: batch.arrays[n] for n in (*apart, *read)}, gathered.arrays
                    )
                except TypeError as error:
                    raise FeedError(
                        f"The replicas cannot join {by_row}, which hold {error}."
                    ) from None
        sent = zip(ranks, gathered.all, gathered.all_arrays)
        parts = [codec.decode(own, dict(arrays)) for rank, own, arrays in sent if rank in senders]
        whole = sides.joined([{name: part[name] for name in apart} for part in parts])
        joined = [name for name in apart if len(whole[name]) != len(parts[0][name])]
        batch = replace(batch, arrays=batch.arrays | whole)
        batch = sides.with_lists(batch, {n: [x for part in parts for x in part[n]] for n in by_row})
        known = {
            name: each for name, each in batch.arrays.items() if name in whole or name not in axes
        }
        known |= {name: sides.with_all_rows([p[name] for p in parts], axes[name]) for name in read}
        return batch, known, joined


def _check_kinds(call: str, by_rank: Mapping[int, Mapping[str, tuple[str, Shape]]]) -> None:
    (first, kinds), *others = (
        (rank, sorted([name, dtype, len(shape)] for name, (dtype, shape) in inputs.items()))
        for rank, inputs in by_rank.items()
    )
    for rank, own in others:
        if own != kinds:
            raise FeedError(
                f"Ranks {first} and {rank} gave {call} other inputs: {kinds} and {own}, as name, "
                "dtype and axes. Give all the same kind."
            )


def _with_rows(shape: Sequence[int], axis: int | None, rows: int) -> Shape:
    return tuple(rows if dim == axis else size for dim, size in enumerate(shape))
