"""One process of `transpiler run`: its signals, its output and how it ended."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import IO, TextIO

from passes.errors import TranspileError
from transpiler.cluster.exits import EXIT_REPORT_FILE, ExitReport
from transpiler.cluster.signals import STOP_REQUESTS

_EXCEPTION = re.compile(r"[A-Za-z_][\w.]*(: |$)")


class LocalRank:
    """A process, in a process group of its own so that its children can be stopped with it."""

    def __init__(self, command: Sequence[str], environment: dict[str, str], folder: Path) -> None:
        self.index = index = int(environment["PADDLE_TRAINER_ID"])
        self.was_killed = False
        self._report_file = folder / str(index)
        self._last_exception = ""  # the line that ended its latest traceback
        output = subprocess.PIPE if index else None
        try:
            self.process = subprocess.Popen(
                command,
                env=environment | {EXIT_REPORT_FILE: str(self._report_file)},
                stdin=subprocess.DEVNULL if index else None,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        except OSError as error:
            raise TranspileError(f"Cannot start {command[0]}: {error.strerror}.") from None
        streams = [(self.process.stdout, sys.stdout), (self.process.stderr, sys.stderr)]
        piped = streams if index else []
        self.relays = [threading.Thread(target=self._relay, args=p, daemon=True) for p in piped]
        for relay in self.relays:
            relay.start()

    @property
    def report(self) -> ExitReport | None:
        return ExitReport.read(self._report_file)

    @property
    def is_victim(self) -> bool:
        """Whatever a rank knew of another's failure, a crash is its own."""
        report = self.report
        return bool(report and report.is_victim and self.process.returncode > 0)

    def signal(self, number: int) -> None:
        """A request to stop spares the rank's children, whose death would fail its save."""
        if number in STOP_REQUESTS:
            self.process.send_signal(number)
            return
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)

    def obituary(self) -> str:
        code, report = self.process.returncode, self.report
        if code < 0:
            return f"Rank {self.index} failed first: signal {-code} ({signal.strsignal(-code)})."
        # Python exits with 1 after an uncaught exception. Any other traceback was only logged.
        cause = report.cause if report else self._last_exception if code == 1 else ""
        detail = f": {cause}" if cause else ". Its output is above."
        return f"Rank {self.index} failed first, with exit code {code}{detail}"

    def _relay(self, source: IO[bytes], destination: TextIO) -> None:
        in_traceback = False
        with source:
            for raw in iter(lambda: source.readline(1 << 20), b""):
                line = raw.decode(errors="replace").rstrip("\n")
                if source is self.process.stderr:
                    if in_traceback and _EXCEPTION.match(line):
                        self._last_exception, in_traceback = line, False
                    in_traceback |= line.startswith('  File "')
                with contextlib.suppress(OSError, ValueError):  # keep draining, or the rank blocks
                    destination.write(f"[rank {self.index}] {line}\n")
                    destination.flush()
