"""The signals with which a scheduler asks a job to stop."""

import functools
import os
import signal
import threading

from passes.errors import TranspileError

STOP_REQUESTS = (signal.SIGTERM, signal.SIGUSR1)


@functools.cache
def stop_requests() -> list[int]:
    """The requests that have come since the first call, which takes over their signals."""
    if threading.current_thread() is not threading.main_thread():
        raise TranspileError(
            "Only the main thread can take over signals. Call world().stop_requested() there first."
        )
    received: list[int] = []
    for number in STOP_REQUESTS:
        signal.signal(number, lambda number, _: received.append(number))
        signal.siginterrupt(number, False)  # Paddle's own sockets do not retry after EINTR
    # multiprocessing ends its workers with SIGTERM, and then waits for them.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    return received
