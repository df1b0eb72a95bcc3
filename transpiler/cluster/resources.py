"""Shares one host's processors among its ranks."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_AFFINITY_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "KMP_AFFINITY", "GOMP_CPU_AFFINITY")
# MKL's number for each set of kernels, fastest first, and the instructions that it uses.
_MKL_KERNELS = {
    "7": {"avx512f", "avx512cd", "avx512bw", "avx512dq", "avx512vl"},
    "5": {"avx2", "fma"},
}


def thread_settings(count: int, environ: Mapping[str, str] = os.environ) -> dict[str, str]:
    """The variables to add for each of `count` local ranks. What the user has set stays."""
    share = max(1, min(len(_cores()), _quota()) // count)
    threads = next((environ[name] for name in _THREAD_VARIABLES if environ.get(name)), str(share))
    settings = dict.fromkeys(_THREAD_VARIABLES, threads)
    # By default glibc hands large tensors back to the kernel, and the next ones fault in anew.
    settings |= {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
    settings |= mkl_settings(_read("/proc/cpuinfo"))
    return {name: value for name, value in settings.items() if not environ.get(name)}


def mkl_settings(cpuinfo: str) -> dict[str, str]:
    """On an AMD processor, Paddle's MKL leaves its vector kernels unused unless it is told."""
    words = set(cpuinfo.split())
    kinds = [kind for kind, flags in _MKL_KERNELS.items() if flags <= words]
    return {"MKL_DEBUG_CPU_TYPE": kinds[0]} if kinds and "AuthenticAMD" in words else {}


def processor_sets(count: int, environ: Mapping[str, str] = os.environ) -> list[set[int]] | None:
    """Whole cores for each rank, or None if the ranks are better left unpinned."""
    cores = _cores()
    share = len(cores) // count
    threads = environ.get("OMP_NUM_THREADS", "1")
    if (
        not hasattr(os, "sched_setaffinity")
        or any(name in environ for name in _AFFINITY_VARIABLES)
        or _quota() < len(cores)  # a container's share of a host that others use too
        or not threads.isdecimal()
        or share < max(1, int(threads))
    ):
        return None
    return [set().union(*cores[rank * share : (rank + 1) * share]) for rank in range(count)]


def _processors() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def _cores() -> list[set[int]]:
    """The processors that this process may use, with a core's hardware threads together."""
    cores: dict[str, set[int]] = {}
    for processor in _processors():
        siblings = _read(f"/sys/devices/system/cpu/cpu{processor}/topology/thread_siblings_list")
        cores.setdefault(siblings or str(processor), set()).add(processor)
    return list(cores.values())


def _quota() -> int:
    """How many processors' worth of time the control group allows."""
    with contextlib.suppress(ValueError):
        quota, period = map(int, _read("/sys/fs/cgroup/cpu.max").split())
        return max(1, quota // period)
    return len(_processors())


def _read(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""
