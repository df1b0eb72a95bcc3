"""The kinds of device that Paddle itself knows."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import paddle

from transpiler.devices.base import Accelerator
from transpiler.devices.host_streams import HostEvent, HostStream


class Cpu(Accelerator):
    """The host. All ranks of a machine share it, and its work is done when a call returns."""

    backend = "gloo"

    def place_of(self, index: int) -> Any:
        return paddle.CPUPlace()

    @property
    def count(self) -> int:
        return 1

    def synchronize(self) -> None:
        pass

    def current_stream(self) -> HostStream:
        return HostStream()

    def stream(self) -> HostStream:
        return HostStream()

    def issuing_on(self, stream: Any) -> AbstractContextManager[None]:
        return nullcontext()

    def event(self, enable_timing: bool = False) -> HostEvent:
        return HostEvent()

    def _index_of(self, local_rank: int) -> int:
        return 0


class Gpu(Accelerator):
    """NVIDIA's GPUs, and those that Paddle's ROCm build drives under the same name."""

    backend = "nccl"
    visible_devices_variables = (
        ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
        if paddle.is_compiled_with_rocm()
        else ("CUDA_VISIBLE_DEVICES",)
    )

    def place_of(self, index: int) -> Any:
        return paddle.CUDAPlace(index)

    @property
    def host_place(self) -> Any:
        """Only with pinned memory does a copy leave the host free to go on."""
        return paddle.CUDAPinnedPlace()


class Xpu(Accelerator):
    """Kunlunxin's XPUs."""

    backend = "bkcl"
    visible_devices_variables = ("XPU_VISIBLE_DEVICES", "XPULINK_VISIBLE_DEVICES")

    def place_of(self, index: int) -> Any:
        return paddle.XPUPlace(index)


class CustomDevice(Accelerator):
    """A device that a Paddle plug-in provides, such as Gaudi ("intel_hpu") or Ascend ("npu")."""

    backend = "xccl"

    def __init__(self, name: str) -> None:
        vendors = {"intel_hpu": ("HABANA_VISIBLE_MODULES",), "npu": ("ASCEND_RT_VISIBLE_DEVICES",)}
        # The last is the variable that Paddle's launcher reads for any plug-in.
        self.visible_devices_variables = self.visible_devices_variables or (
            *vendors.get(name, ()),
            f"{name.upper()}_VISIBLE_DEVICES",
        )
        super().__init__(name)

    def place_of(self, index: int) -> Any:
        return paddle.CustomPlace(self.name, index)
