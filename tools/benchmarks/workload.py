"""The sizes that every contender trains, and how a contender is measured."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

LEARNING_RATE = 1e-4


@dataclass(frozen=True)
class Workload:
    layers: int
    width: int
    tokens: int
    micro_batches: int
    rows: int = 2  # in a micro-batch
    vocabulary: int = 512
    heads: int = 4
    key_heads: int = 0  # only a Llama has them

    @property
    def gated_width(self) -> int:
        """Of a Llama's MLP."""
        return self.width * 11 // 4

    def batch(self) -> tuple[np.ndarray, np.ndarray]:
        size = self.rows * self.micro_batches, self.tokens + 1
        text = np.random.default_rng(0).integers(self.vocabulary, size=size)
        return text[:, :-1].copy(), text[:, 1:].copy()


WORKLOADS = {"main": Workload(8, 256, 128, 8), "small": Workload(4, 64, 32, 16)}
LLAMA = Workload(8, 256, 128, 8, vocabulary=8192, heads=8, key_heads=4)
TENSOR_LLAMA = Workload(4, 512, 128, 4, vocabulary=8192, heads=8, key_heads=8)
MIXTURE = Workload(4, 256, 128, 1, rows=32)  # each of its 16 experts is a Llama's MLP
DEEP_LLAMA = Workload(16, 512, 128, 2, vocabulary=8192, heads=8, key_heads=8)


def time_steps(step: Callable[[], float | None], steps: int) -> dict[str, Any]:
    """Runs two steps to warm up. Then, for each turn that it gets, has the median of `steps`."""
    losses, turns = [step(), step()], []
    while _next_turn():
        seconds = []
        for _ in range(steps):
            start = time.perf_counter()
            losses.append(step())
            seconds.append(time.perf_counter() - start)
        turns.append(median(seconds))
    return {"seconds": turns, "losses": losses}


def _next_turn() -> bool:
    """Standard input is a socket to the benchmark, which closes it after the last round."""
    os.write(0, b".")
    return bool(os.read(0, 1))


def resident_bytes(field: str) -> int:
    """VmRSS is the process's memory now, and VmHWM its peak."""
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024
