"""What the runtime gives a step's micro-batches: their parts of the feed, and the row scalars."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from passes.compile import Compiled
from passes.ir import GLOBAL_ROWS, GLOBAL_SHARE, REPLICA_ROWS, REPLICA_SHARE, ROW_FACTOR, ROWS
from transpiler.bindings import device_memory, tensors
from transpiler.bindings.arrays import along
from transpiler.bindings.tensors import Tensor
from transpiler.runtime.handshake import Batch

_BY_ROWS = (ROWS, REPLICA_SHARE, GLOBAL_SHARE, ROW_FACTOR)


class Given:
    def __init__(
        self, compiled: Compiled, arrays: Mapping[str, np.ndarray], batch: Batch, place: Any
    ) -> None:
        self._compiled, self._arrays, self._batch, self._place = compiled, arrays, batch, place
        self._uploaded: dict[tuple[int, str], Tensor] = {}

    def upload(self, names: Iterable[str]) -> None:
        """For a step's opening. Later, a copy to a device would wait for all that is queued."""
        keys = [
            (index, name)
            for name in names
            if name in (*self._arrays, *_BY_ROWS, REPLICA_ROWS, GLOBAL_ROWS)
            for index in range(self._batch.micro_batches if self._varies(name) else 1)
        ]
        arrays = [self._array(*key) for key in keys]
        self._uploaded = dict(zip(keys, device_memory.upload(arrays, self._place)))

    def tensor(self, micro_batch: int, name: str) -> Tensor:
        if self._uploaded:
            return self._uploaded[micro_batch if self._varies(name) else 0, name]
        return tensors.from_array(self._array(micro_batch, name), self._place)

    def _varies(self, name: str) -> bool:
        return name in self._batch.split or name in _BY_ROWS

    def _array(self, micro_batch: int, name: str) -> np.ndarray:
        batch, plan, program = self._batch, self._compiled.plan, self._compiled.program
        if name in batch.split:
            array, axis = self._arrays[name], program.batch_axis(name) or 0
            return array[along(axis, *batch.bounds(micro_batch, array.shape[axis]))]
        if name in self._arrays:
            return self._arrays[name]
        if name in (REPLICA_ROWS, GLOBAL_ROWS):
            return np.array(batch.all_rows if name == GLOBAL_ROWS else batch.rows, "int64")
        rows = batch.rows_of(micro_batch)
        share = rows / (batch.all_rows if plan.gradient_replicas > 1 else batch.rows)
        value = {
            ROWS: rows,
            REPLICA_SHARE: rows / batch.rows,
            GLOBAL_SHARE: share,
            ROW_FACTOR: share * plan.settings.accumulate_steps * plan.gradient_replicas,
        }[name]
        return np.array(value, program.types[name].dtype)
