"""When each task ran, in a simulation or in a real step."""

from dataclasses import dataclass
from typing import NamedTuple

from passes.schedules.tasks import Order


class Span(NamedTuple):
    """A stretch of one rank's time. Work that belongs to no stage or micro-batch has None."""

    rank: int
    kind: str
    stage: int | None
    micro_batch: int | None
    start: float
    end: float


@dataclass(frozen=True)
class Timeline:
    """A simulated step. `starts[rank][i]` and `ends[rank][i]` belong to `orders[rank][i]`."""

    orders: tuple[Order, ...]
    starts: list[list[float]]
    ends: list[list[float]]
    busy: tuple[float, ...]
    peak_memory: tuple[float, ...]

    @property
    def makespan(self) -> float:
        return max((ends[-1] for ends in self.ends if ends), default=0.0)

    @property
    def idle_share(self) -> float:
        """The part of all ranks' time, from zero to the makespan, in which they compute nothing."""
        total = self.makespan * len(self.orders)
        return max(0.0, 1 - sum(self.busy) / total) if total else 0.0

    def spans(self) -> list[Span]:
        return [
            Span(rank, item.kind, item.stage, item.micro_batch, start, end)
            for rank, order in enumerate(self.orders)
            for item, start, end in zip(order, self.starts[rank], self.ends[rank])
        ]
