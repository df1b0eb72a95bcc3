"""For a process on the simulated H100: the answers of a CUDA build, and the device's counters."""

import contextlib
import ctypes
import importlib
import os
from collections import Counter
from unittest import mock

import paddle
from paddle.nn.functional import sdpa

_CUDA_FLAGS = {"FLAGS_flash_attn_version": 2, "FLAGS_cudnn_deterministic": False}


def answer_as_cuda():
    """So that Paddle and its libraries build the graphs that they build on an H100."""
    plain_get, plain_set = paddle.get_flags, paddle.set_flags

    def get_flags(names):
        names = [names] if isinstance(names, str) else names
        return {n: _CUDA_FLAGS[n] if n in _CUDA_FLAGS else plain_get(n)[n] for n in names}

    def set_flags(flags):
        _CUDA_FLAGS.update((name, flags[name]) for name in flags.keys() & _CUDA_FLAGS)
        plain_set({name: flags[name] for name in flags.keys() - _CUDA_FLAGS})

    for module in (paddle, paddle.base.framework):
        module.get_flags, module.set_flags = get_flags, set_flags
    paddle.is_compiled_with_cuda = paddle.cuda.is_available = lambda: True
    paddle.device.cuda.get_device_capability = lambda device=None: (9, 0)
    paddle.nn.attention.sdpa._backend_enabled.update(
        dict.fromkeys(sdpa._get_backend_priority(), True)
    )
    paddle.base.core.get_cuda_device_count = lambda: 0  # `seed` asks, and they are all plug-ins
    sdpa.SDPParams.device_id = property(lambda _: (0, 0, 0))
    # Paddle lets any plug-in have flash attention, without asking what a GPU is asked.
    paddle.is_compiled_with_custom_device = lambda kind: False
    importlib.import_module("paddle.amp.auto_cast")._is_custom_device_bfloat16_supported = lambda: (
        True
    )
    _pin_offloaded_memory()


def _pin_offloaded_memory():
    from transpiler.bindings import device_memory

    start_copy, device = device_memory.start_copy, driver()

    def start_pinned_copy(target, source):
        device.sim_pin(True)
        start_copy(target, source)
        device.sim_pin(False)

    device_memory.start_copy = start_pinned_copy


def driver():
    library = ctypes.CDLL(os.path.join(os.environ["CUSTOM_DEVICE_ROOT"], "libsim.so"))
    library.sim_take_traffic.restype = ctypes.c_char_p
    return library


def take_traffic():
    """The bytes that each kernel has moved since the last call, by its name and dtype."""
    lines = (line.split() for line in driver().sim_take_traffic().decode().splitlines())
    return Counter({(name, dtype): int(size) for name, dtype, size in lines})


@contextlib.contextmanager
def counting_waits():
    """Runs sections as CUDA does, with no wait at their end. Counts the other waits of each step.

    A step's count is from its first section to the end of its last, without the bounded run-ahead.
    """
    from transpiler.bindings.executor import Executable
    from transpiler.comm.device_group import DeviceGroup
    from transpiler.runtime.runner import Runner

    device, steps, calls = driver(), [], Counter()
    run, run_sections = Executable.run, Runner._run_sections

    def run_queued(*arguments):
        calls["runs"] += 1
        device.sim_skip_waits(True)
        try:
            return run(*arguments)
        finally:
            device.sim_skip_waits(False)

    def counted_sections(*arguments):
        calls.clear()
        waits, uploads = device.sim_waits(), device.sim_uploads()
        run_sections(*arguments)
        on_device = device.sim_waits() - waits - calls.pop("runs")
        steps.append(
            dict(calls + Counter(on_device=on_device, uploads=device.sim_uploads() - uploads))
        )

    def counted(name):
        def call(*arguments):
            calls[name] += 1
            return plain(*arguments)

        plain = getattr(DeviceGroup, name)
        return mock.patch.object(DeviceGroup, name, call)

    with (
        mock.patch.object(Executable, "run", run_queued),
        mock.patch.object(Runner, "_run_sections", counted_sections),
        counted("_meet"),
        counted("before_host_copy"),
    ):
        yield steps
