from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from passes.ir import Program, Type
from passes.mesh import TENSOR_RING, RingTable
from passes.rewrites.builder import Builder, at
from passes.sections import Section


@dataclass(frozen=True)
class AllReduce:
    """Lays the accumulators out in flat buckets, and sums each over all copies of its parameters.

    A rank starts on its buckets as soon as its own last task is done, while earlier stages drain.
    Kernels need not round alike, so tensor ranks all take the first one's gradient of a whole
    parameter.

    After: begin:  a@GRAD@MERGED, b@GRAD@MERGED = zero_bucket()
           reduce: all_reduce(a@GRAD@MERGED, b@GRAD@MERGED, ring_id=2)
    """

    replicas: int
    bucket_bytes: int
    wire_dtype: str | None = None

    def __call__(self, program: Program) -> Program:
        groups: dict[tuple[tuple[int, ...], bool, str, bool], list[str]] = defaultdict(list)
        for parameter, gradient in program.gradients.items():
            across = self.replicas > 1 and not program.state[parameter].distributed
            dtype = program.types[gradient].dtype
            groups[program.holders[parameter], across, dtype, gradient in program.splits].append(
                gradient
            )

        out, table = Builder(program, program.ops), RingTable(program.rings)
        # Shared weights come last, since they must wait for the slowest of their ranks.
        ordered = sorted(groups.items(), key=lambda group: len(group[0][0]))
        has_tensor_ranks = any(ring.id == TENSOR_RING for ring in program.rings)
        for (holders, across, dtype, is_split), names in ordered:
            ring_id = table.joining(holders, across)
            narrow = across and self.wire_dtype and dtype == "float32"
            attrs = {"ring_id": ring_id} | ({"wire_dtype": self.wire_dtype} if narrow else {})
            for bucket in buckets(names, out.types, self.bucket_bytes):
                for rank in holders:
                    begin, end = at(rank, Section.BEGIN), at(rank, Section.REDUCE)
                    if len(bucket) > 1:
                        out.ops.append(begin.beside("zero_bucket", (), *bucket))
                    else:
                        out.zeros(begin, bucket[0], out.types[bucket[0]])
                    if ring_id is not None:
                        out.ops.append(end.beside("all_reduce", bucket, *bucket, **attrs))
                    if has_tensor_ranks and not is_split:
                        first = {"ring_id": TENSOR_RING, "root": 0}
                        out.ops.append(end.beside("broadcast", bucket, *bucket, **first))
        if program.scaling.divisor:
            for parameter, gradient in program.gradients.items():
                for rank in program.holders[parameter]:
                    out.update(at(rank, Section.REDUCE), "ratio", gradient, program.scaling.divisor)
        return out.finish(rings=tuple(table.rings))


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
