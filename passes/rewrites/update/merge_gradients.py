from dataclasses import dataclass

from passes.ir import Program
from passes.rewrites.builder import Builder, at
from passes.rewrites.update.update_head import at_head_of_update, with_state
from passes.sections import Section


def window_of(parameter: str) -> str:
    return f"{parameter}@GRAD@WINDOW"


@dataclass(frozen=True)
class MergeGradients:
    """Updates once in `steps` steps, with the mean or the sum of their gradients.

    Afterwards an accumulator holds what the update saw, or else that step's own gradient. The loss
    scale changes only with an update, so it is the same throughout a window.

    Before: update: w = sgd_(w, g)
    After:  update: window += g    skip_unless_due(period=4)
                    g = overwrite(g, window)    g = scale(g, 1 / 4)    window = fill_(window, 0)
                    w = sgd_(w, g)
    """

    steps: int
    average: bool = True

    def __call__(self, program: Program) -> Program:
        windows = [(window_of(p), program.types[g], 0.0, p) for p, g in program.gradients.items()]
        program = with_state(program, windows)
        held = [
            (at(rank, Section.UPDATE), gradient, window_of(parameter))
            for parameter, gradient in program.gradients.items()
            for rank in program.holders[parameter]
        ]
        head = Builder(program)
        for where, gradient, window in held:
            head.update(where, "accumulate", window, gradient)
            if program.scaling.loss_scale:  # for a step that ends at the gate
                head.update(where, "ratio", gradient, program.scaling.loss_scale)
        for rank in range(program.ranks):
            where = at(rank, Section.UPDATE)
            head.ops.append(where.beside("skip_unless_due", (), period=self.steps))
        for where, gradient, window in held:
            head.update(where, "overwrite", gradient, window)
            if self.average:
                head.update(where, "scale", gradient, scale=1 / self.steps)
            head.update(where, "fill_", window, value=0.0)
        return program.with_ops(at_head_of_update(program.ops, head.ops))
