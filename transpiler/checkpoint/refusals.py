"""How checkpoints refuse."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from passes.errors import CheckpointError, PeerError, TranspileError

if TYPE_CHECKING:
    from transpiler.cluster.all_gather import Gathered


@contextmanager
def collective(
    call: str, ranks: Sequence[int] | None = None, advice: str = ""
) -> Iterator[Gathered]:
    """An `all_gather` that raises only CheckpointErrors. `advice` follows a foreign error."""
    from transpiler.cluster.all_gather import all_gather  # and so Paddle, which export avoids

    with all_gather(call, ranks, blame="On rank {}: ") as gathered:
        try:
            yield gathered
        except PeerError:
            raise
        except TranspileError as error:
            raise CheckpointError(str(error)) from None
        except Exception as error:
            raise CheckpointError(failure(call, error, advice)) from error


def failure(call: str, error: BaseException, advice: str) -> str:
    if isinstance(error, TranspileError):
        return str(error)
    return f"{call} failed: {type(error).__name__}: {error}. {advice}".strip()


def some(names: Iterable[str], limit: int = 4) -> str:
    """The first few names, for a message."""
    quoted = [f"`{name}`" for name in names]
    more = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + more
