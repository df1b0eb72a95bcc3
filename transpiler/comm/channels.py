"""The channel layer's one entrance: rings, exchanges and faults."""

import base64
import json
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from passes.errors import TranspileError
from transpiler.bindings import gloo
from transpiler.bindings.device_collectives import Collectives
from transpiler.comm.device_group import DeviceGroup
from transpiler.comm.exchange import INTERRUPTED, PassedOn, exchange
from transpiler.comm.gloo_pair import PairEnd, Receiver, Sender
from transpiler.comm.gloo_ring import GlooRing
from transpiler.comm.group import Group
from transpiler.comm.packing import pack, unpack
from transpiler.comm.peers import DEFAULT_TIMEOUT, Fault, Peers
from transpiler.comm.stores import share_store

RingSpec = tuple[int, tuple[int, ...], bool]  # id, global ranks, and whether it is a directed pair
_RingKey = tuple[tuple[int, ...], bool]  # the same without the id
Arrays = dict[str, np.ndarray]

_INLINE_BYTES = 8 << 10  # host data up to this size rides in the exchange itself
_WATCH_SECONDS = 0.5
_CONNECTING = "opening the rings"


class Channels:
    """A rank's connections to the others. One thread at a time may use it.

    Without `peers` (a world of one, or a pretended rank) nothing connects, and every other rank
    seems to give the same values as this one.
    """

    def __init__(self, rank: int, size: int, peers: Peers | None = None, device: Any = None):
        self._rank, self._size = rank, size
        self._peers, self._device = peers, device
        self._timeout = peers.timeout if peers else DEFAULT_TIMEOUT
        self._groups: dict[_RingKey, Group] = {}
        self._host_rings: dict[tuple[int, ...], GlooRing] = {}
        self._on_device: list[DeviceGroup] = []
        self._closing = threading.Event()
        self.has_peers = peers is not None
        self.is_interrupted_alone = False  # by a Ctrl-C that the other ranks have yet to raise
        self.on_interrupt: Callable[[], None] = lambda: None  # when another passes one on

    @property
    def timeout(self) -> float:
        """Seconds that a live peer may keep this rank waiting."""
        return self._timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        if not seconds > 0:
            raise TranspileError(f"`timeout` is {seconds}. Give a positive number of seconds.")
        self._timeout = seconds
        if self._peers:
            self._peers.timeout = seconds

    def describe(self, labels: Mapping[int, str]) -> None:
        """Names ranks in error messages, as in {1: "stage 1"}."""
        if self._peers:
            self._peers.labels.update(labels)

    def open(self, rings: Sequence[RingSpec]) -> dict[int, Group]:
        """This rank's groups, by ring id. Every rank passes the same list."""
        return self.open_among(range(self._size), rings)

    def open_among(self, members: Sequence[int], rings: Sequence[RingSpec]) -> dict[int, Group]:
        """Like `open`, for rings inside `members`, who alone call it.

        Rings with the same ranks and kind share one group, and so one order of messages.
        """
        keys = [(tuple(ranks), is_pair) for _, ranks, is_pair in rings]
        for key in _in_rounds(keys):
            if self._rank in key[0] and key not in self._groups:
                if not set(key[0]) <= set(members):
                    raise ValueError(f"ring {key[0]} reaches outside {tuple(members)}")
                self._groups[key] = self._connect(*key)
        own = {ring[0]: key for ring, key in zip(rings, keys) if self._rank in key[0]}
        return {ring_id: self._groups[key] for ring_id, key in own.items()}

    def exchange(self, ranks: Sequence[int], tag: str, payload: Any, task: str) -> list[Any]:
        """Gathers small JSON values, in the order of `ranks`. All raise if their tags differ."""
        if self._peers is None or len(ranks) == 1:
            text = json.dumps(payload)
            return [json.loads(text) for _ in ranks]
        if self.is_interrupted_alone and len(ranks) == self._size:
            self.is_interrupted_alone = False
            exchange(self._peers, ranks, INTERRUPTED, None, task)
        try:
            return exchange(self._peers, ranks, tag, payload, task)
        except PassedOn:
            self.on_interrupt()
            raise KeyboardInterrupt from None

    def gather_arrays(
        self, ranks: Sequence[int], tag: str, arrays: Arrays, task: str
    ) -> list[Arrays]:
        """Gathers host data of any size, in the order of `ranks`. The caller owns the results."""
        return [arrays for _, arrays in self.gather(ranks, tag, None, arrays, task)]

    def gather(
        self, ranks: Sequence[int], tag: str, payload: Any, arrays: Arrays, task: str
    ) -> list[tuple[Any, Arrays]]:
        """`exchange` and `gather_arrays` in one round."""
        own = pack([np.asarray(array) for array in arrays.values()])
        is_alone = self._peers is None or len(ranks) == 1
        inline = base64.b64encode(own.data).decode() if own.size <= _INLINE_BYTES else None
        gathered = self.exchange(ranks, tag, [payload, list(arrays), own.size, inline], task)
        results = []
        for root, (payload, names, size, inline) in enumerate(gathered):
            if inline is not None:
                message = np.frombuffer(bytearray(base64.b64decode(inline)), np.uint8)
            elif is_alone:
                message = own.copy() if root else own
            else:
                message = own if ranks[root] == self._rank else np.empty(size, np.uint8)
                self._host_ring(tuple(ranks)).broadcast_arrays([message], root, task)
            results.append((payload, dict(zip(names, unpack(message)))))
        return results

    def abort(self, reason: str) -> None:
        """Makes every wait in the job, now or later, raise a PeerError with this reason."""
        if self._peers:
            self._peers.report(Fault(self._rank, f"failed: {reason}", False))

    def close(self) -> bool:
        """Delivers what has been sent. Returns whether no transfer is stuck."""
        if self._peers is None:
            return True
        self._closing.set()
        ends = [group for group in self._groups.values() if isinstance(group, PairEnd)]
        for end in ends:
            end.hang_up()
        deadline = math.inf if ends else 0
        for end in ends:
            while end.thread.is_alive() and time.monotonic() < deadline:
                patience = 2 if self._peers.fault else gloo.TIMEOUT_SECONDS + self._timeout
                deadline = min(deadline, time.monotonic() + patience)
                end.thread.join(0.05)
        deadline = time.monotonic() + (2 if self._peers.fault else gloo.TIMEOUT_SECONDS)
        while self._peers.is_transferring() and time.monotonic() < deadline:
            for group in self._on_device:
                group.forget_finished()
            time.sleep(0.001)
        return not (self._peers.is_transferring() or any(end.thread.is_alive() for end in ends))

    def _connect(self, ranks: tuple[int, ...], is_pair: bool) -> Group:
        peers = self._peers
        if peers is None:
            raise TranspileError("This process has no peers, so it cannot run a program's rings.")
        if self._device is not None and self._device.backend != "gloo":
            return self._connect_device(peers, ranks)
        if not is_pair:
            return self._host_ring(ranks)
        if self._rank == ranks[0]:
            return Sender(peers, ranks, _CONNECTING)
        return Receiver(
            peers, ranks, _CONNECTING, self._device.place if self._device else gloo.HOST
        )

    def _connect_device(self, peers: Peers, ranks: tuple[int, ...]) -> Group:
        store, group_id = share_store(peers, ranks, _CONNECTING)
        device, rank_in_group = self._device, ranks.index(self._rank)
        end = Collectives(device.backend, device.place, store, rank_in_group, len(ranks), group_id)
        on_device = self._on_device
        on_device.append(DeviceGroup(end, device, peers, ranks, on_device))
        if len(on_device) == 1:
            peers.is_transferring = lambda: any(group.is_busy for group in on_device)
            threading.Thread(target=self._watch, args=[peers], daemon=True).start()
        return on_device[-1]

    def _watch(self, peers: Peers) -> None:
        """Paddle's executor may be waiting for a stuck transfer, where nothing can be raised."""
        while not self._closing.wait(_WATCH_SECONDS):
            if any(group.is_stuck() for group in self._on_device):
                peers.on_fatal()
                return

    def _host_ring(self, ranks: tuple[int, ...]) -> GlooRing:
        assert self._peers is not None
        return self._host_rings.setdefault(ranks, GlooRing(self._peers, ranks))


def _in_rounds(keys: Sequence[_RingKey]) -> list[_RingKey]:
    """One order for all ranks, in which rings that share no rank connect at the same time."""
    busy: dict[int, set[int]] = defaultdict(set)
    rounds = {}
    for key in dict.fromkeys(keys):
        taken = set().union(*(busy[rank] for rank in key[0]))
        rounds[key] = min(set(range(len(taken) + 1)) - taken)
        for rank in key[0]:
            busy[rank].add(rounds[key])
    return sorted(rounds, key=rounds.__getitem__)
