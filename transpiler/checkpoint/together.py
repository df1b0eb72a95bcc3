"""Makes the ranks of a call succeed, or refuse, all together."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from passes.errors import CheckpointError, PeerError, TranspileError
from transpiler.cluster import session


@dataclass
class Round:
    offer: Any = None  # JSON, which the block sets
    offers: list[Any] = field(default_factory=list)  # those of all ranks, after the block


@contextmanager
def together(call: str, ranks: Sequence[int] | None = None, advice: str = "") -> Iterator[Round]:
    """If the block fails on any of the ranks, all raise a CheckpointError at its end.

    `advice` follows an error that is not ours, such as a full disk.
    """
    job, meeting = session.current(), Round()
    ranks = range(job.membership.size) if ranks is None else ranks
    cause = message = None
    try:
        yield meeting
    except PeerError:
        raise
    except TranspileError as error:
        message = str(error)
    except Exception as error:
        cause, message = error, f"{call} failed: {type(error).__name__}: {error}. {advice}".strip()
    results = job.channels.exchange(ranks, call, [message, meeting.offer], call)
    for rank, (refusal, _) in zip(ranks, results):
        if refusal is not None:
            is_common = all(other == refusal for other, _ in results)
            raise CheckpointError(refusal if is_common else f"On rank {rank}: {refusal}") from cause
    meeting.offers = [offer for _, offer in results]


def some(names: Iterable[str], limit: int = 4) -> str:
    """The first few names, for a message."""
    quoted = [f"`{name}`" for name in names]
    return ", ".join(quoted[:limit]) + f" and {len(quoted) - limit} more" * (len(quoted) > limit)
