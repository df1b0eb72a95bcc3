"""Starts a measurement's ranks. Every contender gets the same threads, cores and environment."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

from tools.benchmarks.workload import Workload
from transpiler.cluster.launch import rank_environments
from transpiler.cluster.resources import processor_sets, thread_settings

ROOT = Path(__file__).resolve().parents[2]


def environment() -> dict[str, str]:
    base = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    return {**base, **thread_settings(2, base), "PYTHONPATH": str(ROOT)}


Results = list[dict[str, Any]]  # by rank


class Contender(NamedTuple):
    target: str  # a function in this package, such as "static_graph.plain"
    ranks: int
    arguments: Mapping[str, Any]
    copies: int = 1  # unrelated jobs that take their turns together, on cores of their own


class _Job(NamedTuple):
    target: str
    folder: Path
    processes: list[subprocess.Popen[bytes]]
    links: list[socket.socket]  # to the ranks' standard input, where `time_steps` listens

    def await_ranks(self) -> None:
        busy = set(self.links)
        while busy:
            for link in wait(busy):
                if not link.recv(1):
                    raise self._failure()
                busy.remove(link)

    def take_turn(self) -> None:
        for link in self.links:
            link.sendall(b".")
        self.await_ranks()

    def results(self) -> Results:
        for link in self.links:
            link.shutdown(socket.SHUT_WR)
        while None in (codes := [each.poll() for each in self.processes]) and not any(codes):
            time.sleep(0.2)
        if any(codes):
            raise self._failure()
        return [json.loads((self.folder / f"{n}.json").read_text()) for n in range(len(codes))]

    def _failure(self) -> RuntimeError:
        return RuntimeError(f"{self.target} failed:\n{(self.folder / 'log').read_text()[-4000:]}")


@contextlib.contextmanager
def _started(contender: Contender, workload: Workload) -> Iterator[_Job]:
    given = json.dumps({"workload": dataclasses.asdict(workload), **contender.arguments})
    command = [sys.executable, "-m", "tools.benchmarks.worker", contender.target, given]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        base = {**environment(), "BENCHMARK_FOLDER": folder}
        ranks = [
            variables
            for _ in range(contender.copies)
            for variables in rank_environments(contender.ranks, base)
        ]
        cores = processor_sets(max(len(ranks), 2), base)
        log = stack.enter_context(Path(folder, "log").open("w"))
        job = _Job(contender.target, Path(folder), [], [])
        for rank, variables in enumerate(ranks):
            result = Path(folder, f"{rank}.json")
            link, theirs = socket.socketpair()
            job.links.append(stack.enter_context(link))
            with theirs:
                process = subprocess.Popen(
                    [*command, result], env=variables, stdin=theirs, stdout=log, stderr=log
                )
            job.processes.append(process)
            stack.callback(process.kill)
            if cores:
                os.sched_setaffinity(process.pid, cores[rank])
        yield job


def measure(target: str, ranks: int, workload: Workload, **arguments: Any) -> Results:
    with _started(Contender(target, ranks, arguments), workload) as job:
        return job.results()


def measure_in_turns(
    contenders: Mapping[str, Contender], workload: Workload, rounds: int
) -> dict[str, Results]:
    """All stay in memory, so that the host's speed has little time to drift within a round."""
    with contextlib.ExitStack() as stack:
        jobs = {}
        for name, contender in contenders.items():
            jobs[name] = stack.enter_context(_started(contender, workload))
            jobs[name].await_ranks()
        order = list(jobs.values())
        for _ in range(rounds):
            for job in order:
                job.take_turn()
            order.reverse()
        return {name: job.results() for name, job in jobs.items()}
