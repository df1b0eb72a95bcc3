"""What a value is to the batch."""

from dataclasses import dataclass
from enum import Enum, auto

from passes.analysis.sizes import Extent
from passes.ir import Op
from passes.sections import StrEnum


class Kind(Enum):
    INVARIANT = auto()  # the same in every micro-batch
    ROWS = auto()  # a part for each row
    SIZE = auto()  # integers in proportion to the number of rows
    BATCH_CONSTANT = auto()  # of the whole batch, and known before the model runs
    PARTIAL_COUNT = auto()  # an integer sum over rows, which adds up over micro-batches
    LINEAR = auto()  # linear in sums and means over rows, so micro-batches can share it out
    QUOTIENT = auto()  # a linear value over a count that the model decides
    NONLINEAR = auto()  # any other function of sums and means over rows
    OPAQUE = auto()  # combines rows in some other way


STATISTICS = frozenset(Kind) - {Kind.INVARIANT, Kind.ROWS, Kind.SIZE}
KNOWN = frozenset((Kind.INVARIANT, Kind.BATCH_CONSTANT))  # to every micro-batch
INEXACT = frozenset((Kind.NONLINEAR, Kind.OPAQUE))  # which micro-batches cannot share out


@dataclass(frozen=True, slots=True)
class Pointer:
    """Each element is a position within its own row, along a dimension of the micro-batch."""

    size: Extent  # of that dimension
    outer: Extent | None = 1
    column: tuple[int, int] | None = None  # only the elements at this axis and index are
    has_room: bool = False  # it points at the start of a row's entries, and an offset may follow
    is_permutation: bool = False  # each position occurs once


@dataclass(frozen=True, slots=True)
class BatchFact:
    kind: Kind
    # ROWS: their axis, if it is known. That dimension may be a product, with the rows as a factor
    # after `outer`: time-major tokens have the length there. None fits any.
    axis: int | None = None
    outer: Extent | None = 1
    pointer: Pointer | None = None
    feed_only: bool = False  # each micro-batch can compute it from its feed, without the model
    early: bool = False  # it can be computed from the whole batch's feed, without the model
    flat: frozenset[int] = frozenset()  # INVARIANT: the axes along which any order would do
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


class Why(StrEnum):
    """Why an op needs all rows at once. Each goes on from the op's name, in a message."""

    NO_RULE = "has no rule, so it may mix rows"
    ALONG_ROWS = "works along the dimension that has the rows"
    PAIRS_ROWS = "combines each row with other rows"
    BY_PLACE = "treats a row by its place in the batch"
    ROWS_WITH_STATISTIC = "combines rows with a statistic of the whole batch"
    BATCH_SIZE = "computes with the number of rows"
    PICKS_ROWS = "picks some rows by their place in the batch"
    INDEX = "has an index that may point into another row"
    ROW_NUMBERS = "computes with the numbers of rows, which start at 0 in each micro-batch"
    RESHAPE = "gives a shape in which no dimension holds whole rows"
    FEED_STATISTIC = "sums over the rows of the inputs"
    ARRAY = "puts rows into a tensor array in a way that cannot be followed"
    CONDITION = "branches or loops on a value that depends on the batch"
    BRANCHES = "may give rows in several forms, by the path that it takes"
    BLOCK = "has a block that cannot be followed"
    SUM_IN_BLOCK = "sums over rows inside a branch or a loop"
    GRADIENT = "is a gradient whose rows cannot be matched with those of its forward op"
    OWN_BACKWARD = "has a backward function that may need the whole batch's gradient"
    EAGER = "runs Python that is not known to keep rows apart"
    NEEDS_ROWS = "has a kernel that fails if a micro-batch selects no rows"
    STATE = "changes state by the rows that it sees"


class MixesRows(Exception):
    """An op's result for one row depends on other rows, or on the row's place in the batch."""

    def __init__(self, why: Why) -> None:
        super().__init__(why)
        self.why = why
