"""A batch sampler that knows about pipelines."""

from collections.abc import Iterator, Sized

import numpy as np
import paddle

from passes.errors import TranspileError
from passes.mesh import Mesh
from transpiler.cluster import session


class BatchSampler(paddle.io.BatchSampler):
    """Gives all ranks of a replica the same rows, and each replica different ones.

    `batch_size` is one replica's. Together the replicas' batches are the batch that one process
    would draw with `replicas * batch_size`, and every replica has the same number of steps. So a
    last batch with fewer rows than there are replicas joins the one before it. No row is repeated.

    Each complete pass moves on to the next epoch, and so to another order if `shuffle` is on.
    """

    def __init__(
        self,
        dataset: Sized,
        batch_size: int,
        pipeline_degree: int,
        shuffle: bool = False,
        drop_last: bool = False,
        seed: int = 0,
        *,
        tensor_degree: int = 1,
        context_degree: int = 1,
    ) -> None:
        membership = session.current().membership
        self.batch_size = _whole("batch_size", batch_size, 1)
        pipeline = _whole("pipeline_degree", pipeline_degree, 1)
        tensor = _whole("tensor_degree", tensor_degree, 1)
        tensor *= _whole("context_degree", context_degree, 1)  # their ranks all get the same rows
        if (mesh := Mesh.filling(membership.size, pipeline=pipeline, tensor=tensor)) is None:
            degrees = "degrees" if tensor > 1 else "pipeline_degree"
            raise TranspileError(
                f"BatchSampler: the world's {membership.size} ranks do not divide into pipelines "
                f"of {pipeline * tensor}. Give the {degrees} that the optimizer has."
            )
        self.replica, self.replicas = mesh.coordinates(membership.rank).data, mesh.data
        self.shuffle, self.drop_last, self.seed = shuffle, drop_last, _whole("seed", seed, 0)
        self.epoch = 0
        self._skipped = 0
        self._rows = _length(dataset)
        if len(self) == 0:
            raise TranspileError(
                f"BatchSampler: {self._rows} rows make no batch for {self.replicas} replica(s) of "
                f"batch_size={batch_size}, drop_last={drop_last}. Give more rows."
            )

    def __len__(self) -> int:
        """The steps in a whole epoch."""
        full, rest = divmod(self._rows, self.batch_size * self.replicas)
        return full + (not self.drop_last and rest >= self.replicas)

    def __iter__(self) -> Iterator[list[int]]:
        epoch, first = self.epoch, self._skipped
        order = np.arange(self._rows)
        if self.shuffle:
            # NumPy keeps this generator's stream the same in every release.
            np.random.RandomState([self.seed % 2**32, epoch]).shuffle(order)
        stride, steps = self.batch_size * self.replicas, len(self)
        for step in range(first, steps):
            takes_rest = step == steps - 1 and not self.drop_last
            rows = order[step * stride : None if takes_rest else (step + 1) * stride]
            yield np.array_split(rows, self.replicas)[self.replica].tolist()
        if (self.epoch, self._skipped) == (epoch, first):
            self.set_epoch(epoch + 1)

    def set_epoch(self, epoch: int) -> None:
        """Makes the next pass that epoch, from its start."""
        self.epoch, self._skipped = _whole("epoch", epoch, 0), 0

    def set_step(self, step: int) -> None:
        """Resumes after `step` batches, counted over all epochs, as in a checkpoint's `step`.

        The count comes from the caller because a DataLoader draws batches ahead of training.
        """
        self.epoch, self._skipped = divmod(_whole("step", step, 0), len(self))


def _whole(name: str, value: int, lowest: int) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, np.integer)) or value < lowest:
        raise TranspileError(
            f"BatchSampler: {name} is {value!r}. Give a whole number of at least {lowest}."
        )
    return int(value)


def _length(dataset: Sized) -> int:
    try:
        return len(dataset)
    except (TypeError, RuntimeError, NotImplementedError):
        raise TranspileError(
            "BatchSampler needs a dataset with a length. Split an iterable one by "
            "layout(main).replica instead."
        ) from None
