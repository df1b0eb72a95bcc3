"""Starts the ranks of a job on this host, and sees that none outlives it."""

import contextlib
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

from passes.errors import TranspileError
from passes.words import plural
from transpiler.cluster.environment import (
    EXPORTED,
    JOB,
    LOOPBACK,
    NARROWED,
    RANK_VARIABLES,
    Membership,
    detect,
)
from transpiler.cluster.exits import EXIT_REPORT_FILE
from transpiler.cluster.local_rank import LocalRank
from transpiler.cluster.resources import processor_sets, thread_settings
from transpiler.cluster.signals import STOP_REQUESTS

MOST_RANKS = 256
GRACE_SECONDS = 30.0  # for the ranks to save and exit after a signal
_MOMENT = 3.0  # seconds for them to end by themselves after a failure
_POLL_SECONDS = 0.02
_STOP_SIGNALS = (*STOP_REQUESTS, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_ENDPOINT_VARIABLES = {"PADDLE_MASTER", "PADDLE_TRAINER_ENDPOINTS", "PADDLE_CURRENT_ENDPOINT"}
_LAUNCHER = "TRANSPILER_LAUNCHER"
_INHERITED = RANK_VARIABLES | _ENDPOINT_VARIABLES
_INHERITED |= {EXPORTED, NARROWED, EXIT_REPORT_FILE, "TRANSPILER_PORT"}
# Collects process groups until its input closes, as it does however the launcher dies.
_GUARDIAN = 'while read -r id; do groups="$groups -$id"; done; kill -s KILL -- $groups'


def rank_environments(count: int, base: Mapping[str, str]) -> list[dict[str, str]]:
    """The whole environment of each rank.

    They are a new job on loopback, unless this process is one of several tasks of another launcher,
    as under `srun -N2`. Then the ranks of all those tasks are one job.
    """
    # A rank, unlike a task, has narrowed FLAGS_selected_* to its own device.
    is_rank = EXPORTED in base or NARROWED in base
    stale = _INHERITED | {n for n in base if is_rank and n.startswith("FLAGS_selected_")}
    shared = {name: value for name, value in base.items() if name not in stale}
    task = Membership() if is_rank or _LAUNCHER in base else detect(base)
    if task.size == 1:
        shared |= {JOB: secrets.token_hex(8), "PADDLE_MASTER": f"{LOOPBACK}:{_reserved_port()}"}
    elif task.local_is_guess or task.local_size > 1:
        raise TranspileError(
            f"{task.launcher} has started {task.size} copies of `transpiler run`, and does not say "
            "that each has a host to itself. Start one on each host, as with `srun "
            "--ntasks-per-node=1`, or have it start `python SCRIPT` once for each rank."
        )
    else:
        shared |= {"MASTER_ADDR": task.master_address, "TRANSPILER_PORT": str(task.master_port)}
        shared |= {JOB: task.job} if task.job else {}
    shared |= {
        _LAUNCHER: "transpiler",
        "PADDLE_TRAINERS_NUM": str(task.size * count),
        "PADDLE_LOCAL_SIZE": str(count),
    }
    return [
        shared | {"PADDLE_TRAINER_ID": str(task.rank * count + n), "PADDLE_RANK_IN_NODE": str(n)}
        for n in range(count)
    ]


def _reserved_port() -> int:
    """Rank 0 takes seconds to start, in which the system could give a free port to another job.

    It does not give out one on which a connection has just closed, but rank 0 may ask for it.
    """
    with socket.create_server((LOOPBACK, 0)) as server:
        with socket.create_connection(address := server.getsockname()):
            server.accept()[0].close()
        return int(address[1])


def launch(
    command: Sequence[str],
    count: int,
    env: Mapping[str, str] | None = None,
    pin: bool = True,
    grace: float = GRACE_SECONDS,
) -> int:
    """Runs `command` as `count` ranks. Returns 0, or the exit code of the first rank to fail.

    Rank 0 keeps the terminal; the others' lines come with their rank in front. `env` adds to this
    process's environment. With `pin`, each rank gets its own cores if there are enough. After
    a signal, the ranks have `grace` seconds to end.
    """
    if not 1 <= count <= MOST_RANKS:
        raise TranspileError(f"Cannot start {count} ranks. Give a number from 1 to {MOST_RANKS}.")
    if not grace >= 0:
        raise TranspileError(f"--grace is {grace}. Give a number of seconds, from 0 up.")
    base = {"PYTHONUNBUFFERED": "1", **os.environ, **(env or {})}
    processors = processor_sets(count, base) if pin else None
    environments = rank_environments(count, base | thread_settings(count, base))
    ranks: list[LocalRank] = []
    with tempfile.TemporaryDirectory() as folder, _caught_signals() as caught, _guardian() as guard:
        try:
            for index, environment in enumerate(environments):
                with _pinned(processors[index] if processors else None):
                    ranks.append(LocalRank(command, environment, Path(folder)))
                print(ranks[-1].process.pid, file=guard, flush=True)
            culprit = _first_failure(ranks, caught)
            if culprit is None and caught:
                culprit, why = _pass_on(ranks, caught, grace)
            else:
                # They get no SIGTERM: Paddle answers it with a page of C++ stack, which would
                # bury the real error.
                why = "after the failure"
                _wait(ranks, _MOMENT / 2)
        finally:
            killed = _kill(ranks)
        if killed:
            print(f"Killed {_names(killed)} {why}.", file=sys.stderr)
        if culprit is None:
            return 128 + caught[0] if caught else 0
        print(_obituary(culprit, ranks), file=sys.stderr)
    code = culprit.process.returncode
    return code if code > 0 else 128 - code


def _first_failure(ranks: list[LocalRank], caught: list[int]) -> LocalRank | None:
    """Waits for the job's end. A victim can exit before its cause, which so gets a moment."""
    failed: list[LocalRank] = []
    deadline = float("inf")
    while not caught:
        codes = [rank.process.poll() for rank in ranks]
        failed += [rank for rank, code in zip(ranks, codes) if code and rank not in failed]
        for rank in failed:
            if not rank.is_victim:
                return rank
            deadline = min(deadline, time.monotonic() + _MOMENT)
        if None not in codes or time.monotonic() > deadline:
            return failed[0] if failed else None
        time.sleep(_POLL_SECONDS)
    return None


def _obituary(first: LocalRank, ranks: list[LocalRank]) -> str:
    """If the first rank to exit blames another, which was slow to end, that one's."""
    report = first.report
    if not first.is_victim or report is None or report.culprit is None:
        return first.obituary()
    culprit = next((rank for rank in ranks if rank.index == report.culprit), None)
    if culprit is None:
        return f"Rank {report.culprit}, on another host, failed first: {report.cause}"
    if culprit.process.returncode and not culprit.was_killed:
        return culprit.obituary()
    return f"Rank {culprit.index} failed first: {(culprit.report or report).cause}"


def _pass_on(
    ranks: list[LocalRank], caught: list[int], grace: float
) -> tuple[LocalRank | None, str]:
    """Forwards signals while the ranks end. Returns one that failed, and why any are left."""
    deadline, sent, name = time.monotonic() + grace, 0, signal.Signals(caught[0]).name
    why = f"{grace:g} s after {name}. --grace gives them longer"
    while True:
        for number in caught[sent:]:
            sent += 1
            for rank in ranks:
                rank.signal(number)
        if caught.count(signal.SIGINT) > 1:
            return None, "at the second Ctrl-C"
        if _wait(ranks, _POLL_SECONDS) or time.monotonic() > deadline:
            break
    if caught[0] not in STOP_REQUESTS:
        return None, why
    if unready := [rank for rank in ranks if rank.process.returncode == -caught[0]]:
        advice = "A script that calls world().stop_requested() can save first."
        print(f"{name} ended {_names(unready)} at once. {advice}", file=sys.stderr)
    failed = (rank for rank in ranks if (rank.process.returncode or 0) > 0 and not rank.is_victim)
    return next(failed, None), why


def _names(ranks: list[LocalRank]) -> str:
    return f"{plural('rank', len(ranks))} {', '.join(str(rank.index) for rank in ranks)}"


def _wait(ranks: list[LocalRank], seconds: float) -> bool:
    """Returns whether all have ended."""
    deadline = time.monotonic() + seconds
    for rank in ranks:
        with contextlib.suppress(subprocess.TimeoutExpired):
            rank.process.wait(max(0, deadline - time.monotonic()))
    return all(rank.process.returncode is not None for rank in ranks)


def _kill(ranks: list[LocalRank]) -> list[LocalRank]:
    """Kills what is left, children included. Returns the ranks that were still running."""
    for rank in ranks:
        rank.was_killed = rank.process.poll() is None
    for rank in ranks:
        rank.signal(signal.SIGKILL)
    for rank in ranks:
        rank.process.wait()
        for relay in rank.relays:
            relay.join(_MOMENT)
    return [rank for rank in ranks if rank.was_killed]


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
