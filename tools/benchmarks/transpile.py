"""Times `minimize`. Given to `transpiler check`, it is the script of a very large job."""

from __future__ import annotations

import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

import paddle

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from tools.benchmarks.paddle_gpt import static_loss
from tools.benchmarks.static_graph import pipelined
from tools.benchmarks.workload import LEARNING_RATE, Workload


def plain(workload: Workload) -> dict[str, Any]:
    paddle.enable_static()
    loss, _ = static_loss(workload, None)
    start = time.perf_counter()
    paddle.optimizer.AdamW(LEARNING_RATE).minimize(loss)
    return {"seconds": time.perf_counter() - start}


def ours(workload: Workload, degree: int) -> dict[str, Any]:
    """All that `minimize` does on one rank of `degree`, which needs no peers."""
    import transpiler.optimizer  # noqa: F401  (stage marks need its patches)
    from transpiler.cluster import session

    paddle.enable_static()
    loss, _ = static_loss(workload, degree)
    paddles, minimize = [], paddle.optimizer.AdamW.minimize

    def timed(*arguments: Any) -> Any:
        start = time.perf_counter()
        result = minimize(*arguments)
        paddles.append(time.perf_counter() - start)
        return result

    optimizer = pipelined(paddle.optimizer.AdamW(LEARNING_RATE), workload, pipeline_degree=degree)
    with (
        session.pretend(0, degree),
        mock.patch.object(paddle.optimizer.AdamW, "minimize", timed),
    ):
        start = time.perf_counter()
        optimizer.minimize(loss)
        seconds = time.perf_counter() - start
    return {"seconds": seconds, "own_seconds": seconds - sum(paddles)}


if __name__ == "__main__":
    import transpiler.optimizer  # noqa: F401

    paddle.enable_static()
    large = Workload(layers=64, width=256, tokens=128, micro_batches=256)
    pipelined(paddle.optimizer.AdamW(LEARNING_RATE), large).minimize(static_loss(large, 64)[0])
