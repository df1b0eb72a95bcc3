"""Waiting for other ranks: every wait in the channel layer ends here, with a value or a reason."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any, Protocol

from passes.errors import PeerError
from transpiler.comm.links import Links, encode
from transpiler.comm.watchdog import Danger, Watchdog

DEFAULT_TIMEOUT = 1800.0
_TICK = 0.1  # seconds between a waiting rank's looks at faults and the clock
_GRACE = 0.3  # for a message that was sent before a fault, but travels by another link
_LATE_CAUSE = 2.0  # seconds that a fault's notice may come after its effect
_PROBE_INTERVAL = 1.0
_LAST_TRANSFER = 5.0  # seconds that data may still be on its way from a rank that has finished
_NAMED_AT_MOST = 8


class Inbox(Protocol):
    def get(self, *, timeout: float) -> Any:
        """Raises `queue.Empty` if nothing has come by then."""


@dataclass(frozen=True)
class Wait:
    """What a thread is waiting for."""

    task: str | None  # None on a carrier thread, which waits without a deadline
    missing: Callable[[], Sequence[int]]
    since: float
    meeting: tuple[str, Sequence[int]] | None = None  # an exchange's topic and ranks


@dataclass(frozen=True)
class Fault:
    """Why the job cannot go on. `text` follows the name of the rank, if there is one."""

    rank: int | None
    text: str
    fatal: bool  # a process has ended, so ranks that are not waiting must end too


class Peers:
    """Mailboxes for the other ranks' messages, and what is known of those ranks' health."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.timeout = DEFAULT_TIMEOUT
        self.labels: dict[int, str] = {}
        self.beyond_gloo: set[int] = set()  # ranks on whose address Gloo cannot listen
        self.fault: Fault | None = None
        self.fault_was_raised = False
        self.on_fatal: Callable[[], None] = lambda: None
        self.on_fault: Callable[[Fault], None] = lambda fault: None  # for the first one
        self.entered: dict[str, int] = {}  # how many exchanges this rank has begun, by topic
        self.handlers: dict[str, Callable[[int, Any], None]] = {
            "fault": lambda _, body: self.report(Fault(*body)),
            "probe": self._answer_probe,
            "status": self._note_status,
            "trouble": lambda _, text: self.report(Fault(None, text, False)),
        }
        self._mailboxes: dict[tuple[str, int], SimpleQueue[Any]] = {}
        self._left: dict[int, float] = {}  # and when
        self._wait: Wait | None = None
        self._statuses: dict[int, list[str]] = {}
        self._fault_lock = threading.Lock()
        self.links = Links(rank, size, self._receive, self._note_end)
        self.watchdog = Watchdog(rank, self.links.sockets, self._danger)
        self.is_transferring: Callable[[], bool] = lambda: False  # on a device

    def name(self, *ranks: int) -> str:
        names = [
            f"rank {rank} ({self.labels[rank]})" if rank in self.labels else f"rank {rank}"
            for rank in ranks[:_NAMED_AT_MOST]
        ]
        more = len(ranks) - len(names)
        return ", ".join(names) + (f" and {more} more" if more else "")

    def mailbox(self, topic: str, peer: int) -> SimpleQueue[Any]:
        key = (topic, peer)
        return self._mailboxes.get(key) or self._mailboxes.setdefault(key, SimpleQueue())

    def post(self, peer: int, topic: str, body: Any = None) -> None:
        self.links.send(peer, encode(topic, body))

    def take_from(self, peer: int, queue: SimpleQueue[Any], task: str | None) -> Any:
        """The next item of a queue that one peer fills."""
        try:
            return queue.get_nowait()
        except Empty:
            return self.take(queue, Wait(task, lambda: (peer,), time.monotonic()))

    def take(self, queue: Inbox, wait: Wait) -> Any:
        """The queue's next item. Raises a PeerError once it cannot come, or is overdue."""
        try:
            return queue.get(timeout=_TICK)
        except Empty:
            pass
        if wait.task is not None:
            self._wait = wait
        try:
            return self._take_slowly(queue, wait)
        finally:
            if wait.task is not None:
                self._wait = None
                self._statuses.clear()

    def check(self, task: str | None) -> None:
        """Raises if the job has failed."""
        if self.fault is not None:
            self.fault_was_raised |= task is not None
            blames_other = self.fault.rank not in (None, self.rank)
            where = f" (Rank {self.rank} was at {task}.)" if task and blames_other else ""
            raise self._error(where)

    def describe_fault(self) -> str:
        assert self.fault is not None
        rank, text = self.fault.rank, self.fault.text
        return text if rank is None else f"{self.name(rank)} {text}"

    def report(self, fault: Fault) -> None:
        """Records a fault and floods it through the job. The first one stays the reason."""
        with self._fault_lock:
            first = self.fault or fault
            if self.fault is not None and (self.fault.fatal or not fault.fatal):
                return
            self.fault = Fault(first.rank, first.text, fault.fatal)
        if first is fault:
            self.on_fault(fault)
        self.links.send_to_linked(encode("fault", [first.rank, first.text, fault.fatal]))
        if fault.fatal:
            self.on_fatal()

    def note_leavers(self, ranks: Sequence[int], task: str) -> None:
        """Reports a fault if one of the ranks that began an unfinished transfer has long left."""
        long_ago = time.monotonic() - _LAST_TRANSFER
        if left := [rank for rank in ranks if self._left.get(rank, long_ago) < long_ago]:
            self.report(Fault(None, self._describe_leaving(left, task), False))

    def note_lateness(self, ranks: Sequence[int], task: str, seconds: float) -> None:
        """Reports a fault if a transfer, which the others may not have begun, is overdue."""
        if seconds > self.timeout:
            others = [rank for rank in ranks if rank != self.rank]
            self.report(Fault(None, self._describe_timeout(task, others), False))

    def explain(self, error: Exception, ranks: Sequence[int], task: str | None) -> PeerError:
        """The error for a failure of the transport, whose real cause is usually on its way."""
        self._await_cause()
        others = self.name(*(rank for rank in ranks if rank != self.rank))
        self.report(Fault(self.rank, f"lost its connection to {others}: {error}", False))
        self.fault_was_raised |= task is not None
        return self._error()

    def left_early(self, ranks: Sequence[int], task: str | None) -> PeerError:
        text = self._describe_leaving(ranks, task)
        if task is not None:
            # The end of a pair ring can overtake its reason, until the control link has ended too.
            self._await_cause(unless=lambda: all(rank in self._left for rank in ranks))
            self.report(Fault(None, text, False))
            self.check(task)
        return PeerError(text)

    def close(self) -> None:
        self.links.close(patience=2)
        self.watchdog.close()
        self.fault = self.fault or Fault(None, "This rank has left the job.", False)

    def abandon(self) -> None:
        """In a forked child: lets go of the links, which would otherwise hide this rank's death."""
        self.links.abandon()
        self.watchdog.abandon()
        self.fault = Fault(None, "A forked process cannot talk to other ranks.", False)

    def _await_cause(self, unless: Callable[[], bool] = lambda: False) -> None:
        deadline = time.monotonic() + _LATE_CAUSE
        while self.fault is None and not unless() and time.monotonic() < deadline:
            time.sleep(_TICK / 10)

    def _error(self, where: str = "") -> PeerError:
        assert self.fault is not None
        error = PeerError(self.describe_fault() + where)
        error.culprit = self.fault.rank
        return error

    def _take_slowly(self, queue: Inbox, wait: Wait) -> Any:
        probed = 0.0
        while True:
            missing, now = wait.missing(), time.monotonic()
            left = [rank for rank in missing if rank in self._left]
            overdue = wait.task is not None and now - wait.since > self.timeout
            if wait.task is not None and (overdue or now - probed > _PROBE_INTERVAL):
                probed = now
                self._probe(wait, missing)
            hopeless = self.fault is not None or bool(left) or overdue
            try:
                return queue.get(timeout=_GRACE if hopeless else _TICK)
            except Empty:
                if not hopeless:
                    continue
            if overdue and not left:
                self.report(Fault(None, self._describe_timeout(wait.task, missing), False))
            self.check(wait.task)
            raise self.left_early(left, wait.task)

    def _describe_leaving(self, ranks: Sequence[int], task: str | None) -> str:
        return (
            f"{self.name(*ranks)} exited while {self.name(self.rank)} still needed it"
            f"{f', at {task}' if task else ''}. Every rank must make the same calls, and run "
            "the same number of steps."
        )

    def _describe_timeout(self, task: str | None, missing: Sequence[int]) -> str:
        first = f"{self.name(self.rank)} waited {self.timeout:g} s for {self.name(*missing)}"
        chain = "; ".join([f"{first} at {task}", *self._chain(missing)])
        if self.links.turned_away:
            return f"{chain}. A process was turned away: {self.links.turned_away}"
        return f"{chain}. If it is only slow, raise the `timeout` option."

    def _chain(self, missing: Sequence[int]) -> list[str]:
        """What the first of these ranks that is itself waiting last said, and so on."""
        return next((self._statuses[rank] for rank in missing if self._statuses.get(rank)), [])

    def _probe(self, wait: Wait, missing: Sequence[int]) -> None:
        line = encode("probe", [wait.task, wait.meeting and wait.meeting[0], dict(self.entered)])
        for rank in missing:
            self.links.send(rank, line)

    def _answer_probe(self, peer: int, body: Any) -> None:
        """Tells a waiting peer what this rank waits for, and finds exchanges that cross."""
        task, topic, entered = body
        wait, status = self._wait, []
        if wait is not None and (missing := wait.missing()):
            own = f"{self.name(self.rank)} is waiting for {self.name(*missing)} at {wait.task}"
            chain = self._chain(missing)
            status = [own, *(chain[: chain.index(own)] if own in chain else chain)]
        self.post(peer, "status", status)
        if wait is None or wait.meeting is None or topic is None:
            return
        own_topic, ranks = wait.meeting
        holds_peer_up = self.entered.get(topic, 0) < entered[topic]
        held_up_by_peer = peer in ranks and entered.get(own_topic, 0) < self.entered[own_topic]
        if holds_peer_up and held_up_by_peer:
            doing = sorted([(self.rank, wait.task), (peer, task)])
            text = self.disagreement([([rank], str(what)) for rank, what in doing])
            self.report(Fault(None, text, False))

    def disagreement(self, doing: Sequence[tuple[Sequence[int], str]]) -> str:
        parts = "; ".join(f"{self.name(*ranks)}: {task}" for ranks, task in doing)
        return (
            f"The ranks are doing different things ({parts}). "
            "Every rank must make the same calls in the same order."
        )

    def _danger(self) -> Danger:
        if self.fault is None:
            return Danger.IF_A_LINK_ENDS if self.is_transferring() else Danger.NONE
        is_unaware = self.fault.fatal and not self.fault_was_raised
        return Danger.CERTAIN if is_unaware or self.is_transferring() else Danger.NONE

    def _receive(self, peer: int, topic: str, body: Any) -> None:
        if topic in self.handlers:
            self.handlers[topic](peer, body)
        else:
            self.mailbox(topic, peer).put(body)

    def _note_status(self, peer: int, status: list[str]) -> None:
        self._statuses[peer] = status

    def _note_end(self, peer: int, clean: bool) -> None:
        self._left.setdefault(peer, time.monotonic())
        if not clean:
            self.report(Fault(peer, "died: it was killed, crashed or lost its host.", True))
