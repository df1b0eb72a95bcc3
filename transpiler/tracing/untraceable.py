"""The error for code that eager mode runs and a trace cannot follow."""

from collections.abc import Sequence
from types import FrameType

from passes.errors import TranspileError
from transpiler.tracing.slots import Variable

START = -2  # before the id of any op


class Untraceable(TranspileError):
    """An eager region mends it. Its message is the cause, and then the way to do without one.

    The region must have begun by the op `since`. Calls that ended after the op `until` must run in
    it too.
    """

    def __init__(self, cause: str, source: str | None, way_out: str = "") -> None:
        super().__init__(f"{cause}. {way_out}".rstrip(), source)
        self.cause = cause
        self.since: int | None = None
        self.until: int | None = None
        self.frames: Sequence[FrameType] = ()  # of the user's code that was running
        self.variable: Variable | None = None  # that changes with each call
        self.others: Sequence[Untraceable] = ()  # that were found with it
        self.is_fault = False  # the code raised an error, which may be the model's own

    def is_held_by(self, start: int) -> bool:
        """Whether a region that begins after this op begins early enough."""
        return self.since is None or self.since > start
