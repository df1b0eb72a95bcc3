"""Runs a Python command as the ranks of one job, on loopback."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from transpiler.cluster.launch import rank_environments

ROOT = Path(__file__).resolve().parents[2]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@dataclass(frozen=True)
class Outcome:
    returncode: int  # negative for a signal; a rank that outlives the timeout is killed
    output: str  # stdout and stderr together


def job_environment(env=None):
    """The variables that every test's processes get, whoever launches them."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {
        **os.environ,
        "OMP_NUM_THREADS": "1",
        "MKL_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "PYTHONPATH": path,
        "PYTHONUNBUFFERED": "1",
        **(env or {}),
    }


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def log_of(folder, rank):
    return Path(folder) / f"rank{rank}.log"


@contextlib.contextmanager
def started_job(arguments, ranks, folder, env=None):
    """The ranks' processes, which are killed with their children on the way out."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    processes = []
    try:
        for rank, environment in enumerate(rank_environments(ranks, job_environment(env))):
            with log_of(folder, rank).open("w") as log:
                processes.append(
                    subprocess.Popen(
                        [sys.executable, *map(str, arguments)],
                        env=environment,
                        stdin=subprocess.DEVNULL,
                        stdout=log,
                        stderr=log,
                        start_new_session=True,
                    )
                )
        yield processes
    finally:
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def run_job(arguments, ranks, folder, timeout=120, env=None, stop_on_failure=False):
    """Runs `python *arguments` on each rank until all have ended, with logs in `folder`."""
    with started_job(arguments, ranks, folder, env) as processes:
        deadline = time.monotonic() + timeout
        while None in (codes := [p.poll() for p in processes]) and time.monotonic() < deadline:
            if stop_on_failure and any(codes):
                deadline = min(deadline, time.monotonic() + 10)
            time.sleep(0.02)
    return [
        Outcome(
            process.returncode,
            log_of(folder, rank).read_text(errors="replace")
            + ("\n[killed by the test: still running]" if code is None else ""),
        )
        for rank, (process, code) in enumerate(zip(processes, codes))
    ]


def run_ok(arguments, ranks, folder, timeout=120, env=None):
    """Like `run_job`, and fails with all the logs unless every rank succeeds."""
    outcomes = run_job(arguments, ranks, folder, timeout, env, stop_on_failure=True)
    assert all(outcome.returncode == 0 for outcome in outcomes), "\n".join(
        f"--- rank {rank} exited with {outcome.returncode} ---\n{outcome.output}"
        for rank, outcome in enumerate(outcomes)
    )
    return outcomes
