"""The micro-batches of a value, which the host joins for the ops that run once."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from passes.analysis.refusals import ACCUMULATE
from passes.errors import TranspileError
from passes.ir import Type
from transpiler.bindings import tensors
from transpiler.bindings.arrays import array_dtype
from transpiler.bindings.tensors import Tensor
from transpiler.comm.group import Group
from transpiler.devices import Accelerator

ALL_ROWS = 0, 1, 1  # as bounds


@dataclass
class RowParts:
    name: str
    type: Type
    axis: int
    blocks: int
    own: dict[int, Tensor] = field(default_factory=dict)  # by micro-batch
    before: list[np.ndarray] = field(default_factory=list)  # those of the other replicas
    after: list[np.ndarray] = field(default_factory=list)
    bounds: dict[int, tuple[int, int, int]] = field(default_factory=dict)  # start, stop, total

    def all_gather(
        self, group: Group, replicas: int, replica: int, device: Accelerator, task: str
    ) -> None:
        """A replica may have any number of rows, or none."""
        own = self._joined(self._own_arrays()) if self.own else None
        shapes = np.zeros((replicas, len(self.type.shape)), "int64")
        shapes[replica] = 0 if own is None else own.shape
        table = tensors.from_array(shapes, device.place)
        device.synchronize()
        group.all_reduce(table, task)
        group.before_host_copy(task)
        for root, shape in enumerate(tensors.to_array(table)):
            if not shape.all():
                continue
            array = own if root == replica else np.empty(shape, array_dtype(self.type.dtype))
            tensor = tensors.from_array(np.asarray(array), device.place)
            device.synchronize()
            group.broadcast([tensor], root, task)
            group.before_host_copy(task)
            if root != replica:
                (self.before if root < replica else self.after).append(tensors.to_array(tensor))

    def join(self, device: Accelerator) -> Tensor:
        """After this, only the places of the parts are kept."""
        order = sorted(self.own)
        if len(order) == 1 and not self.before and not self.after:
            self.bounds[order[0]] = ALL_ROWS
            return self.own.pop(order[0])
        parts = [*self.before, *self._own_arrays(), *self.after]
        edges = np.cumsum([0, *(part.shape[self.axis] for part in parts)]).tolist()
        for at, index in enumerate(order, len(self.before)):
            self.bounds[index] = edges[at], edges[at + 1], edges[-1]
        self.own, self.before, self.after = {}, [], []
        return tensors.from_array(self._joined(parts), device.place)

    def _own_arrays(self) -> list[np.ndarray]:
        return [tensors.to_array(self.own[index]) for index in sorted(self.own)]

    def _joined(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        filled = [part for part in parts if part.shape[self.axis]] or parts[:1]
        if not filled:
            return np.zeros([max(n, 0) for n in self.type.shape], array_dtype(self.type.dtype))
        if len({np.delete(part.shape, self.axis).tobytes() for part in filled}) > 1:
            raise TranspileError(
                f"`{self.name.partition('@')[0]}` is needed for all rows at once, but its parts "
                f"have the shapes {sorted({part.shape for part in filled})}. Pad the batches of "
                f"all replicas to one length, or {ACCUMULATE}."
            )
        return join_rows(filled, self.axis, self.blocks)


def join_rows(parts: Sequence[np.ndarray], axis: int, blocks: int) -> np.ndarray:
    """Each part has `blocks` runs of rows along the axis, and so has the result."""
    if blocks == 1:
        return np.concatenate(parts, axis)
    runs = zip(*(np.split(part, blocks, axis) for part in parts))
    return np.concatenate([piece for run in runs for piece in run], axis)


def cut_rows(array: np.ndarray, axis: int, blocks: int, bounds: tuple[int, int, int]) -> np.ndarray:
    """The part of each run from `start / total` of it to `stop / total`."""
    start, stop, total = bounds
    size = array.shape[axis] // blocks
    taken = slice(start * size // (total or 1), stop * size // (total or 1))
    runs = np.split(array, blocks, axis)
    return np.concatenate([run[(slice(None),) * axis + (taken,)] for run in runs], axis)
