"""Starts the ranks of a job on this host, and sees that none outlives it."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, TextIO

from passes.errors import TranspileError
from transpiler.cluster.environment import EXPORTED, LOOPBACK, RANK_VARIABLES
from transpiler.cluster.exits import VICTIM_FILE
from transpiler.cluster.resources import processor_sets, thread_settings
from transpiler.comm.links import free_port

MOST_RANKS = 256
_GRACE_SECONDS = 3.0
_POLL_SECONDS = 0.02
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_ENDPOINT_VARIABLES = {"PADDLE_MASTER", "PADDLE_TRAINER_ENDPOINTS", "PADDLE_CURRENT_ENDPOINT"}
_INHERITED = RANK_VARIABLES | _ENDPOINT_VARIABLES | {EXPORTED, VICTIM_FILE, "TRANSPILER_PORT"}
# Collects process groups until its input closes, as it does however the launcher dies.
_GUARDIAN = 'while read -r id; do groups="$groups -$id"; done; kill -s KILL -- $groups'


def rank_environments(count: int, base: Mapping[str, str]) -> list[dict[str, str]]:
    """The whole environment of each rank of a new job on loopback."""
    # A session in this process has narrowed FLAGS_selected_* to its own device.
    stale = _INHERITED | {n for n in base if EXPORTED in base and n.startswith("FLAGS_selected_")}
    shared = {name: value for name, value in base.items() if name not in stale} | {
        "TRANSPILER_LAUNCHER": "transpiler",
        "PADDLE_TRAINERS_NUM": str(count),
        "PADDLE_LOCAL_SIZE": str(count),
        "PADDLE_MASTER": f"{LOOPBACK}:{free_port()}",
    }
    return [
        shared | {"PADDLE_TRAINER_ID": str(rank), "PADDLE_RANK_IN_NODE": str(rank)}
        for rank in range(count)
    ]


def launch(
    command: Sequence[str], count: int, env: Mapping[str, str] | None = None, pin: bool = True
) -> int:
    """Runs `command` as `count` ranks. Returns 0, or the exit code of the first rank to fail.

    Rank 0 keeps the terminal; the others' lines come with their rank in front. `env` adds to this
    process's environment. With `pin`, each rank gets its own cores if there are enough.
    """
    if not 1 <= count <= MOST_RANKS:
        raise TranspileError(f"Cannot start {count} ranks. Give a number from 1 to {MOST_RANKS}.")
    base = {"PYTHONUNBUFFERED": "1", **os.environ, **(env or {})}
    processors = processor_sets(count, base) if pin else None
    environments = rank_environments(count, base | thread_settings(count, base))
    ranks: list[_Rank] = []
    with tempfile.TemporaryDirectory() as folder, _caught_signals() as caught, _guardian() as guard:
        try:
            for index, environment in enumerate(environments):
                with _pinned(processors[index] if processors else None):
                    ranks.append(_Rank(index, command, environment, Path(folder)))
                print(ranks[-1].process.pid, file=guard, flush=True)
            culprit = _first_failure(ranks, caught)
        finally:
            _stop(ranks, caught[0] if caught else None)
    if culprit is None:
        return 128 + caught[0] if caught else 0
    print(culprit.obituary(), file=sys.stderr)
    code = culprit.process.returncode
    return code if code > 0 else 128 - code


class _Rank:
    """A process, in a process group of its own so that its children can be stopped with it."""

    def __init__(
        self, index: int, command: Sequence[str], environment: dict[str, str], folder: Path
    ) -> None:
        self.index = index
        self.victim_file = folder / str(index)
        self._last_error_line = ""
        output = subprocess.PIPE if index else None
        try:
            self.process = subprocess.Popen(
                command,
                env=environment | {VICTIM_FILE: str(self.victim_file)},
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

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)

    def obituary(self) -> str:
        code = self.process.returncode
        if code < 0:
            return f"Rank {self.index} failed first: signal {-code} ({signal.strsignal(-code)})."
        detail = f": {self._last_error_line}" if self._last_error_line else ". Its error is above."
        return f"Rank {self.index} failed first, with exit code {code}{detail}"

    def _relay(self, source: IO[bytes], destination: TextIO) -> None:
        with source:
            for raw in iter(lambda: source.readline(1 << 20), b""):
                line = raw.decode(errors="replace").rstrip("\n")
                if source is self.process.stderr and line.strip():
                    self._last_error_line = line
                with contextlib.suppress(OSError, ValueError):  # keep draining, or the rank blocks
                    destination.write(f"[rank {self.index}] {line}\n")
                    destination.flush()


def _first_failure(ranks: list[_Rank], caught: list[int]) -> _Rank | None:
    """Waits for the job's end. A victim can exit before its cause, which so gets a moment."""
    failed: list[_Rank] = []
    deadline = float("inf")
    while not caught:
        codes = [rank.process.poll() for rank in ranks]
        failed += [rank for rank, code in zip(ranks, codes) if code and rank not in failed]
        for rank in failed:
            if not rank.victim_file.exists():
                return rank
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        if None not in codes or time.monotonic() > deadline:
            return failed[0] if failed else None
        time.sleep(_POLL_SECONDS)
    return None


def _stop(ranks: list[_Rank], forwarded: int | None) -> None:
    """Gives the ranks a moment to end by themselves, then kills them.

    After a failure they get no SIGTERM: Paddle answers it with a page of C++ stack, which would
    bury the real error.
    """
    if forwarded is not None:
        for rank in ranks:
            rank.signal(forwarded)
    deadline = time.monotonic() + (_GRACE_SECONDS if forwarded else _GRACE_SECONDS / 2)
    for rank in ranks:
        with contextlib.suppress(subprocess.TimeoutExpired):
            rank.process.wait(max(0, deadline - time.monotonic()))
    for rank in ranks:
        rank.signal(signal.SIGKILL)
        rank.process.wait()
        for relay in rank.relays:
            relay.join(_GRACE_SECONDS)


@contextlib.contextmanager
def _caught_signals() -> Iterator[list[int]]:
    caught: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    previous = {
        number: signal.signal(number, lambda number, _: caught.append(number))
        for number in _STOP_SIGNALS
        if is_main and signal.getsignal(number) not in (signal.SIG_IGN, None)  # as under nohup
    }
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def _guardian() -> Iterator[IO[str] | None]:
    with subprocess.Popen(
        ["/bin/sh", "-c", _GUARDIAN],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process.stdin
        finally:
            process.kill()


@contextlib.contextmanager
def _pinned(processors: set[int] | None) -> Iterator[None]:
    """A child inherits the affinity of the thread that starts it."""
    if processors is None:
        yield
        return
    previous = os.sched_getaffinity(0)
    os.sched_setaffinity(0, processors)
    try:
        yield
    finally:
        os.sched_setaffinity(0, previous)
