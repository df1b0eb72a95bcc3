"""Starts a measurement's ranks. Every contender gets the same threads, cores and environment."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from tools.benchmarks.workload import Workload
from transpiler.cluster.launch import rank_environments
from transpiler.cluster.resources import processor_sets, thread_settings

ROOT = Path(__file__).resolve().parents[2]


def environment() -> dict[str, str]:
    base = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    return {**base, **thread_settings(2, base), "PYTHONPATH": str(ROOT)}


def measure(target: str, ranks: int, workload: Workload, **arguments: Any) -> list[dict[str, Any]]:
    """Each rank's result of a function in this package, such as "static_graph.plain"."""
    given = json.dumps({"workload": dataclasses.asdict(workload), **arguments})
    command = [sys.executable, "-m", "tools.benchmarks.worker", target, given]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        base = {**environment(), "BENCHMARK_FOLDER": folder}
        cores = processor_sets(max(ranks, 2), base)
        log = stack.enter_context(Path(folder, "log").open("w"))
        processes = []
        for rank, variables in enumerate(rank_environments(ranks, base)):
            processes.append(subprocess.Popen(command, env=variables, stdout=log, stderr=log))
            stack.callback(processes[-1].kill)
            if cores:
                os.sched_setaffinity(processes[-1].pid, cores[rank])
        while None in (codes := [process.poll() for process in processes]) and not any(codes):
            time.sleep(0.2)
        if any(codes):
            raise RuntimeError(f"{target} failed:\n{Path(folder, 'log').read_text()[-4000:]}")
        return [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(ranks)]
