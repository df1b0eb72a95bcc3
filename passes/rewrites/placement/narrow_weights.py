from dataclasses import dataclass, replace

from passes.ir import OPTIMIZE, Op, Program, Trait, Type
from passes.ops.registry import forward_rule_of, rule_of
from passes.rewrites.builder import Builder, at
from passes.sections import TASKS, Section


@dataclass(frozen=True)
class NarrowWeights:
    """Rounds each product's weight once a step, and not in every task. The master stays the state.

    Before: F: y = matmul(x, w)
    After:  begin: w@NARROW = convert(w)    F: y = matmul(x, w@NARROW)
    """

    dtype: str

    def __call__(self, program: Program) -> Program:
        changing = {name for op in program.ops if op.role != OPTIMIZE for name in op.overwrites}
        masters = {
            name
            for name in program.state.keys() - changing
            if program.types[name].dtype == "float32" and program.types[name].shape
        }
        out, ops, shardings = Builder(program), [], dict(program.shardings)
        made: set[tuple[int, str]] = set()
        for op in program.ops:
            copies = {n: f"{n}@NARROW" for n in op.inputs if n in masters and _is_product(op)}
            for name, copy in copies.items():
                if (rank := program.rank_of(op), name) not in made:
                    made.add((rank, name))
                    type = Type(self.dtype, program.types[name].shape)
                    out.add(at(rank, Section.BEGIN), "convert", [name], copy, type)
                    if program.sharding_of(name).is_sharded:
                        shardings[copy] = replace(shardings[name], pipeline=())
            ops.append(op.reading(copies))
        out.ops += ops
        return out.finish(shardings=shardings)


def _is_product(op: Op) -> bool:
    kinds = rule_of(op.type).amp, forward_rule_of(op.type).amp
    return Trait.AMP in op.traits and op.section in TASKS and "all" in kinds
