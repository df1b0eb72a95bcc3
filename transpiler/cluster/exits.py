"""How a rank ends when it, or another rank, has failed."""

import contextlib
import os
import sys
import threading
from pathlib import Path
from types import TracebackType
from typing import NoReturn

from passes.errors import PeerError
from transpiler.comm.peers import Fault, Peers

# Set by `transpiler run`: a file that a rank creates if it ends only because of another.
VICTIM_FILE = "TRANSPILER_VICTIM_FILE"
_SECONDS_TO_NOTICE = 5.0
_REASON_LIMIT = 2000


def watch(peers: Peers) -> None:
    """Ends this process soon after a peer's death, unless a PeerError has told the script."""

    def end_unless_noticed() -> None:
        if not peers.fault_was_raised:
            _blame_peer(f"{peers.describe_fault()} Rank {peers.rank} is ending too.")
            exit_now(failed=True)

    def start_countdown() -> None:
        timer = threading.Timer(_SECONDS_TO_NOTICE, end_unless_noticed)
        timer.daemon = True
        timer.start()

    peers.on_fatal = start_countdown
    if VICTIM_FILE in os.environ and sys.excepthook is sys.__excepthook__:
        sys.excepthook = _keep_peer_errors_short


def announce(peers: Peers, error: BaseException) -> None:
    """Tells the other ranks that this one is ending with an error."""
    peers.on_fatal = lambda: None
    reason = f"{type(error).__name__}: {error}".removesuffix(": ")[:_REASON_LIMIT]
    peers.report(Fault(peers.rank, f"failed: {reason}", True))


def uncaught_error() -> BaseException | None:
    """At exit, the exception that ended the script. Prompts and pytest keep old ones there too."""
    is_stale = hasattr(sys, "ps1") or "_pytest" in sys.modules
    return None if is_stale else getattr(sys, "last_value", None)


def exit_now(failed: bool) -> NoReturn:
    """Ends the process without Python's shutdown or Paddle's destructors."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(int(failed))


def _blame_peer(message: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        if VICTIM_FILE in os.environ:
            Path(os.environ[VICTIM_FILE]).touch()
        print(f"PeerError: {message}", file=sys.stderr)


def _keep_peer_errors_short(
    kind: type[BaseException], error: BaseException, traceback: TracebackType | None
) -> None:
    """Leaves the screen to the traceback of the rank that failed first."""
    if isinstance(error, PeerError):
        _blame_peer(str(error))
    elif not isinstance(error, KeyboardInterrupt) or os.environ.get("PADDLE_TRAINER_ID") == "0":
        sys.__excepthook__(kind, error, traceback)
