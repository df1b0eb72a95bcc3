from collections.abc import Mapping
from dataclasses import dataclass

from passes.ir import BACKWARD, OPAQUE, Op, Program


@dataclass(frozen=True)
class SeedRandom:
    """Seeds the generator before each random op, from the step, replica, micro-batch and op.

    A draw then does not depend on the schedule or the layout, and recompute repeats it. What has no
    rows, such as noise in the optimizer, is drawn alike everywhere. The ranks of a stage draw
    alike, unless each draws for its own part.

    An op's stream is its place among the graph's random ops, which other traces of a model share.

    Before: y = dropout(x)
    After:  seed(stream=0)    y = dropout(x)
    """

    streams: Mapping[int | None, int]  # by key

    def __call__(self, program: Program) -> Program:
        ops: list[Op] = []
        for op in program.ops:
            # A stack does not outlast a seeding, so its maker and its user share the maker's.
            at = _maker_of_stack(op, ops, program) if op.random else len(ops)
            if op.random and not (at < len(ops) and ops[at].random):
                axes = {axis for n in op.outputs for axis, _ in program.sharding_of(n).shards()}
                apart = {"split": tuple(sorted(axes))} if axes else {}
                stream = self.streams.get(op.key)
                ops.insert(
                    at,
                    op.beside("seed", (), stream=stream, shared=program.draws_alike(op), **apart),
                )
            ops.append(op)
        return program.with_ops(ops)


def _maker_of_stack(user: Op, before: list[Op], program: Program) -> int:
    """Its index, or else the place of the user itself."""
    stacks = {n for n in user.inputs if user.role == BACKWARD and program.types[n].dtype == OPAQUE}
    makers = (n for n in reversed(range(len(before))) if stacks & {*before[n].outputs})
    return next(makers, len(before)) if stacks else len(before)
