from collections.abc import Mapping
from dataclasses import dataclass

from passes.ir import Op, Program


@dataclass(frozen=True)
class SeedRandom:
    """Seeds the generator before each random op, from the step, replica, micro-batch and op.

    A draw then does not depend on the schedule or the layout, and recompute repeats it. What has no
    rows, such as noise in the optimizer, is drawn alike everywhere. Tensor ranks draw alike,
    unless each draws for its own part.

    An op's stream is its place among the graph's random ops, which other traces of a model share.

    Before: y = dropout(x)
    After:  seed(stream=0)    y = dropout(x)
    """

    streams: Mapping[int | None, int]  # by key

    def __call__(self, program: Program) -> Program:
        ops: list[Op] = []
        for op in program.ops:
            if op.random:
                apart = {} if program.splits.keys().isdisjoint(op.outputs) else {"split": True}
                ops.append(
                    op.beside(
                        "seed", (), stream=self.streams.get(op.key), shared=op.draws_once, **apart
                    )
                )
            ops.append(op)
        return program.with_ops(ops)
