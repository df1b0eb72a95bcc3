"""What the ranks tell each other before a step, and what they conclude from it."""

import functools
import warnings
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from passes.analysis.sharding.tokens import TokenPlan
from passes.compile import Compiled
from passes.errors import FeedError, PeerError, TranspileError, TranspileWarning
from passes.ir import Program
from passes.mesh import EXPERT_RING
from passes.ops.inserted import axis_of
from passes.sharding import length_name
from transpiler.runtime.feeds import fingerprint

Hello = dict[str, Any]  # a rank's "program", "rates", "blank" and "inputs"


@dataclass(frozen=True)
class Batch:
    """What all ranks know of a step's data."""

    split: frozenset[str]  # the inputs that are cut into micro-batches
    whole: frozenset[str]
    rows: int  # of this replica
    micro_batches: int  # of this replica, without the empty ones
    replica_rows: tuple[int, ...] = ()  # of each replica in the exchange
    first_row: int = 0  # of this replica, among all
    shapes: frozenset[tuple[Any, ...]] = frozenset()  # each input's name, and then its sizes
    is_regular: bool = True  # every replica has rows, and their inputs differ in no other size

    @functools.cached_property
    def lengths(self) -> dict[str, int]:
        """The size of each dim of this replica's inputs, as shards of tokens name them."""
        return lengths_of({name: shape for name, *shape in self.shapes})

    @property
    def all_rows(self) -> int:
        return sum(self.replica_rows)

    @property
    def has_empty_replica(self) -> bool:
        return not all(self.replica_rows)

    def bounds(self, micro_batch: int, rows: int) -> tuple[int, int]:
        """The rows of an input that go to a micro-batch. The first ones take the remainder."""
        each, extra = divmod(rows, self.micro_batches)
        start = micro_batch * each + min(micro_batch, extra)
        return start, start + each + (micro_batch < extra)

    def rows_of(self, micro_batch: int) -> int:
        start, end = self.bounds(micro_batch, self.rows)
        return end - start


