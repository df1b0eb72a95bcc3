"""What the runtime, and a training script, may ask of any device."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import paddle

from transpiler.bindings import devices
from transpiler.device_numbers import device_index


class Memory(NamedTuple):
    """Bytes of Paddle's allocator on one device."""

    allocated: int
    peak_allocated: int
    reserved: int


class Accelerator(ABC):
    """One kind of device, and the one of them that this process uses."""

    name: str
    """Paddle's name for the kind: "cpu", "gpu", "xpu", or a plug-in's, such as "npu"."""

    backend: str
    """The library that carries tensors between ranks: "gloo", "nccl", "bkcl" or "xccl"."""

    visible_devices_variables: tuple[str, ...] = ()
    """The environment variables with which the vendor's driver hides devices from a process."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._use(self._index_of(local_rank=0))

    def __repr__(self) -> str:
        return f"<Accelerator {self.name}:{self.index} of {self.count}, backend {self.backend}>"

    @abstractmethod
    def place_of(self, index: int) -> Any:
        """Paddle's place for one device of this kind."""

    @property
    def count(self) -> int:
        """How many devices this process can see."""
        return devices.device_count(self.name)

    @property
    def host_place(self) -> Any:
        """Where offloaded tensors are kept."""
        return paddle.CPUPlace()

    @property
    def dtypes(self) -> frozenset[str]:
        """The floating-point types that Paddle supports on this hardware."""
        return frozenset({"float32", "float64"} | devices.half_precision_types(self.place))

    def select(self, local_rank: int) -> None:
        """Makes a rank's device the `place`, and Paddle's current device."""
        self._use(self._index_of(local_rank))
        paddle.set_device(self.place)

    def synchronize(self) -> None:
        """Waits for the compute stream. Transfers on other streams go on."""
        self.current_stream().synchronize()

    def after_section(self) -> None:  # noqa: B027
        """Runs after each section's ops are issued. A lazy device launches its graph here."""

    def current_stream(self) -> Any:
        """The compute stream, as a `paddle.device.Stream`."""
        return paddle.device.current_stream(self.place)

    def stream(self) -> Any:
        """A new `paddle.device.Stream`."""
        return paddle.device.Stream(self.place)

    def issuing_on(self, stream: Any) -> AbstractContextManager[None]:
        """Makes it the current stream for a block."""
        return paddle.device.stream_guard(stream)

    def event(self, enable_timing: bool = False) -> Any:
        """A new `paddle.device.Event`."""
        with paddle.device.device_guard(self.place):
            return paddle.device.Event(enable_timing=enable_timing)

    def memory(self) -> Memory:
        """What Paddle's allocator holds on this device."""
        return Memory(
            allocated=devices.memory_counter(self.place, "Allocated", peak=False),
            peak_allocated=devices.memory_counter(self.place, "Allocated", peak=True),
            reserved=devices.memory_counter(self.place, "Reserved", peak=False),
        )

    def total_memory(self) -> int:
        """In bytes, or 0 if Paddle cannot say."""
        try:
            return int(paddle.device.get_device_properties().total_memory)
        except (ValueError, RuntimeError, OSError):
            return 0

    def manual_seed(self, seed: int) -> None:
        """Seeds this device's generator, and the host's, on which ops without a kernel draw."""
        for generator in self._generators:
            generator.manual_seed(seed)

    def initial_seed(self) -> int:
        """The seed last given to `manual_seed` or `paddle.seed`."""
        return self._generators[0].initial_seed()

    def get_rng_state(self) -> Any:
        """An opaque copy of the generators' state, for `set_rng_state` in this process."""
        return [generator.get_state() for generator in self._generators]

    def set_rng_state(self, state: Any) -> None:
        """Puts the generators back as `get_rng_state` found them."""
        for generator, saved in zip(self._generators, state, strict=True):
            generator.set_state(saved)

    def _index_of(self, local_rank: int) -> int:
        return device_index(self.name, self.count, local_rank, self.visible_devices_variables)

    def _use(self, index: int) -> None:
        self.index = index
        self.place = self.place_of(index)
        self._generators = devices.generators(self.place)


def orders_transfers(device: Accelerator) -> bool:
    """Whether Paddle's groups, by an event on the compute stream, wait for all of its kernels.

    A class with a `synchronize` of its own runs them somewhere that Paddle does not see.
    """
    return device.backend != "gloo" and (
        getattr(device.synchronize, "__func__", None) is Accelerator.synchronize
    )
