from dataclasses import dataclass, replace

from passes.ir import BACKWARD, FORWARD, OPTIMIZE, Program
from passes.mesh import Mesh
from passes.schedules.tasks import Schedule
from passes.sections import Section

_SECTION_OF_ROLE = {FORWARD: Section.F, BACKWARD: Section.BW, OPTIMIZE: Section.UPDATE}


@dataclass(frozen=True)
class CutSections:
    """Puts the stages on ranks, and cuts each into the sections that its tasks run.

    Before: a = f(x) on 0    x@GRAD = f_grad(a@GRAD) on 0    w = sgd_(w, w@GRAD)
    After:  F: a = f(x)      BW: x@GRAD = f_grad(a@GRAD)     update: w = sgd_(w, w@GRAD)
    """

    schedule: Schedule
    mesh: Mesh

    def __call__(self, program: Program) -> Program:
        ops = (replace(op, section=_SECTION_OF_ROLE[op.role]) for op in program.ops)
        return program.with_ops(ops, schedule=self.schedule, rings=self.mesh.standard_rings())
