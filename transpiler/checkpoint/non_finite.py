"""Keeps a run that has diverged from replacing a good checkpoint.

A model may hold infinities on purpose, as a mask does. So a tensor is spoilt only if training
writes it or it has a NaN, and the checkpoint that it would replace does not have the same ones.
"""

import contextlib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np

from passes.errors import CheckpointError
from passes.rewrites.update.merge_gradients import window_of
from transpiler.bindings.arrays import widened
from transpiler.checkpoint.holdings import Holdings, LocalTensor
from transpiler.checkpoint.manifest import Manifest
from transpiler.checkpoint.reader import Reader
from transpiler.comm.channels import Arrays
from transpiler.runtime.pipeline import Pipeline


class Spoilage:
    """Compares this rank's arrays with the checkpoint in a folder, if it has one."""

    def __init__(
        self, state: Holdings, pipeline: Pipeline, directory: Path, old: Manifest | None
    ) -> None:
        self._state, self._pipeline, self._old = state, pipeline, old
        self._reader = old and Reader(directory, old)

    def among(self, arrays: Arrays) -> Iterator[tuple[str, bool]]:
        """The keys of those that are spoilt, and whether each has a NaN."""
        for key, array in arrays.items():
            # Under AMP an overflow waits in gradient merge's window, and cancels the next update.
            is_exempt = self._pipeline.settings.amp and key.endswith(window_of(""))
            if is_exempt or np.isfinite(values := widened(array)).all():
                continue
            (part,) = self._state[key].parts_on(self._pipeline.here.rank)
            is_trained, has_nan = part.name in self._written, bool(np.isnan(values).any())
            if not (is_trained or has_nan):
                continue
            bad, saved = ~np.isfinite(values), self._saved(key, part)
            if saved is None:
                if is_trained:
                    yield key, has_nan
            elif not np.array_equal(values[bad], saved[bad], equal_nan=True):
                yield key, has_nan

    @cached_property
    def _written(self) -> set[str | None]:
        return {name for op in self._pipeline.program.ops for name in op.outputs}

    def _saved(self, key: str, part: LocalTensor) -> np.ndarray | None:
        old, reader = self._old, self._reader
        if old and reader and key in old.tensors and old.tensors[key].type == self._state[key].type:
            with contextlib.suppress(CheckpointError):
                replica = self._pipeline.here.at.data % old.replicas
                return widened(reader.tensor(key, replica, part.region))
        return None
