"""Streams and events for the CPU, where Paddle has none, so that one script runs on any device."""

from __future__ import annotations

import time

from passes.errors import TranspileError


class HostEvent:
    """Like `paddle.device.Event`. It is reached as soon as it is recorded."""

    def __init__(self) -> None:
        self._recorded_at: float | None = None

    def record(self, stream: HostStream | None = None) -> None:
        self._recorded_at = time.perf_counter()

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end_event: HostEvent) -> float:
        """Milliseconds from this event to a later one."""
        if self._recorded_at is None or end_event._recorded_at is None:
            raise TranspileError("Record both events before asking for the time between them.")
        return 1000 * (end_event._recorded_at - self._recorded_at)


class HostStream:
    """Like `paddle.device.Stream`. It never has work outstanding."""

    def record_event(self, event: HostEvent | None = None) -> HostEvent:
        event = event or HostEvent()
        event.record(self)
        return event

    def wait_event(self, event: HostEvent) -> None:
        pass

    def wait_stream(self, stream: HostStream) -> None:
        pass

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass
