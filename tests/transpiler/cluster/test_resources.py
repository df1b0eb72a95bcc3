import os

import pytest

from transpiler.cluster.resources import mkl_settings, processor_sets, thread_settings


def test_ranks_never_get_more_threads_than_there_are_processors():
    available = len(os.sched_getaffinity(0))
    assert 1 <= int(thread_settings(1, {})["OMP_NUM_THREADS"]) <= available
    assert thread_settings(available + 1, {})["OMP_NUM_THREADS"] == "1"
    assert processor_sets(available + 1, {}) is None


def test_the_users_settings_stay():
    own = {"OMP_NUM_THREADS": "7", "MKL_DEBUG_CPU_TYPE": "0", "MALLOC_TRIM_THRESHOLD_": "0"}
    assert thread_settings(1, own) == {
        "MKL_NUM_THREADS": "7",
        "OPENBLAS_NUM_THREADS": "7",
        "MALLOC_MMAP_THRESHOLD_": "33554432",
    }
    assert processor_sets(1, {"KMP_AFFINITY": "compact"}) is None
    assert processor_sets(1, {"OMP_NUM_THREADS": "9999"}) is None


AVX512 = "fma avx2 avx512f avx512dq avx512cd avx512bw avx512vl"


@pytest.mark.parametrize(
    ("vendor", "flags", "kind"),
    [
        ("AuthenticAMD", AVX512, "7"),
        ("AuthenticAMD", "fma avx2 avx512f", "5"),
        ("AuthenticAMD", "fma avx2", "5"),
        ("AuthenticAMD", "fma avx", None),
        ("GenuineIntel", AVX512, None),
    ],
)
def test_mkl_gets_the_widest_kernels_that_an_amd_processor_can_run(vendor, flags, kind):
    cpuinfo = f"vendor_id\t: {vendor}\nflags\t\t: {flags}\n"
    assert mkl_settings(cpuinfo).get("MKL_DEBUG_CPU_TYPE") == kind
