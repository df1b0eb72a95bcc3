"""Generators and memory counters, which Paddle has no fast public call for on every device."""

from typing import Any

import paddle
from paddle.base import core

Generator = Any


def generators(place: Any) -> tuple[Generator, ...]:
    """The generators that ops on a place draw from: the host's, then the device's own."""
    host = core.default_cpu_generator()
    if isinstance(place, paddle.CUDAPlace):
        return host, core.default_cuda_generator(place.get_device_id())
    if isinstance(place, paddle.XPUPlace):
        return host, core.default_xpu_generator(place.get_device_id())
    if isinstance(place, paddle.CustomPlace):
        return host, core.default_custom_device_generator(place)
    return (host,)


def device_count(name: str) -> int:
    """How many devices of a kind this process can use."""
    if name == "gpu":
        return paddle.device.cuda.device_count()
    if name == "xpu":
        return paddle.device.xpu.device_count()
    return core.get_custom_device_count(name) if name in core.get_all_custom_device_type() else 0


def kind_and_index(place: Any) -> tuple[str, int]:
    """A place of any class as, say, ("gpu", 1). All kinds of host memory are ("cpu", 0)."""
    general = core.Place()
    general.set_place(place)
    if general.is_custom_place():
        return general.custom_device_type(), general.custom_device_id()
    if general.is_gpu_place():
        return "gpu", general.gpu_device_id()
    return ("xpu", general.xpu_device_id()) if general.is_xpu_place() else ("cpu", 0)


def half_precision_types(place: Any) -> set[str]:
    """The 16-bit float types that Paddle says it can compute in on a place."""
    checks = {"float16": core.is_float16_supported, "bfloat16": core.is_bfloat16_supported}
    return {dtype for dtype, is_supported in checks.items() if is_supported(place)}


def memory_counter(place: Any, counter: str, peak: bool) -> int:
    """Reads the "Allocated" or "Reserved" bytes of Paddle's allocator on a place."""
    if isinstance(place, paddle.CPUPlace):
        read = core.host_memory_stat_peak_value if peak else core.host_memory_stat_current_value
        return read(counter, 0)
    read = core.device_memory_stat_peak_value if peak else core.device_memory_stat_current_value
    return read(counter, place.get_device_id())
