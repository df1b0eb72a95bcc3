"""What a value is to the batch."""

from dataclasses import dataclass
from enum import Enum, auto

from passes.ir import Op


class Kind(Enum):
    INVARIANT = auto()  # the same in every micro-batch
    ROWS = auto()  # a part for each row
    SIZE = auto()  # integers taken from the shape of rows
    BATCH_CONSTANT = auto()  # of the whole batch, and known before the model runs
    PARTIAL_COUNT = auto()  # an integer sum over rows, which adds up over micro-batches
    LINEAR = auto()  # linear in sums and means over rows, so micro-batches can share it out
    QUOTIENT = auto()  # a linear value over a count that the model decides
    NONLINEAR = auto()  # any other function of sums and means over rows
    OPAQUE = auto()  # combines rows in some other way


@dataclass(frozen=True, slots=True)
class BatchFact:
    kind: Kind
    axis: int | None = None  # ROWS: the batch axis, if it is known
    selector: str | None = None  # ROWS: the mask that chose them, if their number is up to data
    positional: bool = False  # ROWS: made from row numbers within the micro-batch
    powers: tuple[int, ...] | None = None  # SIZE: the power of the row count in each element
    feed_only: bool = False  # can be computed from the feed, without the model
    requires_grad: bool = False  # a gradient flows back through its sums
    cause: Op | None = None  # the op that made it a QUOTIENT, NONLINEAR or OPAQUE


@dataclass(frozen=True, slots=True)
class Statistic:
    """An op that turns rows into a sum or a mean."""

    op: Op
    mean: bool
    feed_only: bool = False
    # For a mean over something else than all rows, an op that counts what it is over.
    counter: Op | None = None

    @property
    def name(self) -> str:
        return self.op.outputs[0]


STATISTICS = frozenset(Kind) - {Kind.INVARIANT, Kind.ROWS, Kind.SIZE}
