from collections import defaultdict
from dataclasses import dataclass, replace

from passes.analysis.dataflow import downstream, needed_for
from passes.ir import Op, Program
from passes.mesh import AXIS_RINGS, WITHIN_REPLICA, RingTable
from passes.rewrites.comm.all_reduce import buckets
from passes.sharding import REPLICATED, Owned, Placement, Shard


@dataclass(frozen=True)
class Broadcast:
    """Makes all copies of a parameter or buffer start equal, whatever each rank's seed.

    The optimizer's state is not broadcast, so what starts from a weight is made afterwards.

    After: startup: broadcast(a, b, ring_id=2, root=0)
    """

    replicas: int
    bucket_bytes: int

    def __call__(self, program: Program) -> Program:
        initialised = program.given.union(*(op.outputs for op in program.startup))
        groups: dict[tuple[tuple[int, ...], bool, int, Placement], list[str]] = defaultdict(list)
        shards = program.shards_on("data")
        for name, state in program.state.items():
            if state.kind != "optimizer" and name in initialised:
                across = self.replicas > 1 and not program.is_distributed(name)
                parts = shards[name].parts if name in shards else 1
                expert = program.sharding_of(name).expert
                groups[program.holders[name], across, parts, expert].append(name)
        startup, from_weights = _split_at_optimizer(program)
        table = RingTable(program.rings)
        for (holders, across, parts, expert), names in groups.items():
            if isinstance(expert, Owned | Shard):
                ring_id = table.joining_experts(holders, expert.parts, self.replicas)
            else:
                ring_id = table.joining(holders, across, parts)
            if ring_id is not None:
                attrs = {"ring_id": ring_id, "root": 0}
                for bucket in map(tuple, buckets(names, program.types, self.bucket_bytes)):
                    startup += [Op("broadcast", bucket, bucket, attrs, rank=r) for r in holders]
        for ring in (ring for ring in program.rings if ring.axis in WITHIN_REPLICA):
            if ring.id != AXIS_RINGS[axis := ring.axis or ""]:
                continue
            (rank,), attrs = ring.pipeline_ranks, {"ring_id": ring.id, "root": 0}
            held = (name for key, names in groups.items() if rank in key[0] for name in names)
            whole = [name for name in held if program.sharding_of(name).on(axis) is REPLICATED]
            for bucket in map(tuple, buckets(whole, program.types, self.bucket_bytes)):
                startup.append(Op("broadcast", bucket, bucket, attrs, rank=rank))
        return replace(program, startup=(*startup, *from_weights), rings=tuple(table.rings))


def _split_at_optimizer(program: Program) -> tuple[list[Op], list[Op]]:
    """The startup's other ops, and those that make the optimizer's state from weights."""
    weights = {name for name, state in program.state.items() if state.kind != "optimizer"}
    making = needed_for(program.startup, program.state.keys() - weights, given=weights)
    late = set(map(id, downstream(making, weights)))
    return (
        [op for op in program.startup if id(op) not in late],
        [op for op in program.startup if id(op) in late],
    )
