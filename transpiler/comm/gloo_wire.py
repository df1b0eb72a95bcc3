"""Frames of bytes from one rank to another, on a Gloo group that survives its own deadline."""

from collections import deque

import numpy as np

from transpiler.bindings import gloo
from transpiler.comm.exchange import exchange
from transpiler.comm.peers import Peers
from transpiler.comm.stores import connect_end


class Wire:
    """One end of a directed pair.

    Keep-alives hold off Gloo's deadline, but a rank that is stopped, or holds the GIL for that
    long, sends none. Gloo then closes the group, so the ends make another and carry on.
    """

    def __init__(self, peers: Peers, ranks: tuple[int, ...], task: str) -> None:
        self.topic = f"{ranks[0]}>{ranks[1]}"
        self._peers, self._ranks = peers, ranks
        self._gloo = gloo.Gloo()
        self._frames = 0  # sent or received so far
        # A send ends only once its receive is posted, so all but the last two have arrived.
        self._recent: deque[np.ndarray] = deque(maxlen=2)
        self._end = connect_end(self._gloo, peers, ranks, task)

    def send(self, frame: np.ndarray, task: str | None = None) -> None:
        self._recent.append(frame)
        goal = self._frames + 1
        while self._frames < goal:
            try:
                self._end.send(self._recent[self._frames - goal], 1)
                self._frames += 1
            except gloo.ERRORS:
                self._frames = self._reconnect(task)

    def recv(self, buffer: np.ndarray) -> None:
        while True:
            try:
                self._end.recv(buffer, 0)
                self._frames += 1
                return
            except gloo.ERRORS:
                self._reconnect(None)

    def _reconnect(self, task: str | None) -> int:
        """Returns how many frames have arrived. Raises a PeerError if the peer has gone."""
        counts = exchange(self._peers, self._ranks, "reconnect", self._frames, task, self.topic)
        self._end = connect_end(self._gloo, self._peers, self._ranks, task, self.topic)
        return int(counts[1])
