from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from passes.analysis.dataflow import producers
from passes.analysis.sharding.own_rows import RowPlan, following
from passes.analysis.sharding.propagation import Strategy
from passes.ir import FORWARD, GLOBAL_SHARE, OPAQUE, REPLICA_SHARE, Op, Program, Trait, Type
from passes.ops.inserted import DECLARED
from passes.ops.nn import batch_sum_attrs, needs_moments
from passes.rewrites.loss.gather_rows import list_of
from passes.rewrites.sharding.propagate import Propagator
from passes.rewrites.sharding.redistribute import Redistributor
from passes.sections import Section
from passes.sharding import AVERAGE, PARTIAL, REPLICATED, Placement, Rows, Scaled, Shard, Sharding


@dataclass(frozen=True)
class SplitRows:
    """Has each replica run the ops on the whole batch on its own rows, wherever their rules allow.

    Replicas add up their sums over rows, and gather only what an op needs all rows of. A weight's
    gradient stays a partial sum until the step adds up all gradients.

    Before: whole: all_gather_rows(parts)    x = join_batch(parts)    y = batch_norm_(x, ...)
    After:  whole: keep_own_rows(parts)    x = join_batch(parts)
                   m = batch_moments(x)    all_reduce(m)    y = batch_norm_(x, ..., m)
    """

    plan: RowPlan

    def __call__(self, program: Program) -> Program:
        if not self.plan.strategies:
            return program
        out = Redistributor(program, "data")
        ops = list(_with_own_shares(self._keeping_own_rows(program, out), out))
        _RowSplitter(out, ops, self.plan).rewritten(ops)
        return out.finish()

    def _keeping_own_rows(self, program: Program, out: Redistributor) -> list[Op]:
        lists = {list_of(name, Section.WHOLE): rows for name, rows in self.plan.joined.items()}
        for name, rows in lists.items():
            out.declare(name, rows)
        return [
            op.beside("keep_own_rows", op.inputs, *op.outputs)
            if op.type == "all_gather_rows" and op.inputs[0] in lists
            else op
            for op in program.ops
        ]


def _with_own_shares(ops: list[Op], out: Redistributor) -> Iterator[Op]:
    """A gradient without rows goes back to the micro-batches, or straight to its accumulator."""
    made_by, readers = producers(ops), defaultdict(list)
    for op in ops:
        for name in op.inputs:
            readers[name].append(op)
    shares: dict[str, tuple[Op, str]] = {}  # what no micro-batch needs, with its maker
    for op in ops:
        maker = made_by.get(op.inputs[0]) if op.inputs[1:] == (GLOBAL_SHARE,) else None
        if op.type == "weigh" and maker and maker.section == Section.WHOLE:
            share = out.fresh(op.inputs[0], "SHARE")
            yield maker.beside("own_share", op.inputs[:1], share)
            users = readers[op.outputs[0]]
            if all(each.type == "accumulate" and each.stage == maker.stage for each in users):
                shares[op.outputs[0]] = maker, share
            else:
                yield replace(op, inputs=(share, REPLICA_SHARE))
        elif op.type == "accumulate" and op.inputs[1] in shares:
            maker, share = shares[op.inputs[1]]
            yield maker.beside("accumulate", (op.inputs[0], share), op.inputs[0])
        else:
            yield op


class _RowSplitter(Propagator):
    def __init__(self, out: Redistributor, ops: list[Op], plan: RowPlan) -> None:
        super().__init__(out, ops)
        self.plan = plan
        self.moments: dict[int | None, str] = {}  # by the key of a batch norm

    def visit(self, op: Op) -> None:
        out, start = self.out, len(self.out.ops)
        if op.type == "own_share":
            addend = out.placed_as(op, op.inputs[0], PARTIAL)
            out.ops.append(op.reading({op.inputs[0]: addend}))
        elif op.type in ("no_rows", "collect_rows") or op.section == Section.UPDATE:
            out.ops.append(op)
        else:
            super().visit(op)
        self._keep_beside_stack(op, start)

    def strategy(self, op: Op, found: list[Placement]) -> Strategy:
        if planned := self._planned(op):
            outputs = (_after_rescaling(each) for each in planned.outputs)
            return Strategy(planned.inputs, tuple(outputs))
        if op.type == "own_rows" and not isinstance(found[-1], Rows):
            return Strategy.all(op)
        return super().strategy(op, found)

    def around(self, op: Op, position: int, placement: Placement) -> Strategy | None:
        is_original = op.role == FORWARD and op.key is not None
        if is_original or not isinstance(placement, Rows):
            return None
        if op.type == "own_rows" and position == 0:  # the list decides
            return None
        if op.section != Section.WHOLE and op.type != "own_rows":
            return None
        return following(op, position, placement, self.out.types)

    def takes_partial(self, op: Op, name: str) -> bool:
        return op.type == "own_share" or (not self._planned(op) and super().takes_partial(op, name))

    def add(self, op: Op, strategy: Strategy) -> None:
        out, planned = self.out, self._planned(op)
        if planned and (op.forward in self.moments or needs_moments(op, out.types)):
            op = self._synchronised(op)
        first = planned.outputs[0] if planned else REPLICATED
        if _after_rescaling(first) == first:
            out.ops.append(op)
            return
        local = out.fresh(op.outputs[0], "OWN")
        out.ops.append(replace(op, outputs=(local,)))
        out.declare(local, first)
        out.redistribute(op, [local], {op.outputs[0]: strategy.outputs[0]})

    def _planned(self, op: Op) -> Strategy | None:
        is_planned = op.key is not None and op.section == Section.WHOLE
        return self.plan.strategies.get(op.key) if is_planned else None

    def _synchronised(self, op: Op) -> Op:
        x, attrs = op.inputs[0], batch_sum_attrs(op, self.out.types)
        if op.role == FORWARD:
            self.moments[op.key] = self._summed(op, "batch_moments", [x], attrs)
            sums = [self.moments[op.key]]
        else:
            moments = self.moments[op.forward]
            operands = [x, op.inputs[-1], moments]
            sums = [moments, self._summed(op, "batch_gradient_sums", operands, attrs)]
        return replace(op, inputs=(*op.inputs, *sums), traits=op.traits | {Trait.SYNCHRONISED})

    def _summed(self, op: Op, type: str, operands: list[str], attrs: dict[str, Any]) -> str:
        out, name = self.out, f"{next(filter(None, op.outputs))}@{type.upper()}"
        out.types[name] = DECLARED[type](Type(OPAQUE), *(out.types[x] for x in operands), **attrs)
        if isinstance(shard := out.shardings.get(operands[0], Sharding()).tensor, Shard):
            out.shardings[name] = Sharding(tensor=shard.on_dim(1))
        out.emit(op, type, operands, {name: PARTIAL}, **attrs)
        out.add_up(op, name)
        return name

    def _keep_beside_stack(self, user: Op, start: int) -> None:
        """A stack does not outlast an op of the host, so those that were added go before it."""
        stacks = {name for name in user.inputs if self.out.types[name].dtype == OPAQUE}
        ops = self.out.ops
        if stacks and start and not stacks.isdisjoint(ops[start - 1].outputs):
            end = next(n for n in range(start, len(ops)) if ops[n].key == user.key)
            ops.insert(end - 1, ops.pop(start - 1))


def _after_rescaling(placement: Placement) -> Placement:
    """A forward value may be fetched, so it is rescaled at once."""
    if isinstance(placement, Scaled):
        return REPLICATED
    return PARTIAL if placement is AVERAGE else placement
