"""Carries a pair ring's messages through memory that its two ends share, with no thread between."""

from __future__ import annotations

import contextlib
import mmap
import os
import select
import struct
import time
from collections import deque
from collections.abc import Sequence
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from transpiler.comm.packing import pack, packed_size
from transpiler.comm.shared_memory import Meet, opened_by_all

_CAPACITY = 8 << 20
_START = 64  # of the messages; before them is the count of those that the receiver is done with
_NOTICE = struct.Struct("<qqq")  # a message's number, start and end; a pipe keeps it in one piece
_WAKE_UP = _NOTICE.pack(-1, 0, 0)


class SharedQueue:
    """One end. A message that finds no room goes another way, and keeps its place in the order."""

    def __init__(self, memory: mmap.mmap, pipe: int) -> None:
        self._bytes = np.frombuffer(memory, np.uint8)
        self._done = self._bytes[:8].view(np.int64)
        self._pipe, self._poll = open(pipe, "r+b", buffering=0), select.poll()  # noqa: SIM115
        self._poll.register(pipe, select.POLLIN)
        self._count = 0  # of all messages, sent or taken
        self._notices: deque[tuple[int, int, int]] = deque()  # of those that are in the memory
        self._others: SimpleQueue[Any] = SimpleQueue()  # what has come the other way

    @staticmethod
    def between(meet: Meet) -> SharedQueue | None:
        """None at both ends unless each can open the other's files. Those of the first are used."""
        memory, (reading, writing) = os.memfd_create("transpiler"), os.pipe()
        try:
            os.ftruncate(memory, _CAPACITY)
            opened = opened_by_all(meet, [memory, reading])
        finally:
            for each in (memory, reading, writing):
                os.close(each)
        if opened is None:
            return None
        (shared, pipe), others = opened
        queue = SharedQueue(mmap.mmap(shared, 0), pipe)
        for each in (shared, *others):
            os.close(each)
        return queue

    def offer(self, arrays: Sequence[np.ndarray]) -> int | None:
        """Returns the message's size, or None if it is to go the other way."""
        number, size = self._count, packed_size(arrays)
        self._count += 1
        start = self._room_for(size)
        if start is None:
            return None
        pack(arrays, self._bytes[start : start + size])
        if self._pipe.write(_NOTICE.pack(number, start, start + size)) is None:  # it is full
            return None
        self._notices.append((number, start, start + size))
        return size

    def put(self, message: Any) -> None:
        """For the thread that takes messages from the other way."""
        self._others.put(message)
        with contextlib.suppress(ValueError):  # closed at exit
            self._pipe.write(_WAKE_UP)

    def get_nowait(self) -> Any:
        """The next message, which is valid until `release`."""
        has_other = not self._others.empty()  # first: all notices before it are then in the pipe
        while data := self._pipe.read(_NOTICE.size * 64):
            self._notices.extend(each for each in _NOTICE.iter_unpack(data) if each[0] >= 0)
        if self._notices and self._notices[0][0] == self._count:
            _, start, end = self._notices.popleft()
            message = self._bytes[start:end]
        elif has_other:
            message = self._others.get()
        else:
            raise Empty
        self._count += 1
        return message

    def get(self, timeout: float) -> Any:
        deadline = time.monotonic() + timeout
        while True:
            with contextlib.suppress(Empty):
                return self.get_nowait()
            if (left := deadline - time.monotonic()) <= 0:
                raise Empty
            if self._others.empty():  # or its wake-up call has just been read
                self._poll.poll(left * 1000)

    def release(self) -> None:
        self._done[0] = self._count

    def _room_for(self, size: int) -> int | None:
        """As early in the memory as can be, so that little of it is ever touched."""
        notices, done = self._notices, self._done[0]
        while notices and notices[0][0] < done:
            notices.popleft()
        oldest, newest = (notices[0][1], notices[-1][2]) if notices else (_CAPACITY, _CAPACITY)
        after = newest + -newest % _START
        has_wrapped = bool(notices) and notices[-1][1] < oldest
        if not has_wrapped and _START + size <= oldest:
            return _START
        return after if after + size <= (oldest if has_wrapped else _CAPACITY) else None