def lengths_of(shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    sizes = ((name, *each) for name, shape in shapes.items() for each in enumerate(shape))
    return {length_name(name, dim): size for name, dim, size in sizes}


def splits_tokens(
    hellos: Mapping[int, Hello], replicas: Sequence[Sequence[int]], plan: TokenPlan
) -> bool:
    """Whether each replica's inputs are as the plan needs them."""
    fed = (lengths_of(_common_inputs(hellos, ranks)) for ranks in replicas)
    return not plan.lengths or all(map(plan.suits, fed))


def describe(arrays: Mapping[str, np.ndarray], compared: Collection[str]) -> dict[str, Any]:
    return {
        name: [a.shape, fingerprint(a) if name in compared else 0] for name, a in arrays.items()
    }


def check_same_program(ranks: Sequence[int], program_ids: Sequence[str]) -> None:
    other = next((r for r, found in zip(ranks, program_ids) if found != program_ids[0]), None)
    if other is not None:
        raise PeerError(
            f"Ranks {ranks[0]} and {other} are running different programs. Every rank must build "
            "the same model with the same settings, and run its programs in the same order."
        )


def gathers_in(compiled: Compiled) -> int:
    """A checksum of the calls in which an evaluation meets the other replicas."""
    if not compiled.plan.replicas_share_weights:
        return 0
    shared = (
        op
        for op in compiled.program.ops
        if axis_of(op) == "data" or op.attrs.get("ring_id") == EXPERT_RING
    )
    return zlib.crc32(repr([(op.section_key, op.inputs) for op in shared]).encode())


def check_lockstep(
    hellos: Mapping[int, Hello],
    replicas: Sequence[Sequence[int]],
    program: Program,
    micro_batches: int,
    expected: Collection[str],
) -> None:
    """For replicas that evaluate their own batches, but gather their weights from each other."""
    for ranks in replicas:
        own = {rank: hellos[rank] for rank in ranks}
        agree(own, [ranks], ranks[0], program, micro_batches, expected)
        if hellos[ranks[0]]["gathers"] != hellos[0]["gathers"]:
            raise FeedError(
                f"Ranks 0 and {ranks[0]} would go through different weights, which under sharding "
                "stage 3 or expert_degree they share. Evaluate the same things on all replicas."
            )


def agree(
    hellos: Mapping[int, Hello],
    replicas: Sequence[Sequence[int]],
    rank: int,
    program: Program,
    micro_batches: int,
    expected: Collection[str],
) -> Batch:
    """Every rank gets the same hellos, and so raises the same error if there is one."""
    for rates in zip(*(each["rates"] for each in hellos.values())):
        _check_same_rate(list(hellos), rates)
    inputs = [_common_inputs(hellos, ranks) for ranks in replicas]
    parts = [_replica(shapes, program, micro_batches, expected) for shapes in inputs]
    split = frozenset().union(*(part.split for part in parts))
    whole = frozenset().union(*(part.whole for part in parts))
    if both := sorted(split & whole):
        raise FeedError(
            f"`{both[0]}` is fed at its declared shape on one replica, and with a part for each "
            "micro-batch on another. Feed it in the same way on all."
        )
    rows = tuple(part.rows for part in parts)
    if not any(rows):
        raise FeedError("The batch has no rows.")
    index = next(index for index, ranks in enumerate(replicas) if rank in ranks)
    shapes = frozenset((name, *shape) for name, shape in inputs[index].items())
    is_regular = all(rows) and _differ_only_in_rows(inputs, rows, split, program)
    count, before = parts[index].micro_batches, sum(rows[:index])
    return Batch(split, whole, rows[index], count, rows, before, shapes, is_regular)


def _differ_only_in_rows(
    inputs: Sequence[Mapping[str, list[int]]],
    rows: Sequence[int],
    split: Collection[str],
    program: Program,
) -> bool:
    def of_one_row(name: str, shape: list[int], count: int) -> list[float]:
        axis = program.batch_axis(name) if name in split else None
        return [size / count if dim == axis else size for dim, size in enumerate(shape)]

    first, *others = (
        {name: of_one_row(name, shape, count) for name, shape in shapes.items()}
        for shapes, count in zip(inputs, rows)
    )
    return all(each == first for each in others)


def check_same_inputs(hellos: Mapping[int, Hello], names: Collection[str]) -> None:
    """These inputs have no rows, and meet the rows of all replicas."""
    for name in names:
        given = {
            rank: each["inputs"][name] for rank, each in hellos.items() if name in each["inputs"]
        }
        first = min(given)
        if other := next((rank for rank in given if given[rank] != given[first]), None):
            raise FeedError(
                f"Ranks {first} and {other} were fed different values of `{name}`, which has no "
                "rows, but is used with the rows of all replicas at once. Give all the same."
            )


def _check_same_rate(ranks: Sequence[int], rates: Sequence[float]) -> None:
    for peer, rate in zip(ranks, rates):
        # Hosts may round a scheduler's cosine differently, far below what a float32 holds.
        if abs(rate - rates[0]) > 1e-12 * abs(rate):
            raise TranspileError(
                f"The learning rate is {rates[0]} on rank {ranks[0]} and {rate} on rank {peer}. "
                "Step the scheduler on every rank, and give it the same metric on all, such as "
                "world().reduce_mean(loss)."
            )


def _replica(
    shapes: dict[str, list[int]], program: Program, micro_batches: int, expected: Collection[str]
) -> Batch:
    axes = {n: axis for n in shapes if shapes[n] and (axis := program.batch_axis(n)) is not None}
    rows = {name: shapes[name][axis] for name, axis in axes.items()}
    declared = {name: program.types[name].shape[axis] for name, axis in axes.items()}
    split = {name for name in rows if rows[name] != declared[name]}
    if not split:
        if micro_batches > 1 and shapes:
            warnings.warn(
                "All inputs are fed at exactly their declared shapes, so the step is one "
                f"micro-batch. Feed {micro_batches} times the rows, or declare them as -1.",
                TranspileWarning,
                stacklevel=2,
            )
        split = rows.keys() & set(expected)
        count = min((rows[name] for name in split), default=1)
        return Batch(frozenset(split), frozenset(shapes.keys() - split), count, 1)
    leader = min(split, key=lambda name: (declared[name] != -1, program.feeds.index(name)))
    for name in sorted(split):
        if rows[name] != rows[leader] and declared[leader] == -1:
            raise FeedError(
                f"`{leader}` has {rows[leader]} rows and `{name}` has {rows[name]}. Inputs are "
                "split on axis 0, so give them the same number. For one with its rows on another "
                "axis, or with none, give batch_axes; or declare the latter at its exact shape."
            )
    if micro_batches == 1:  # an input of fixed rows looks the same whether it is split or not
        split |= {name for name in rows if rows[name] == rows[leader] and name in expected}
    count = rows[leader]
    whole = frozenset(shapes.keys() - split)
    return Batch(frozenset(split), whole, count, min(count, micro_batches))


def _common_inputs(hellos: Mapping[int, Hello], ranks: Sequence[int]) -> dict[str, list[int]]:
    seen: dict[str, tuple[int, list[int], int]] = {}
    for rank in ranks:
        for name, (shape, checksum) in hellos[rank]["inputs"].items():
            other, first_shape, first_checksum = seen.setdefault(name, (rank, shape, checksum))
            if (shape, checksum) != (first_shape, first_checksum):
                what = f"shapes, {first_shape} and {shape}" if shape != first_shape else "values"
                raise FeedError(
                    f"Ranks {other} and {rank} are one pipeline, but were fed `{name}` with "
                    f"different {what}. Give all ranks of a replica the same batch, as "
                    "transpiler.BatchSampler does."
                )
    return {name: shape for name, (_, shape, _) in seen.items()}
