from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from passes.ir import Program, Type
from passes.mesh import AXIS_RINGS, GROUP_RING, WITHIN_REPLICA, RingTable
from passes.ops.inserted import axis_of, is_sum
from passes.rewrites.builder import at
from passes.rewrites.sharding.redistribute import Redistributor
from passes.sections import Section
from passes.sharding import PARTIAL, REPLICATED, Owned, Placement, Shard


class _Kind(NamedTuple):
    """What the accumulators in one bucket have in common."""

    holders: tuple[int, ...]
    dtype: str
    across_replicas: bool
    is_scattered: bool  # a replica needs only its part of the sum, which it has yet to get
    parts: int  # among replicas
    whole_on: tuple[str, ...]  # the axes within a replica on which each rank has all of it
    expert: Placement


@dataclass(frozen=True)
class AllReduce:
    """Lays the accumulators out in flat buckets, and sums each over all copies of its parameters.

    A rank starts on its buckets as soon as its own last task is done, while earlier stages drain.
    Kernels need not round alike, so the ranks of a stage all take the first one's gradient of a
    parameter that they hold whole.

    Before: reduce: c@SHARD = reshard(c)
    After:  begin:  a, b = zero_bucket()    c = fill_constant(0)
            reduce: all_reduce(a, b, ring_id=2)    c@SHARD = reduce_scatter(c, ring_id=2)
    """

    replicas: int
    bucket_bytes: int
    wire_dtype: str | None = None

    def __call__(self, program: Program) -> Program:
        table, shards = RingTable(program.rings), program.shards_on("data")
        rings = {ring.id for ring in program.rings}
        out = Redistributor(program, "data", GROUP_RING if GROUP_RING in rings else None)
        inner = [axis for axis in WITHIN_REPLICA if AXIS_RINGS[axis] in rings]
        ops = (op for op in program.ops if op.section == Section.REDUCE and is_sum(op))
        summed = {(op.attrs["ring_id"], name) for op in ops for name in op.inputs}
        gradients, accumulators = set(program.gradients.values()), {}
        for op in program.ops:
            if axis_of(op) == "data" and op.outputs[0] in gradients:
                accumulators[op.outputs[0]] = op.inputs[0]
            else:
                out.ops.append(op)
        cuts = (op for op in out.ops if op.section == Section.REDUCE and axis_of(op) == "context")
        uncut = {op.outputs[0]: op.inputs[0] for op in cuts}
        totals = {name: accumulators.get(name, name) for name in gradients}
        totals = {name: uncut.get(each, each) for name, each in totals.items()}
        groups: dict[_Kind, list[str]] = defaultdict(list)
        for parameter, gradient in program.gradients.items():
            kind = _Kind(
                program.holders[parameter],
                program.types[gradient].dtype,
                self.replicas > 1 and not program.is_distributed(parameter),
                gradient in accumulators,
                shards[gradient].parts if gradient in shards else 1,
                tuple(
                    axis
                    for axis in inner
                    if program.sharding_of(gradient).on(axis) is REPLICATED
                    and (AXIS_RINGS[axis], totals[gradient]) not in summed
                ),
                program.sharding_of(gradient).expert,
            )
            groups[kind].append(gradient)
        # Shared weights come last, since they must wait for the slowest of their ranks.
        for kind in sorted(groups, key=lambda kind: len(kind.holders)):
            for bucket in buckets(groups[kind], out.types, self.bucket_bytes):
                sources = [accumulators.get(name, name) for name in bucket]
                for rank in kind.holders:
                    _clear(rank, [totals[name] for name in bucket], out)
                    self._sum(rank, sources, bucket, kind, table, out)
        if program.scaling.divisor:
            for parameter, gradient in program.gradients.items():
                for rank in program.holders[parameter]:
                    out.update(at(rank, Section.REDUCE), "ratio", gradient, program.scaling.divisor)
        return out.finish(rings=tuple(table.rings))

    def _sum(
        self,
        rank: int,
        sources: list[str],
        results: list[str],
        kind: _Kind,
        table: RingTable,
        out: Redistributor,
    ) -> None:
        where = at(rank, Section.REDUCE)
        attrs: dict[str, Any] = {}
        if kind.across_replicas and self.wire_dtype and kind.dtype == "float32":
            attrs["wire_dtype"] = self.wire_dtype
        if kind.is_scattered:
            for name in sources:
                out.note(where, name, PARTIAL)
            out.redistribute(
                where, sources, {name: out.declared[name] for name in results}, **attrs
            )
        if isinstance(kind.expert, Owned | Shard):
            ring_id = table.joining_experts(kind.holders, kind.expert.parts, self.replicas)
        else:
            ring_id = table.joining(kind.holders, kind.across_replicas, kind.parts)
        if ring_id is not None and (kind.parts > 1 or kind.expert is not REPLICATED):
            out.ops.append(where.beside("all_reduce", results, *results, ring_id=ring_id))
        elif ring_id is not None:
            out.add_up(where, *results, ring_id=ring_id, **attrs)
        for axis in kind.whole_on:
            agreeing = {"ring_id": AXIS_RINGS[axis], "root": 0}
            out.ops.append(where.beside("broadcast", results, *results, **agreeing))


def _clear(rank: int, names: list[str], out: Redistributor) -> None:
    where = at(rank, Section.BEGIN)
    if len(names) > 1:
        out.ops.append(where.beside("zero_bucket", (), *names))
    else:
        out.zeros(where, names[0], out.types[names[0]])


def buckets(names: list[str], types: Mapping[str, Type], limit: int) -> Iterator[list[str]]:
    """Runs of tensors of at most `limit` bytes, or of one tensor."""
    bucket: list[str] = []
    used = 0
    for name in names:
        size = types[name].size * types[name].item_bytes
        if bucket and used + size > limit:
            yield bucket
            bucket, used = [], 0
        bucket.append(name)
        used += size
    if bucket:
        yield bucket
