from dataclasses import dataclass

from passes.ir import Op, Program


@dataclass(frozen=True)
class SeedRandom:
    """Seeds the generator before each random op, from the step, replica, micro-batch and op.

    A draw then does not depend on the schedule or the layout, and recompute repeats it. What has no
    rows, such as noise in the optimizer, is drawn alike everywhere. Tensor ranks draw alike,
    unless each draws for its own part.

    Before: y = dropout(x)
    After:  seed(stream=7)    y = dropout(x)
    """

    def __call__(self, program: Program) -> Program:
        ops: list[Op] = []
        for op in program.ops:
            if op.random:
                apart = {} if program.splits.keys().isdisjoint(op.outputs) else {"split": True}
                ops.append(op.beside("seed", (), stream=op.key, shared=op.draws_once, **apart))
            ops.append(op)
        return program.with_ops(ops)
