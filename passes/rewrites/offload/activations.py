from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from passes.analysis.dataflow import data_read
from passes.ir import Op, Program
from passes.rewrites.offload.copies import Copies
from passes.sections import BW, B, F, W


@dataclass(frozen=True)
class OffloadActivations:
    """Keeps the results of some ops on the host between the forward and the backward pass.

    A value leaves at the end of the block that last uses it, while the next block computes. It is
    fetched while the backward pass is one block away from it.

    Before: F: a = f(x)    b = g(a)    BW: b@GRAD = h_grad(c@GRAD)    a@GRAD = g_grad(a, b@GRAD)
    After:  F: a = f(x)    b = g(a)    a@HOST = offload(a)
            BW: a@COMING = prefetch(a@HOST)    b@GRAD = h_grad(c@GRAD)
                a@BACK = reload(a@COMING)    a@GRAD = g_grad(a@BACK, b@GRAD)
    """

    keys: Collection[int | None]  # of those ops
    blocks: Mapping[int | None, int]  # by the key of a forward op

    def __call__(self, program: Program) -> Program:
        copies, chosen = Copies(program), self._chosen(program)
        read = dict(zip(map(id, program.ops), data_read(program)))
        tasks: dict[tuple[int | None, str | None], list[Op]] = defaultdict(list)
        for op in program.ops:
            tasks[op.stage, op.section].append(op)
        for stage in range(len(program.placement)):
            backward = [tasks[stage, kind] for kind in (BW, B, W) if tasks[stage, kind]]
            needed = {name for ops in backward for op in ops for name in read[id(op)]}
            on_host = self._offload(tasks[stage, F], chosen & needed, copies)
            back: dict[str, str] = {}
            for ops in backward:
                early = ops[0]
                for run in copies.runs(ops, self._backward_starts(ops)):
                    names = {name: None for op in run for name in read[id(op)]}
                    new = {name: on_host.pop(name) for name in names if name in on_host}
                    back |= copies.fetch(new, early, run[0])
                    early = run[0] if new else early
                    for op in run:
                        own = {name: back[name] for name in read[id(op)] if name in back}
                        copies.instead[id(op)] = op.reading(own)
        return copies.finish()

    def _chosen(self, program: Program) -> set[str]:
        """With what passes have made of those results. Sizes and seeds may live on the host."""
        names: set[str] = set()
        for op in program.ops:
            is_chosen = not names.isdisjoint(op.inputs) if op.key is None else op.key in self.keys
            if op.section == F and is_chosen:
                names.update(filter(None, op.outputs))
        types = {name: program.types[name] for name in names}
        large = {
            n for n, x in types.items() if (x.is_float or x.item_bytes == 1) and not x.is_scalar
        }
        return large.difference(program.state, *(op.overwrites for op in program.ops))

    def _offload(self, ops: Sequence[Op], names: set[str], copies: Copies) -> dict[str, str]:
        """Returns the name of each value's copy."""
        blocks = [(i, self.blocks[op.key]) for i, op in enumerate(ops) if op.key in self.blocks]
        starts = {i for (_, before), (i, block) in pairwise(blocks) if block != before}
        last = {
            name: id(run[-1])
            for run in copies.runs(ops, starts)
            for op in run
            for name in (*op.inputs, *op.outputs)
            if name in names
        }
        on_host, leaving = dict(zip(last, copies.fresh(last, "HOST"))), defaultdict(list)
        for name, end in last.items():
            leaving[end].append(name)
        for op in (op for op in ops if id(op) in leaving):
            own = leaving[id(op)]
            copies.after[id(op)].append(op.beside("offload", own, *map(on_host.__getitem__, own)))
        return on_host

    def _backward_starts(self, ops: Sequence[Op]) -> set[int]:
        """What is computed again for a gradient op comes before it, and belongs to its block."""
        blocks = [
            (i, self.blocks[op.forward]) for i, op in enumerate(ops) if op.forward in self.blocks
        ]
        return {i + 1 for (i, block), (_, after) in pairwise(blocks) if block != after}
