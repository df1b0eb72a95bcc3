"""What depends on the model of an NVIDIA GPU, and on how Paddle was built for it."""

import functools
import os

import paddle

from transpiler.bindings.device_executor import has_kernel
from transpiler.devices.base import Accelerator

_AMPERE, _HOPPER = (8, 0), (9, 0)
_P2P_CHANNELS = "4"
_DETERMINISTIC = "FLAGS_cudnn_deterministic"
# No window, no cap on the scores, one split, its own choice of packing, and all multiprocessors.
FLASH_3_DEFAULTS = (-1, -1, 0.0, 1, False, False, 0)


def capability(device: Accelerator) -> tuple[int, int] | None:
    """None for a device that CUDA does not drive."""
    if device.name == "cpu" or not paddle.is_compiled_with_cuda() or paddle.is_compiled_with_rocm():
        return None
    major, minor = paddle.device.cuda.get_device_capability(device.index)
    return major, minor


def adds_across_types(device: Accelerator) -> bool:
    """Whether its `add` takes a 16-bit operand beside a float32 one."""
    return capability(device) is not None


def flash_version(device: Accelerator, dtype: str) -> int | None:
    """The latest FlashAttention that runs on the device."""
    own = capability(device)
    has_flash = all(has_kernel(op, device.name, dtype) for op in ("flash_attn", "flash_attn_grad"))
    if not has_flash or (own and own < _AMPERE):
        return None
    # As in Paddle, only version 2 repeats its results.
    is_deterministic = own and paddle.get_flags(_DETERMINISTIC)[_DETERMINISTIC]
    return 3 if own == _HOPPER and not is_deterministic and _runs_flash_3(device, dtype) else 2


@functools.cache
def _runs_flash_3(device: Accelerator, dtype: str) -> bool:
    """A build without it still lists the kernel, which then only raises an error."""
    with paddle.base.dygraph.guard(device.place):
        x = paddle.zeros([1, 8, 1, 64], dtype)
        try:
            paddle._C_ops.flash_attn_v3(x, x, x, *[None] * 4, 1.0, True, *FLASH_3_DEFAULTS)
        except (RuntimeError, OSError, ValueError):
            return False
    return True


def spare_multiprocessors(device: Accelerator) -> None:
    """A posted receive spins until its data come, on a multiprocessor for each of its channels.

    NCCL reads the limit once, when the process makes its first communicator.
    """
    if capability(device):
        os.environ.setdefault("NCCL_MAX_P2P_NCHANNELS", _P2P_CHANNELS)
