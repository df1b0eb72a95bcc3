"""A program's use of the channels to other ranks."""

import contextlib
from collections.abc import Iterator, Sequence

from passes.compile import Compiled
from transpiler.cluster import session
from transpiler.comm.group import Group
from transpiler.devices import accelerator
from transpiler.devices.cuda import spare_multiprocessors
from transpiler.runtime.eager_code import StepStopped


def open_rings(compiled: Compiled, ranks: Sequence[int]) -> dict[int, Group]:
    """Opens the rings that carry something. `ranks` are those that the job's mesh stands for."""
    program, mesh = compiled.program, compiled.plan.layout.mesh
    used = {op.attrs.get("ring_id") for op in (*program.startup, *program.ops)}
    rings = [
        (ring.id, tuple(ranks[index] for index in group), ring.pair)
        for ring in program.rings
        if ring.id in used
        for group in mesh.groups(ring)
    ]
    if any(is_pair for *_, is_pair in rings):
        spare_multiprocessors(accelerator())
    return session.current().channels.open_among(ranks, rings)


@contextlib.contextmanager
def aborting_on_error() -> Iterator[None]:
    """Tells the peers of an error in the middle of a step, so that they do not wait."""
    try:
        yield
    except StepStopped:
        raise
    except BaseException as error:
        session.current().channels.abort(f"{type(error).__name__}: {error}")
        raise
