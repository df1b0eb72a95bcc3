"""Keeps track of the parameters that a job's steps use on the whole batch."""

import logging
import weakref

from passes.compile import Compiled
from passes.doubts import cost_of_whole_batch
from transpiler.runtime.pipeline import Pipeline

_LOG = logging.getLogger("transpiler")
_NOTED: weakref.WeakKeyDictionary[Pipeline, set[str]] = weakref.WeakKeyDictionary()


def note(job: Pipeline, compiled: Compiled) -> None:
    """Adds those of one more program. The first rank logs the cost, for the first that has any."""
    names = _NOTED.setdefault(job, set())
    if not compiled.program.gradients:
        return
    if not names and job.here.rank == 0 and (cost := cost_of_whole_batch(compiled.phases)):
        _LOG.warning(cost)
    names.update(compiled.phases.unpipelined())


def keys_of(job: Pipeline) -> list[str]:
    """As in the job's state dict."""
    names = _NOTED.get(job, set())
    if job.layer is None:
        return [name for name in job.program.state if name in names]
    return [key for key, name in job.keys.items() if name in names]
