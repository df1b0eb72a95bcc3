"""Keeps track of the parameters that a job's steps use on the whole batch, or in eager regions."""

import logging
import weakref
from typing import NamedTuple

from passes.compile import Compiled
from passes.doubts import cost_of_whole_batch
from passes.ops.eager import regions_in
from transpiler.runtime.pipeline import Pipeline


class Unpipelined(NamedTuple):
    whole_batch: set[str]
    eager: set[str]


_LOG = logging.getLogger("transpiler")
_NOTED: weakref.WeakKeyDictionary[Pipeline, Unpipelined] = weakref.WeakKeyDictionary()


def note(job: Pipeline, compiled: Compiled) -> None:
    """Adds those of one more program. The first rank logs the cost, for the first that has any."""
    names, graph = _NOTED.setdefault(job, Unpipelined(set(), set())), compiled.plan.placed
    if compiled.program.gradients or not job.program.gradients:
        read = (name for op in regions_in(graph) for name in op.inputs)
        names.eager.update(
            n for n in read if n in graph.state and graph.state[n].kind == "parameter"
        )
    if not compiled.program.gradients:
        return
    is_first = not names.whole_batch and job.here.rank == 0
    if is_first and (cost := cost_of_whole_batch(compiled.phases)):
        _LOG.warning(cost)
    names.whole_batch.update(compiled.phases.unpipelined())


def keys_of(job: Pipeline) -> dict[str, list[str]]:
    """For each field of `Unpipelined`, as in the job's state dict."""
    keys = {name: name for name in job.program.state} if job.layer is None else job.keys
    noted = _NOTED.get(job, Unpipelined(set(), set()))._asdict()
    return {field: [k for k, name in keys.items() if name in each] for field, each in noted.items()}
