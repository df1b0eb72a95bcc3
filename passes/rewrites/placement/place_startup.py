from collections import defaultdict
from dataclasses import dataclass, replace

from passes.ir import Op, Program


@dataclass(frozen=True)
class PlaceStartup:
    """Initialises on each rank only the state that it holds.

    Random initialisers share one generator, so every rank runs them all, in order, and drops the
    results that are not its own. That gives the weights of one process under any layout.

    Before: a = uniform()    b = uniform()    c = full(0)
    After:  on the rank that holds a: a = uniform()    b@DROPPED = uniform()
    """

    def __call__(self, program: Program) -> Program:
        everyone = frozenset(range(program.ranks))
        needed_on: dict[str, frozenset[int]] = defaultdict(frozenset)
        for name in program.state:
            needed_on[name] = frozenset(program.holders.get(name, everyone))
        ops: list[Op] = []
        dropped = {}
        for op in reversed(program.startup):
            if op.rank is not None:
                ops.append(op)
                continue
            wanted = frozenset().union(*(needed_on[name] for name in op.outputs))
            ranks = everyone if op.random else wanted
            for name in op.inputs:
                needed_on[name] |= ranks
            state = [name for name in (*op.inputs, *op.outputs) if name in program.holders]
            for rank in sorted(ranks, reverse=True):
                names = {n: f"{n}@DROPPED" for n in state if rank not in program.holders[n]}
                dropped.update({new: program.types[old] for old, new in names.items()})
                outputs = tuple(names.get(name, name) for name in op.outputs)
                ops.append(replace(op.reading(names), outputs=outputs, rank=rank))
        return program.with_ops(program.ops, dropped, startup=tuple(reversed(ops)))
