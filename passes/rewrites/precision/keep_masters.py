from collections.abc import Collection
from dataclasses import dataclass, replace

from passes.ir import OPTIMIZE, Op, Program, State

MASTER = "_fp32_master_0"  # ends the name of a 16-bit weight's float32 copy, as in Paddle


@dataclass(frozen=True)
class KeepMasters:
    """Has the optimizer update a float32 copy of each 16-bit weight, which is then rounded from it.

    An update is often too small to change a 16-bit number. The optimizer's ops were built for
    float32, and `accumulate` sums the gradients in it.

    Before: w = adam_(w, g, moment)
    After:  master = adam_(master, g, moment)    w = overwrite(w, master)
            startup: master = convert(w)
    """

    narrow: Collection[str]  # the state that is stored in 16 bits

    def __call__(self, program: Program) -> Program:
        writers = {
            name: index
            for index, op in enumerate(program.ops)
            for name in op.overwrites
            if op.role == OPTIMIZE and name in program.gradients and name in self.narrow
        }
        masters = {name: name + MASTER for name in writers}
        changed = {name for op in program.ops if op.role != OPTIMIZE for name in op.overwrites}
        behind, ops = changed & masters.keys(), []
        for index, op in enumerate(program.ops):
            if op.role != OPTIMIZE:
                ops.append(op)
                continue
            for name in sorted(behind.intersection(op.inputs)):  # as weight_norm's are
                ops.append(op.beside("overwrite", (masters[name], name), masters[name]))
                behind.remove(name)
            outputs = tuple(masters.get(name, name) for name in op.outputs)
            ops.append(replace(op.reading(masters), outputs=outputs))
            last = (name for name in op.overwrites if writers.get(name) == index)
            ops += [op.beside("overwrite", (name, masters[name]), name) for name in last]
        return program.with_ops(
            ops,
            {master: program.types[name].widened for name, master in masters.items()},
            state={**program.state, **dict.fromkeys(masters.values(), State("optimizer"))},
            startup=(*program.startup, *(Op("convert", (n,), (masters[n],)) for n in masters)),
        )


def with_master(weight: str, program: Program) -> list[str]:
    return [name for name in (weight, weight + MASTER) if name in program.state]
