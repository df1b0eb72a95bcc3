from collections import defaultdict
from dataclasses import dataclass, replace

from passes.analysis.sharding.propagation import Strategy
from passes.analysis.sharding.updates import PlainPropagation, UpdatePlan, plan_update
from passes.ir import Op, Program
from passes.mesh import ShardGroup
from passes.rewrites.builder import at
from passes.rewrites.comm.all_reduce import buckets
from passes.rewrites.sharding.propagate import Propagator
from passes.rewrites.sharding.redistribute import Redistributor
from passes.sections import Section
from passes.sharding import REPLICATED, Placement, Shard


@dataclass(frozen=True)
class ShardUpdates:
    """Gives each replica a part of the optimizer's state, and has it update that part of a weight.

    An op that needs whole tensors, as Lamb's does, gets them gathered. `AllReduce` later makes one
    reduce-scatter of a gradient's sum and its `reshard`.

    Before: update: w = adam_(w, g, moment)
    After:  reduce: g@SHARD = reshard(g)
            update: w@SHARD = view_shards(w)    w@SHARD = adam_(w@SHARD, g@SHARD, moment)
                    w = all_gather_into(w, w@SHARD)
    """

    group: ShardGroup
    bucket_bytes: int

    def __call__(self, program: Program) -> Program:
        plan = plan_update(program, self.group)
        out = Redistributor(program, self.group.axis, self.group.ring_id)
        for name, shard in plan.state.items():
            out.declare(name, shard)
        gradients = _take_gradients(plan, out)
        weights = {name: out.fresh(name, "SHARD") for name in plan.parameters}
        for name, part in weights.items():
            out.declare(part, plan.parameters[name])
        self._update_parts(gradients, weights, out)

        ops = out.ops
        propagator = _OnParts(out, ops)
        startup = tuple(propagator.rewritten(program.startup))
        propagator.rewritten(ops)
        aliases = {
            name: tuple(gradients.get(each, each) for each in names)
            for name, names in program.aliases.items()
        }
        updating = {name: gradients.get(each, each) for name, each in program.gradients.items()}
        rings = self.group.with_rings(program.rings, program.ranks)
        return out.finish(startup=startup, gradients=updating, aliases=aliases, rings=rings)

    def _update_parts(
        self, gradients: dict[str, str], weights: dict[str, str], out: Redistributor
    ) -> None:
        """A rank takes its views after the gates, so that a skipped update leaves weights whole."""
        program, names = out.program, gradients | weights
        held: dict[int, list[str]] = defaultdict(list)
        for name in weights:
            for rank in program.holders[name]:
                held[rank].append(name)
        pending = dict(held)
        taken, out.ops = out.ops, []
        for op in program.ops:
            if op.section == Section.UPDATE:
                rank = program.rank_of(op)
                if rank in pending and not weights.keys().isdisjoint(op.inputs):
                    parts = map(weights.__getitem__, pending.pop(rank))
                    out.ops.append(op.beside("view_shards", held[rank], *parts, axis=out.axis))
                op = _renamed(op, names)
            out.ops.append(op)
        out.ops += taken
        for rank, own in sorted(held.items()):
            for bucket in buckets(own, out.types, self.bucket_bytes):
                parts = map(weights.__getitem__, bucket)
                wholes = dict.fromkeys(bucket, REPLICATED)
                out.redistribute(at(rank, Section.UPDATE), list(parts), dict(wholes))


class _OnParts(Propagator):
    def __init__(self, out: Redistributor, ops: list[Op]) -> None:
        super().__init__(out, ops)
        self.rules = PlainPropagation(out.program, out.types)

    def visit(self, op: Op) -> None:
        if op.section in (None, Section.UPDATE):
            super().visit(op)
        else:
            self.out.ops.append(op)

    def around(self, op: Op, position: int, placement: Placement) -> Strategy | None:
        return self.rules.around(op, position, placement) if isinstance(placement, Shard) else None


def _take_gradients(plan: UpdatePlan, out: Redistributor) -> dict[str, str]:
    """Returns the name of each accumulator's part."""
    program, parts = out.program, {}
    for parameter, shard in plan.gradients.items():
        whole = program.gradients[parameter]
        parts[whole] = out.fresh(whole, "SHARD")
        for rank in program.holders[parameter]:
            out.redistribute(at(rank, Section.REDUCE), [whole], {parts[whole]: shard})
    return parts


def _renamed(op: Op, names: dict[str, str]) -> Op:
    return replace(op.reading(names), outputs=tuple(names.get(name, name) for name in op.outputs))
