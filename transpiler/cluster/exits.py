"""How a rank ends when it, or another rank, has failed."""

import contextlib
import json
import os
import sys
import threading
import traceback
from pathlib import Path
from types import TracebackType
from typing import NamedTuple, NoReturn

from passes.errors import PeerError, TranspileError
from transpiler.comm.peers import Fault, Peers

# Set by `transpiler run`: the file in which a rank that fails leaves its `ExitReport`.
EXIT_REPORT_FILE = "TRANSPILER_EXIT_REPORT_FILE"
_SECONDS_TO_NOTICE = 5.0
_REASON_LIMIT = 2000


class ExitReport(NamedTuple):
    cause: str  # one line
    is_victim: bool  # it ends only because of another rank
    culprit: int | None = None

    @staticmethod
    def read(path: Path) -> "ExitReport | None":
        with contextlib.suppress(OSError, ValueError):
            return ExitReport(*json.loads(path.read_text()))
        return None


def watch(peers: Peers) -> None:
    """Ends this process soon after a peer's death, unless a PeerError has told the script."""

    def end_unless_noticed() -> None:
        if not peers.fault_was_raised:
            with contextlib.suppress(OSError, ValueError):
                _show_error_being_handled()
                message = f"{peers.describe_fault()} Rank {peers.rank} is ending too."
                print(f"PeerError: {message}", file=sys.stderr)
            exit_now(failed=True)

    def start_countdown() -> None:
        timer = threading.Timer(_SECONDS_TO_NOTICE, end_unless_noticed)
        timer.daemon = True
        timer.start()
        peers.watchdog.arm()  # the timer needs the GIL

    def note_fault(fault: Fault) -> None:
        """At once, since the script may catch the error, and end in any way it likes."""
        if fault.rank == peers.rank:
            _leave(ExitReport(fault.text.removeprefix("failed: "), False))
        else:
            _leave(ExitReport(peers.describe_fault(), True, fault.rank))

    peers.on_fatal, peers.on_fault = start_countdown, note_fault
    if EXIT_REPORT_FILE in os.environ and sys.excepthook is sys.__excepthook__:
        sys.excepthook = _keep_peer_errors_short


def announce(peers: Peers, error: BaseException) -> None:
    """Tells the other ranks, and the launcher, that this one is ending with an error."""
    peers.on_fatal = lambda: None
    if own := _behind(error):
        _leave(ExitReport(f"{type(own).__name__}: {own}", False))
        peers.on_fault, error = lambda fault: None, own
    reason = f"{type(error).__name__}: {error}".removesuffix(": ")[:_REASON_LIMIT]
    is_first = peers.fault is None
    peers.report(Fault(peers.rank, f"failed: {reason}", True))
    culprit = error.culprit if isinstance(error, TranspileError) else None
    if culprit is not None:
        _leave(ExitReport(reason, culprit != peers.rank, culprit))
    elif is_first and isinstance(error, PeerError):
        _leave(ExitReport(reason, True))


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


def _behind(error: BaseException) -> BaseException | None:
    """The script's own exception, if it met this PeerError while it handled that."""
    earlier: BaseException | None = error
    while isinstance(earlier, PeerError):
        earlier = None if earlier.__suppress_context__ else earlier.__context__
    if earlier is error or earlier is None or earlier.__traceback__ is None:
        return None
    # One of ours, such as a queue's timeout, was caught in the package that raised it.
    catcher = earlier.__traceback__.tb_frame.f_globals.get("__name__") or ""
    return None if catcher.startswith("transpiler.") else earlier


def _show_error_being_handled() -> None:
    """The main thread may be in a `finally` block, which is about to be cut short."""
    handled = sys._current_exceptions().get(threading.main_thread().ident or 0)
    error = handled[1] if isinstance(handled, tuple) else handled
    if isinstance(error, Exception):
        traceback.print_exception(error)


def _leave(report: ExitReport) -> None:
    with contextlib.suppress(OSError):
        if EXIT_REPORT_FILE in os.environ:
            line = report.cause.strip().partition("\n")[0]
            Path(os.environ[EXIT_REPORT_FILE]).write_text(json.dumps(report._replace(cause=line)))


def _keep_peer_errors_short(
    kind: type[BaseException], error: BaseException, frames: TracebackType | None
) -> None:
    """Leaves the screen to the traceback of the rank that failed first."""
    if isinstance(error, PeerError):
        if own := _behind(error):
            traceback.print_exception(own)
        print(f"PeerError: {error}", file=sys.stderr)
    elif not isinstance(error, KeyboardInterrupt) or os.environ.get("PADDLE_TRAINER_ID") == "0":
        sys.__excepthook__(kind, error, frames)
