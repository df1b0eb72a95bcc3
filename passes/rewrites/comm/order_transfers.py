from dataclasses import dataclass, replace

from passes.ir import Program
from passes.schedules.costs import Costs
from passes.schedules.transfers import place_transfers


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
        return replace(program, orders=place_transfers(program.schedule, edges, self.costs))
