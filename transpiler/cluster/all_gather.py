"""An all-gather after which the ranks go on together, or refuse together."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from passes import errors
from transpiler.cluster import interrupts, session
from transpiler.comm.channels import Arrays

_Item = TypeVar("_Item")


@dataclass
class Gathered:
    own: Any = None  # JSON, which the block sets
    arrays: Arrays | None = None  # host data, if the blocks of all ranks set some
    all: list[Any] = field(default_factory=list)  # after the block, what each rank set
    all_arrays: Sequence[Arrays] = ()


@contextmanager
def all_gather(
    call: str,
    ranks: Sequence[int] | None = None,
    task: str = "",
    blame: str = "",
    first: Callable[[list[Any]], None] = lambda values: None,
    interruptible: bool = False,
) -> Iterator[Gathered]:
    """If the block raises a TranspileError on any of the ranks, all raise it at its end.

    `blame` goes before the message, with the rank for its `{}`, unless all ranks gave the same.
    `first` checks the gathered values before any refusal is raised. If it is `interruptible`, all
    raise a Ctrl-C that any has had.
    """
    job, gathered = session.current(), Gathered()
    ranks = range(job.membership.size) if ranks is None else ranks
    cause = refusal = None
    try:
        yield gathered
    except errors.PeerError:
        raise
    except errors.TranspileError as error:
        cause, refusal = error.__cause__, [type(error).__name__, str(error)]
    if interruptible and interrupts.is_pending():
        refusal = [KeyboardInterrupt.__name__, ""]
    sent, task = [refusal, gathered.own], task or call
    if gathered.arrays is None:
        results = job.channels.exchange(ranks, call, sent, task)
    else:
        both = job.channels.gather(ranks, call, sent, gathered.arrays, task)
        results, gathered.all_arrays = [each for each, _ in both], [arrays for _, arrays in both]
    if any(refusal and refusal[0] == KeyboardInterrupt.__name__ for refusal, _ in results):
        interrupts.take()
        job.channels.is_interrupted_alone = len(ranks) < job.membership.size
        raise KeyboardInterrupt
    gathered.all = [value for _, value in results]
    first(gathered.all)
    for rank, (refusal, _) in zip(ranks, results):
        if refusal is not None:
            kind, message = refusal
            is_unanimous = all(other == refusal for other, _ in results)
            who = "" if is_unanimous else blame.format(rank)
            shared = getattr(errors, kind, errors.TranspileError)(who + message)
            shared.culprit = None if is_unanimous else rank
            raise shared from cause


def in_lockstep(items: Iterator[_Item], call: str) -> Iterator[_Item]:
    """All ranks get as many items, since one that has run out gets its last again."""
    last = None
    while True:
        with all_gather(call, blame="Rank {}: ") as told:
            item = next(items, None)
            told.own, last = item is not None, item or last
        if last is None or not any(told.all):
            return
        yield last
