"""What the ranks tell each other of a batch before they choose a program for it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from passes.errors import FeedError
from transpiler.cluster import session
from transpiler.cluster.all_gather import all_gather
from transpiler.tracing.batches import ModelBatch
from transpiler.tracing.sizes import Shape

Shapes = dict[str, Shape]
Free = set[tuple[str, int]]  # inputs' axes, other than those of the rows


@dataclass(frozen=True)
class GlobalBatch:
    own: ModelBatch
    shapes: list[Shapes]  # with the rows of all replicas; several if their other sizes differ
    row_axes: Mapping[str, int | None]

    def differing(self, others: Sequence[Mapping[str, Shape]] = ()) -> Free:
        """The axes on which the replicas differ from each other, or from the others."""
        return {
            (name, axis)
            for shapes in (*self.shapes, *others)
            for name, shape in self.shapes[0].items()
            if len(shapes.get(name, ())) == len(shape)
            for axis, size in enumerate(shape)
            if size != shapes[name][axis] and axis != self.row_axes[name]
        }

    def declared(self, free: Collection[tuple[str, int]]) -> Shapes:
        return {
            name: tuple(
                -1 if axis == self.row_axes[name] or (name, axis) in free else size
                for axis, size in enumerate(shape)
            )
            for name, shape in self.shapes[0].items()
        }


def agree(
    call: str, given: Any, replicas: Sequence[Sequence[int]], batch_axes: Mapping[str, int | None]
) -> GlobalBatch:
    """All the ranks get the same shapes, and so choose alike, or all refuse."""
    ranks = [rank for replica in replicas for rank in replica]
    with all_gather(call, ranks, blame="Rank {}: ", interruptible=True) as gathered:
        batch = ModelBatch.read(given)
        shapes = {name: array.shape for name, array in batch.arrays.items()}
        axes = {name: batch_axes.get(name, 0) if shape else None for name, shape in shapes.items()}
        rows = _rows(shapes, axes)
        gathered.own = (
            sorted([*each, len(shapes[each.name])] for each in batch.inputs.values()),
            shapes,
            rows,
        )
    by_rank = dict(zip(ranks, gathered.all))
    for replica in replicas:
        for rank in replica:
            if by_rank[rank][0] != by_rank[ranks[0]][0]:
                raise FeedError(
                    f"Ranks {ranks[0]} and {rank} gave {call} other inputs: {by_rank[ranks[0]][0]} "
                    f"and {by_rank[rank][0]}, as name, dtype and axes. Give all the same kind."
                )
            if by_rank[rank] != by_rank[replica[0]]:
                raise FeedError(
                    f"Ranks {replica[0]} and {rank} are one pipeline, but gave {call} different "
                    f"shapes: {by_rank[replica[0]][1]} and {by_rank[rank][1]}. Give all ranks of a "
                    "replica the same batch, as transpiler.BatchSampler does."
                )
    parts = [by_rank[replica[0]][1:] for replica in replicas]
    if not (total := sum(rows for _, rows in parts)):
        raise FeedError("The batch has no rows.")
    return GlobalBatch(batch, _distinct([each for each, _ in parts], axes, total), axes)


def agree_on_example(given: Any, batch_axes: Mapping[str, int | None]) -> GlobalBatch:
    """The replicas are not known yet. Each rank may have its own, but all trace one program."""
    job = session.current()
    ranks = [job.membership.rank] if job.offline else range(job.membership.size)
    batch = agree("parallelize", given, [[rank] for rank in ranks], batch_axes)
    rows = max(_rows(batch.shapes[0], batch.row_axes) // len(ranks), 1)
    return replace(batch, shapes=_distinct(batch.shapes, batch.row_axes, rows))


def _distinct(parts: Sequence[Shapes], axes: Mapping[str, int | None], rows: int) -> list[Shapes]:
    """The different ones, once each has these rows."""
    found: list[Shapes] = []
    for part in parts:
        shapes = {
            name: tuple(rows if axis == row_axis else size for axis, size in enumerate(part[name]))
            for name, row_axis in axes.items()
        }
        if shapes not in found:
            found.append(shapes)
    return found


def _rows(shapes: Shapes, axes: Mapping[str, int | None]) -> int:
    rows = {}
    for name, axis in axes.items():
        if axis is not None:
            if not 0 <= axis < len(shapes[name]):
                raise FeedError(f"batch_axes has {axis} for `{name}`, of shape {[*shapes[name]]}.")
            rows[name] = shapes[name][axis]
    if not rows:
        raise FeedError("No input of the batch has rows, so it cannot be cut into micro-batches.")
    first = next(iter(rows))
    for name, count in rows.items():
        if count != rows[first]:
            raise FeedError(
                f"`{first}` has {rows[first]} rows and `{name}` has {count}. Give them the same "
                f"number, or say where the rows are: batch_axes={{{name!r}: None}} gives that "
                "input whole to each micro-batch."
            )
    return rows[first]
