"""A rank of the self-test. The report names no host, user or path, so that it can be passed on."""

import itertools
import math
import platform
import sys
import time
from collections.abc import Iterator
from importlib.metadata import version

import paddle

from transpiler.cluster import session
from transpiler.devices import accelerator
from transpiler.devices.cuda import capability, flash_version
from transpiler.selftest import collectives, training


def _facts(size: int) -> Iterator[tuple[str, object]]:
    device = accelerator()
    yield "transpiler", version("paddle-pipeline-transpiler")
    yield "Paddle", f"{paddle.__version__} ({paddle.version.commit[:7]})"
    yield "Python", f"{platform.python_version()} on {platform.machine()}"
    yield "ranks", f"{size} on {device.name}, over {device.backend}"
    if (own := capability(device)) and device.name == "gpu":
        yield "GPU", f"{paddle.device.cuda.get_device_name(device.index)}, {own[0]}.{own[1]}"
        yield "CUDA", f"{paddle.version.cuda()}, with NCCL {paddle.version.nccl()}"
    if device.name != "cpu":
        yield "FlashAttention", flash_version(device, "bfloat16") or "none"


def main() -> int:
    job = session.start()
    rank, size = job.membership.rank, job.membership.size

    def say(text: str, end: str = "\n") -> None:
        if not rank:
            print(text, end=end, flush=True)

    for name, fact in _facts(size):
        say(f"{name:<16}{fact}")
    say(f"\n{'':<28}{'difference':>10}{'allowed':>9}{'seconds':>9}")
    failed = []
    for name, check, allowed in itertools.chain(
        collectives.checks(rank, size), training.checks(size)
    ):
        say(f"{name:<28}", end="")  # first, so that a check that hangs or raises is known
        start, gap = time.perf_counter(), check()
        gaps = job.channels.exchange(range(size), name, gap, "the self-test")
        gap, seconds = (
            max(math.inf if math.isnan(x) else x for x in gaps),
            time.perf_counter() - start,
        )
        failed += [name] * (gap > allowed)
        say(f"{gap:>10.1e}{allowed:>9g}{seconds:>9.1f}  {'FAILED' if gap > allowed else 'ok'}")
    say(f"\nFailed: {'; '.join(failed)}." if failed else "\nAll match one process.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
