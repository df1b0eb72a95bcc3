"""An all-gather of small JSON values over the control links."""

import functools
import json
import time
import zlib
from collections.abc import Sequence
from typing import Any

from passes.errors import PeerError
from transpiler.comm.links import encode
from transpiler.comm.peers import Peers, Wait

# Up to here every rank writes to every other, in one hop. Above, the lowest rank relays.
_DIRECT_UP_TO = 4
INTERRUPTED = "interrupted"  # the tag with which a rank passes a Ctrl-C on to the others


class PassedOn(KeyboardInterrupt):
    """Another rank has had a Ctrl-C."""


def exchange(
    peers: Peers,
    ranks: Sequence[int],
    tag: str,
    payload: Any,
    task: str | None,
    topic: str | None = None,
) -> list[Any]:
    """The payloads of `ranks`, in that order. All of them raise if their tags differ.

    A carrier thread gives no `task`, and a `topic` that keeps its messages apart.
    """
    peers.check(task)
    members, shared_topic = meeting_of(tuple(ranks))
    topic = topic or shared_topic
    line = encode(topic, [tag, task, payload])
    if task is not None:
        peers.entered[topic] = peers.entered.get(topic, 0) + 1

    def collect(sources: Sequence[int]) -> dict[int, Any]:
        boxes = {rank: peers.mailbox(topic, rank) for rank in sources}
        found: dict[int, Any] = {}

        def missing() -> list[int]:
            return [rank for rank, box in boxes.items() if rank not in found and box.empty()]

        wait = Wait(task, missing, time.monotonic(), (topic, members))
        for rank, box in boxes.items():
            found[rank] = peers.take(box, wait)
        return found

    leader, others = members[0], [rank for rank in members if rank != peers.rank]
    is_direct = len(members) <= _DIRECT_UP_TO and bool(peers.links.addresses)
    if is_direct:
        for rank in others:
            peers.links.send(rank, line)
    if is_direct or peers.rank == leader:
        entries = collect(others) | {peers.rank: json.loads(line)[1]}
        if not is_direct:
            line = encode(topic, [entries[rank] for rank in members])
            for rank in others:
                peers.links.send(rank, line)
    else:
        peers.links.send(leader, line)
        entries = dict(zip(members, collect([leader])[leader]))
    tags = {entry[0] for entry in entries.values()}
    if INTERRUPTED in tags and tag != INTERRUPTED:
        raise PassedOn
    if len(tags) > 1 and tag != INTERRUPTED:
        raise _mismatch(peers, entries)
    return [entries[rank][2] for rank in ranks]


@functools.lru_cache(maxsize=256)
def meeting_of(ranks: tuple[int, ...]) -> tuple[tuple[int, ...], str]:
    """The ranks in order, and the topic of their exchanges."""
    members = tuple(sorted(ranks))
    return members, f"{members[0]}+{len(members)}/{zlib.crc32(repr(members).encode()):x}"


def _mismatch(peers: Peers, entries: dict[int, Any]) -> PeerError:
    tasks_differ = len({task for _, task, _ in entries.values()}) > 1
    doing: dict[str, list[int]] = {}
    for rank, (tag, task, _) in sorted(entries.items()):
        doing.setdefault(task if tasks_differ else f"{task}, {tag}", []).append(rank)
    return PeerError(peers.disagreement([(ranks, what) for what, ranks in doing.items()]))
