"""Lets the ranks of one host wait for each other with no thread between them."""

from __future__ import annotations

import os
import select
import struct
import time
import zlib
from queue import Empty, SimpleQueue
from typing import Any

from transpiler.comm.exchange import exchange, meeting_of
from transpiler.comm.peers import Peers, Wait
from transpiler.comm.shared_memory import Meet, opened_by_all

_NOTICE = struct.Struct("<qI")  # the number of a meeting, and the checksum of its tag
_SPIN_SECONDS = 5e-4  # a core that has gone to sleep is slow to wake


class _Inbox:
    """One peer's notices, as a queue for `Peers.take`."""

    def __init__(self, pipe: int, mailbox: SimpleQueue[Any]) -> None:
        self._pipe, self._poll = open(pipe, "r+b", buffering=0), select.poll()  # noqa: SIM115
        self._poll.register(pipe, select.POLLIN)
        self._mailbox, self.awaited = mailbox, 0

    def get(self, timeout: float) -> int | None:
        """The checksum, or None if the peer has begun an exchange in the meeting's place."""
        start = time.monotonic()
        while True:
            has_mail = not self._mailbox.empty()  # first: an earlier notice is then in the pipe
            while data := self._pipe.read(_NOTICE.size):
                number, checksum = _NOTICE.unpack(data)
                if number == self.awaited:
                    return int(checksum)
            if has_mail:
                return None
            if (waited := time.monotonic() - start) > timeout:
                raise Empty
            if waited < _SPIN_SECONDS:
                os.sched_yield()
            else:
                self._poll.poll((timeout - waited) * 1000)


class Meetings:
    """Each is an `exchange` of nothing among the same ranks, and fails as that does."""

    def __init__(self, peers: Peers, ranks: tuple[int, ...], pipes: list[list[int]]) -> None:
        """`pipes[a][b]` leads from the ring's b-th rank to its a-th."""
        self._peers, self._ranks = peers, ranks
        self._members, self._topic = meeting_of(ranks)
        own = ranks.index(peers.rank)
        self._inboxes, self._outboxes = {}, []
        for target, row in enumerate(pipes):
            for source, pipe in enumerate(row):
                if target == own != source:
                    rank = ranks[source]
                    self._inboxes[rank] = _Inbox(pipe, peers.mailbox(self._topic, rank))
                elif source == own != target:
                    self._outboxes.append(open(pipe, "r+b", buffering=0))  # noqa: SIM115
                else:
                    os.close(pipe)

    @staticmethod
    def among(peers: Peers, ranks: tuple[int, ...], meet: Meet) -> Meetings | None:
        """None on all ranks unless each can open the others' pipes."""
        ends = [os.pipe() for _ in ranks]
        try:
            opened = opened_by_all(meet, [reading for reading, _ in ends])
        finally:
            for each in (end for pair in ends for end in pair):
                os.close(each)
        return Meetings(peers, ranks, opened) if opened else None

    def meet(self, tag: str, task: str) -> None:
        peers, checksum, missing = self._peers, zlib.crc32(tag.encode()), [*self._inboxes]
        peers.check(task)
        number = peers.entered[self._topic] = peers.entered.get(self._topic, 0) + 1
        for outbox in self._outboxes:
            outbox.write(_NOTICE.pack(number, checksum))
        wait = Wait(task, missing.copy, time.monotonic(), (self._topic, self._members))
        found = set()
        for rank, inbox in self._inboxes.items():
            inbox.awaited = number
            found.add(peers.take(inbox, wait))
            missing.remove(rank)
        if found != {checksum}:
            peers.entered[self._topic] -= 1
            exchange(peers, self._ranks, tag, None, task)  # which says how they differ
