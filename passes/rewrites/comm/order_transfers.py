from dataclasses import dataclass, replace
from itertools import filterfalse

from passes.ir import Program
from passes.schedules.costs import Costs
from passes.schedules.tasks import Order, Task, Transfer
from passes.schedules.transfers import place_transfers
from passes.sections import Section


@dataclass(frozen=True)
class OrderTransfers:
    """Places the sends and receives among the schedule's tasks, safe even if each one blocks."""

    costs: Costs | None = None

    def __call__(self, program: Program) -> Program:
        assert program.schedule is not None
        edges = sorted(
            (op.stage, op.peer_stage)
            for op in program.ops
            if op.type == "send_v2" and op.stage is not None and op.peer_stage is not None
        )
        orders = place_transfers(program.schedule, edges, self.costs)
        if any(op.section == Section.WHOLE for op in program.ops):
            orders = tuple(map(_forward_first, orders))
        return replace(program, orders=orders)


def _forward_first(order: Order) -> Order:
    """Forward work never waits for backward work, so either part is as safe as the whole was."""

    def is_forward(task: Task | Transfer) -> bool:
        if isinstance(task, Transfer):
            return (task.peer_stage > task.stage) == (task.kind == Section.SEND)
        return task.kind == Section.F

    return (*filter(is_forward, order), Task(Section.WHOLE, 0, 0), *filterfalse(is_forward, order))
