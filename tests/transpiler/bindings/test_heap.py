"""While executors are built, large blocks get mappings of their own, and afterwards they do not."""

import os
import platform
import subprocess
import sys

import pytest

SCRIPT = """
import ctypes
from transpiler.bindings.heap import tensors_apart

libc = ctypes.CDLL(None)
libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p

def is_in_heap():
    return libc.malloc(8 << 20) < libc.sbrk(0)

before = is_in_heap()
with tensors_apart():
    during = is_in_heap()
print(before, during, is_in_heap())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_the_threshold_is_lowered_and_restored():
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": str(32 << 20)}
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment, text=True)
    assert printed.split() == ["True", "False", "True"]
