"""The errors that users see."""


class TranspileError(Exception):
    """A refusal. Its message names the cause and the way out."""

    culprit: int | None = None  # the rank that it began on, if it reaches others

    def __init__(self, message: str, source: str | None = None) -> None:
        super().__init__(f"{source}: {message}" if source else message)
        self.source = source


class VerificationError(TranspileError):
    """The transformed programs could hang, or would not learn what one process learns."""


class FeedError(TranspileError):
    """A step's inputs were refused. No weight has changed."""


class CheckpointError(TranspileError):
    """A checkpoint or a set of weights could not be written or read. No weight has changed."""


class PeerError(TranspileError):
    """Another rank died, kept this one waiting too long, or is doing something else."""


class TranspileWarning(UserWarning):
    """Training goes on, but differs from one process in the way that the message says."""
