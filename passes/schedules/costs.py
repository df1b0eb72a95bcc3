"""What the tasks of a schedule cost, in time and in memory."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from passes.errors import TranspileError
from passes.sections import BW, B, F, W

_BY_STAGE = ("forward", "backward", "weight", "memory", "weight_memory")
_LARGEST = 1e100  # sums of costs must stay finite too


@dataclass(frozen=True)
class Costs:
    """The costs of one micro-batch, by stage. Any units will do.

    `backward` is the input gradient and `weight` the weight gradient. An F task adds `memory`;
    B frees all of that but `weight_memory`, and W the rest. A message between two ranks takes
    `latency` plus its entry in `transfer`, by (source stage, target stage). With `blocking` it
    occupies both ranks, otherwise neither. `fixed_memory` is by rank, or empty for none.
    """

    forward: tuple[float, ...]
    backward: tuple[float, ...]
    weight: tuple[float, ...]
    memory: tuple[float, ...]
    weight_memory: tuple[float, ...]
    latency: float = 0.0
    transfer: Mapping[tuple[int, int], float] = field(default_factory=dict, hash=False)
    fixed_memory: tuple[float, ...] = ()
    blocking: bool = False

    def __post_init__(self) -> None:
        for name in _BY_STAGE:
            values = getattr(self, name)
            if len(values) != self.stages:
                raise TranspileError(
                    f"There are {self.stages} forward costs but {len(values)} {name} costs. "
                    "Give one of each for every stage."
                )
            check_cost(name, *values)
        check_cost("latency", self.latency)
        check_cost("transfer", *self.transfer.values())
        check_cost("fixed_memory", *self.fixed_memory)
        if any(kept > added for kept, added in zip(self.weight_memory, self.memory)):
            raise TranspileError(
                "weight_memory is the part of a stage's memory that its weight gradient needs, "
                "so it cannot be more than the whole. Lower it."
            )

    @classmethod
    def uniform(
        cls,
        stages: int,
        forward: float = 1.0,
        backward: float = 1.0,
        weight: float = 1.0,
        memory: float = 1.0,
        weight_memory: float | None = None,
        latency: float = 0.0,
        blocking: bool = False,
    ) -> Costs:
        """Equal stages with these costs each. `weight_memory` defaults to half of `memory`."""
        kept = memory / 2 if weight_memory is None else weight_memory
        times = (forward,) * stages, (backward,) * stages, (weight,) * stages
        return cls(*times, (memory,) * stages, (kept,) * stages, latency, blocking=blocking)

    @property
    def stages(self) -> int:
        return len(self.forward)

    def durations(self) -> dict[str, tuple[float, ...]]:
        """The time of a task, by kind and then by stage."""
        both = tuple(b + w for b, w in zip(self.backward, self.weight))
        return {F: self.forward, B: self.backward, W: self.weight, BW: both}

    def memory_changes(self) -> dict[str, tuple[float, ...]]:
        """What a task adds to its rank's memory, by kind and then by stage."""
        return {
            F: self.memory,
            B: tuple(kept - added for kept, added in zip(self.weight_memory, self.memory)),
            W: tuple(-kept for kept in self.weight_memory),
            BW: tuple(-added for added in self.memory),
        }

    def message(self, source: int, target: int) -> float:
        """The time of a message between two stages on different ranks."""
        return self.latency + self.transfer.get((source, target), 0.0)

    def resident(self, rank: int) -> float:
        """The memory that a rank uses before any task."""
        return self.fixed_memory[rank] if self.fixed_memory else 0.0


def check_cost(name: str, *values: float) -> None:
    """Refuses negative, non-finite and absurdly large costs."""
    for value in values:
        if not 0 <= value <= _LARGEST:
            raise TranspileError(
                f"{name} is {value}, but must be finite and not negative (0 to {_LARGEST:g})."
            )


def with_tolerance(limit: float) -> float:
    """A little more than `limit`, to forgive the rounding of a long sum."""
    return limit * (1 + 1e-11)
