"""What a replica that was fed no rows reports."""

import numpy as np

from passes.analysis.means import means_in
from passes.compile import Compiled
from transpiler.bindings.arrays import converted, widened
from transpiler.cluster import session


def borrow_means(
    found: dict[str, np.ndarray], compiled: Compiled, rank: int, rows: int
) -> dict[str, np.ndarray]:
    """Its sums are zero. For a mean it gets that of the others, so that it pulls none down."""
    settings, loss = compiled.plan.settings, compiled.program.loss or ""
    names = means_in(compiled.phases)
    if compiled.phases.is_given:
        names = names - {loss} if settings.loss_reduction == "sum" else names | {loss}
    own = {name: found[name] for name in sorted(names & found.keys()) if rows}
    ranks, task = compiled.plan.layout.mesh.along(rank, "data"), "the means of a step"
    shares = session.current().channels.gather(ranks, task, rows, own, task)
    borrowed = {}
    for name in {name for _, arrays in shares for name in arrays if not rows}:
        weights, parts = zip(*((count, each[name]) for count, each in shares if name in each))
        mean = np.average(list(map(widened, parts)), axis=0, weights=weights)
        borrowed[name] = converted(np.asarray(mean), parts[0].dtype)
    return found | borrowed
