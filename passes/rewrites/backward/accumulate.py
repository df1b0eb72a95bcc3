from collections import Counter, defaultdict
from dataclasses import dataclass

from passes.analysis.dataflow import producers
from passes.ir import BACKWARD, OPTIMIZE, Op, Program, Type
from passes.ops.registry import sums_gradients


@dataclass(frozen=True)
class Accumulate:
    """Adds each micro-batch's gradients to accumulators, which the optimizer then reads.

    The parts of a shared weight's gradient are added where they arise, and never travel. With
    factors that the forward pass decides, a micro-batch of factor zero is left out, NaN or not.

    Before: w@GRAD = add_n(first, second)    w = sgd_(w, w@GRAD)
    After:  w@GRAD@MERGED += first    w@GRAD@MERGED += second    w = sgd_(w, w@GRAD@MERGED)
    """

    def __call__(self, program: Program) -> Program:
        backward = [op for op in program.ops if op.role == BACKWARD]
        made_by = producers(backward)
        uses = Counter(name for op in backward for name in op.inputs)
        targets: dict[str, list[str]] = defaultdict(list)
        dissolved: set[str] = set()
        merged = {parameter: f"{parameter}@GRAD@MERGED" for parameter in program.gradients}
        for parameter, gradient in program.gradients.items():
            pending = [(gradient, 0)]
            while pending:
                name, own_uses = pending.pop()
                op = made_by[name]
                if sums_gradients(op) and uses[name] == own_uses:
                    dissolved.add(name)
                    pending += [(part, 1) for part in op.inputs]
                else:
                    targets[name].append(merged[parameter])

        scaling = program.scaling
        gate = [scaling.factor] if scaling.factor and scaling.may_be_zero else []
        renamed = {program.gradients[parameter]: name for parameter, name in merged.items()}
        ops: list[Op] = []
        for op in program.ops:
            if op.role == OPTIMIZE:
                ops.append(op.reading(renamed))
            elif dissolved.isdisjoint(op.outputs):
                ops.append(op)
                for name in op.outputs:
                    for total in targets.get(name, ()):
                        ops.append(op.beside("accumulate", (total, name, *gate), total))
        types = {
            merged[name]: Type(program.types[gradient].widened.dtype, program.types[name].shape)
            for name, gradient in program.gradients.items()
        }
        aliases = {**program.aliases, **{old: (new,) for old, new in renamed.items()}}
        return program.with_ops(ops, types, gradients=merged, aliases=aliases)
