from collections import defaultdict
from dataclasses import dataclass
from itertools import chain

from passes.ir import Program
from passes.mesh import REPLICAS_RING
from passes.rewrites.builder import Builder, at
from passes.rewrites.comm.all_reduce import buckets
from passes.rewrites.precision.keep_masters import with_master
from passes.sections import Section


@dataclass(frozen=True)
class AverageParameters:
    """Local SGD: replicas follow their own gradients, and now and then average their parameters.

    They do so after each of the first `begin` steps, and then after every `period`-th.

    Before: update: w = sgd_(w, g)
    After:  update: w = sgd_(w, g)    skip_unless_due(period=4, begin=1)
                    all_reduce(w, ring_id=2)    w = scale(w, 1 / replicas)
    """

    replicas: int
    period: int
    begin: int
    bucket_bytes: int

    def __call__(self, program: Program) -> Program:
        if self.replicas == 1:
            return program
        # The holders of a tied parameter reduce equal buckets, and so round alike.
        groups: dict[tuple[int, ...], list[str]] = defaultdict(list)
        for parameter in program.gradients:
            if not program.is_distributed(parameter):
                groups[program.holders[parameter]] += with_master(parameter, program)
        out = Builder(program, program.ops)
        for rank in range(program.ranks):
            where = at(rank, Section.UPDATE)
            own = [names for holders, names in groups.items() if rank in holders]
            gate = where.beside("skip_unless_due", (), period=self.period, begin=self.begin)
            out.ops.append(gate)
            for names in own:
                for bucket in buckets(names, out.types, self.bucket_bytes):
                    reduce = where.beside("all_reduce", bucket, *bucket, ring_id=REPLICAS_RING)
                    out.ops.append(reduce)
            for name in chain.from_iterable(own):
                out.update(where, "scale", name, scale=1 / self.replicas)
        return out.finish()
