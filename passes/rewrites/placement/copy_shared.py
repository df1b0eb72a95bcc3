from collections import defaultdict
from dataclasses import dataclass, replace

from passes.ir import OPTIMIZE, Op, Program, Trait


@dataclass(frozen=True)
class CopyShared:
    """Computes constants and "gpu:all" values on each stage that uses them.

    The copies are equal, so the first one's backward ops serve them all.

    Before: m = f(x) everywhere    a = g(m) on 0    b = h(a, m) on 1
    After:  m = f(x) on 0    m@1 = f(x) on 1    a = g(m) on 0    b = h(a, m@1) on 1
    """

    def __call__(self, program: Program) -> Program:
        used_on: dict[str, set[int | None]] = defaultdict(set)
        extra: dict[int, list[int | None]] = {}
        for index in reversed(range(len(program.ops))):
            op = program.ops[index]
            if op.role == OPTIMIZE:
                continue
            stages = {op.stage}
            if Trait.EVERYWHERE in op.traits:
                stages = stages.union(*(used_on[name] for name in op.outputs))
                extra[index] = sorted(stages - {op.stage}, key=str)
            for name in op.inputs:
                used_on[name] |= stages

        local: dict[int | None, dict[str, str]] = defaultdict(dict)
        ops: list[Op] = []
        types, aliases = {}, dict(program.aliases)
        for index, op in enumerate(program.ops):
            if index in extra:
                op = replace(op, traits=op.traits - {Trait.EVERYWHERE})
            ops.append(op.reading(local[op.stage]))
            for stage in extra.get(index, ()):
                copies = {name: f"{name}@{stage}" for name in op.outputs}
                copy = op.reading(local[stage])
                ops.append(replace(copy, outputs=tuple(copies.values()), stage=stage))
                local[stage].update(copies)
                for name, new in copies.items():
                    types[new] = program.types[name]
                    aliases[name] = (*aliases.get(name, (name,)), new)
        return program.with_ops(ops, types, aliases=aliases)
