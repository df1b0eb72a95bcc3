from dataclasses import dataclass, replace

from passes.analysis.sharding.propagation import Strategy
from passes.analysis.sharding.search import TensorPlan
from passes.ir import Op, Program
from passes.ops.inserted import axis_of
from passes.ops.registry import rule_of
from passes.rewrites.sharding.split_tensors import Splitter
from passes.sharding import PARTIAL, Placement, Shard


@dataclass(frozen=True)
class SplitTokens:
    """Gives each context rank a run of each row's tokens, and all tokens of some of the heads.

    The weights' gradients are then partial sums, which are added up once a step.

    Before: q = matmul(x, w)    y = attention(q, k, v)
    After:  x@PART = reshard(x)    q = matmul(x@PART, w)    q@PART = all_to_all(q)
            y = attention(q@PART, k@PART, v@PART)    y@PART = all_to_all(y)
    """

    plan: TensorPlan
    graph: Program

    def __call__(self, program: Program) -> Program:
        return _TokenSplitter(program, self.plan, self.graph, "context").run()


class _TokenSplitter(Splitter):
    def strategy(self, op: Op, found: list[Placement]) -> Strategy:
        if axis_of(op) != "tensor":
            return super().strategy(op, found)
        if tokens := _tokens_among([*self._on_tensor_ranks(op), *found]):
            return Strategy.all(op, replace(tokens, parts=self.plan.parts))
        return Strategy.all(op, PARTIAL) if PARTIAL in found else Strategy.all(op)

    def around(self, op: Op, position: int, placement: Placement) -> Strategy | None:
        is_of_heads = isinstance(placement, Shard) and not placement.length
        if is_of_heads and op.key is not None and not rule_of(op.type).reads_sizes:
            return None
        return super().around(op, position, placement)

    def takes_partial(self, op: Op, name: str) -> bool:
        return not _tokens_among(self._on_tensor_ranks(op)) and super().takes_partial(op, name)

    def _on_tensor_ranks(self, op: Op) -> list[Placement]:
        """What they share out by tokens must be a context rank's own already."""
        return [self.program.sharding_of(name).tensor for name in (*op.inputs, *op.outputs)]


def _tokens_among(placements: list[Placement]) -> Shard | None:
    return next((each for each in placements if isinstance(each, Shard) and each.length), None)
