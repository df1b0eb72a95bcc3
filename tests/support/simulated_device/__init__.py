"""A Paddle plug-in for a device named "sim", with asynchronous streams and blocking sends.

Paddle loads plug-ins when it is imported, so code that uses the device runs in a process of its
own, under `environment`. The C++ files say what is simulated.
"""

import hashlib
import importlib.util
import os
import shutil
import subprocess
from pathlib import Path

from tests.support.jobs import job_environment

HERE = Path(__file__).parent
PADDLE = Path(importlib.util.find_spec("paddle").origin).parent

# Enough to keep a small model's step on the device. Any other op falls back to the host.
KERNELS = frozenset(
    [
        *["add", "add_grad", "add_n", "matmul", "matmul_grad", "tanh", "tanh_grad", "mean"],
        *["mean_grad", "subtract", "subtract_grad", "multiply", "multiply_grad", "divide"],
        *["square", "square_grad", "scale", "full", "full_like", "sum", "sgd", "momentum", "adamw"],
    ]
)


# Enough for a transformer. Each comes with its gradient's kernel, if it has one.
_OF_AN_H100 = """
    abs adamw add add_n all any arange argmax bitwise_and bitwise_not bitwise_or cast clip concat
    contiguous cos cross_entropy_with_softmax cumsum divide elementwise_pow embedding equal exp
    expand fill flatten floor_divide full full_like full_with_tensor gather gelu greater_equal
    greater_than index_sample layer_norm less_equal less_than linear_v2 log logical_and
    logical_not logical_or logsumexp masked_fill matmul max maximum mean minimum momentum multiply
    not_equal pad pow put_along_axis reciprocal relu repeat_interleave reshape rsqrt scale sgd
    sigmoid silu sin slice softmax split split_with_num sqrt square squared_l2_norm squeeze stack
    strided_copy strided_slice subtract sum swiglu tanh tile transpose tril triu unbind unsqueeze
    where assign_value check_finite_and_unscale update_loss_scaling
"""
H100_KERNELS = frozenset(name + end for name in _OF_AN_H100.split() for end in ("", "_grad"))


def build(cache):
    """Compiles the plug-in, unless `cache` has it already, and returns its folder."""
    flags = ["-std=c++17", "-shared", "-fPIC", "-pthread", "-DPADDLE_WITH_CUSTOM_DEVICE", "-w"]
    libraries = PADDLE / "libs"
    digest = hashlib.sha256(repr([flags, str(PADDLE)]).encode())
    for path in [*sorted(HERE.glob("*.[ch]*")), PADDLE / "version" / "__init__.py"]:
        digest.update(path.read_bytes())
    library = Path(cache) / digest.hexdigest()[:16] / "libsim.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        unfinished = Path(cache) / f"unfinished-{os.getpid()}"
        link = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lphi_core", "-lcommon"]
        sources = sorted(HERE.glob("*.cc"))
        subprocess.run(
            ["g++", *flags, f"-I{PADDLE / 'include'}", *sources, *link, "-o", unfinished],
            check=True,
        )
        unfinished.replace(library)
    return library.parent


def can_build():
    return shutil.which("g++") is not None


def environment(plug_in, kernels=KERNELS, lazy=False, **variables):
    """The variables under which a process finds the device."""
    kernels = ["assign", "assign_raw", *kernels]  # Paddle fails to run these on the host
    settings = {"CUSTOM_DEVICE_ROOT": str(plug_in), "SIM_KERNELS": " ".join(kernels), **variables}
    if lazy:
        paths = [str(HERE / "lazy_package"), job_environment()["PYTHONPATH"]]
        settings |= {"SIM_LAZY": "1", "PYTHONPATH": os.pathsep.join(paths)}
    return settings


def as_h100(plug_in, **variables):
    """With CUDA's kernels. The process must also call `h100.answer_as_cuda`."""
    return environment(plug_in, H100_KERNELS, SIM_H100="1", **variables)
