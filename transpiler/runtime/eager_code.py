"""What a step asks of whoever owns a program's eager regions."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from passes.ir import Op, Type
from transpiler.bindings.tensors import Tensor


class StepStopped(Exception):
    """All the ranks of a step raise it together, before the update."""


class EagerCode(Protocol):
    watched: set[str]  # the values that `before_update` needs

    def run(
        self, op: Op, inputs: list[Tensor], results: Sequence[Type], micro_batch: int
    ) -> list[Tensor]:
        """Performs one of the ops of `passes.ops.eager`."""

    def before_update(self, values: Iterable[tuple[str, Tensor]]) -> None:
        """Every rank calls it, with its micro-batches' watched values. It may raise StepStopped."""
