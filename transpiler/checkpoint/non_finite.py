"""Keeps a run that has diverged from replacing a good checkpoint.

A model may hold infinities on purpose, as a mask does. So a tensor is spoilt only if training
writes it, and the checkpoint that it would replace does not have the same ones.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from passes.errors import CheckpointError
from passes.rewrites.update.merge_gradients import window_of
from transpiler.bindings.arrays import widened
from transpiler.checkpoint.folder import pinned
from transpiler.checkpoint.holdings import Holdings, LocalTensor
from transpiler.checkpoint.reader import Reader
from transpiler.comm.channels import Arrays
from transpiler.runtime.pipeline import Pipeline


def spoilt(
    arrays: Arrays, state: Holdings, pipeline: Pipeline, directory: Path
) -> Iterator[tuple[str, bool]]:
    """The keys of those of this rank's arrays that are spoilt, and whether each has a NaN."""
    for key, array in arrays.items():
        # Under AMP an overflow waits in gradient merge's window, and cancels the next update.
        is_exempt = pipeline.settings.amp and key.endswith(window_of(""))
        if is_exempt or np.isfinite(values := widened(array)).all():
            continue
        (part,) = state[key].parts_on(pipeline.here.rank)
        if any(part.name in op.outputs for op in pipeline.program.ops):
            bad, saved = ~np.isfinite(values), _saved(key, part, state, pipeline, directory)
            if saved is None or not np.array_equal(values[bad], saved[bad], equal_nan=True):
                yield key, bool(np.isnan(values).any())


def _saved(
    key: str, part: LocalTensor, state: Holdings, pipeline: Pipeline, directory: Path
) -> np.ndarray | None:
    with contextlib.suppress(CheckpointError), pinned(directory) as manifest:
        if manifest and key in manifest.tensors and manifest.tensors[key].type == state[key].type:
            replica = pipeline.here.at.data % manifest.replicas
            return widened(Reader(directory, manifest).tensor(key, replica, part.region))
    return None
