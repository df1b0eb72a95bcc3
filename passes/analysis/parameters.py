"""Which parameter each of the optimizer's values belongs to."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import islice

from passes.ir import Op, Program


def parameters_of(updates: Sequence[Op], program: Program) -> dict[str, str]:
    """Maps values and optimizer state to their parameter.

    What joins several parameters (a global norm) or serves several (the learning rate) has none.
    """
    roots = {name: name for name, state in program.state.items() if state.kind != "optimizer"}
    roots.update({gradient: name for name, gradient in program.gradients.items()})
    first = _propagate(updates, roots, program)
    # State belongs to a parameter if all ops that relate it to any relate it to that one.
    partners: dict[str, set[str]] = defaultdict(set)
    written = {name for op in updates for name in op.overwrites}
    for op in updates:
        about = set(islice({first[name] for name in op.inputs if name in first}, 2))  # or more
        for name in op.inputs:
            if name in written and name not in roots:
                partners[name] |= about
    roots.update({name: about.pop() for name, about in partners.items() if len(about) == 1})
    return _propagate(updates, roots, program)


def _propagate(updates: Sequence[Op], roots: dict[str, str], program: Program) -> dict[str, str]:
    parameter_of = dict(roots)
    for op in updates:
        about = {parameter_of[name] for name in op.inputs if name in parameter_of}
        if len(about) == 1:
            fresh = [name for name in op.outputs if name not in program.state]
            parameter_of.update(dict.fromkeys(fresh, about.pop()))
    return parameter_of
