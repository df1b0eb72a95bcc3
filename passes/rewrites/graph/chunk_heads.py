from collections.abc import Collection
from dataclasses import dataclass, replace

from passes.ir import Op, Program, Type
from passes.rewrites.graph.heads import Head, heads_in
from passes.sections import Section


@dataclass(frozen=True)
class ChunkHeads:
    """Computes a head's loss and gradients from a chunk of its logits at a time.

    The backward pass computes each chunk again, and only a few numbers are kept for each token.
    A head whose logits are `fetched` stays as it is.

    Before: F: logits = matmul(x, w)    softmax, loss = cross_entropy_with_softmax(logits, y)
    After:  F: sums = head_statistics(w, x, y)    loss = head_loss(y, sums)
            BW: w@GRAD, x@GRAD = head_grad(w, x, y, sums, loss@GRAD)
    """

    rows: int | None = None
    fetched: Collection[str] = ()

    def __call__(self, program: Program) -> Program:
        instead: dict[int, list[Op]] = {}
        types = {}
        for head in filter(self._can_go, heads_in(program, self.rows)):
            weight, x, labels, *bias = head.operands
            sums, loss = f"{head.loss}@STATISTICS", head.forward[-1]
            wide = program.types[head.loss].widened.dtype
            types[sums] = Type(wide, (*program.types[labels].shape[:-1], 2))
            instead |= {id(op): [] for op in (*head.forward, *head.backward)}
            instead[id(loss)] = [
                _at(loss, "head_statistics", head, head.operands, sums),
                _at(loss, "head_loss", head, (labels, sums), head.loss),
            ]
            if head.backward:
                inputs = weight, x, labels, sums, head.backward[0].inputs[-1], *bias
                first = head.backward[0]
                instead[id(first)] = [_at(first, "head_grad", head, inputs, *head.gradients)]
        if not instead:
            return program
        ops = (each for op in program.ops for each in instead.get(id(op), [op]))
        return program.with_ops(ops, types)

    def _can_go(self, head: Head) -> bool:
        places = {(op.section, op.stage) for op in (*head.forward, *head.backward)}
        stage = head.forward[0].stage
        is_together = places <= {(Section.F, stage), (Section.BW, stage)}
        return is_together and head.inner.isdisjoint(self.fetched)


def _at(op: Op, type: str, head: Head, inputs: tuple[str, ...], *outputs: str) -> Op:
    made = op.beside(type, inputs, *outputs, **head.attrs)
    return replace(made, source=head.forward[-1].source, sublayer=op.sublayer)
