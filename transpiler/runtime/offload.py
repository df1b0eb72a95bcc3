"""Copies between the device and the host's memory, on streams beside the one that computes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from transpiler.bindings import device_memory as memory
from transpiler.bindings.tensors import Tensor
from transpiler.devices import Accelerator
from transpiler.devices.base import orders_transfers


@dataclass(eq=False)
class _Batch:
    """Copies that were issued together. It holds their memory, so that nothing reuses that."""

    done: Any  # an event
    targets: list[Tensor]
    sources: list[Tensor]


class Copier:
    """The host waits for no copy until `finish`, and kernels wait only for what they need."""

    def __init__(self, device: Accelerator) -> None:
        self._device = device
        self._outward, self._inward = device.stream(), device.stream()
        self._computed = device.event()
        self._leaving: list[_Batch] = []
        self._coming: list[_Batch] = []
        self._spare_events: list[Any] = []  # freeing an event would wait for it

    def to_host(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        """Later kernels wait for the batch before this one, and so may have its memory."""
        self._take_back_memory()
        self._leaving.append(self._issue(self._outward, targets, sources))

    def to_device(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        for batch in _writing(sources, self._leaving):
            self._inward.wait_event(batch.done)
        self._coming.append(self._issue(self._inward, targets, sources))

    def await_arrival(self, tensors: Sequence[Tensor]) -> None:
        """Holds up later kernels."""
        for batch in _writing(tensors, self._coming):
            self._hold_up_kernels(batch)
            batch.targets.clear()

    def finish(self) -> None:
        for batch in (*self._leaving, *self._coming):
            batch.done.synchronize()
        self._forget_finished()

    def _take_back_memory(self) -> None:
        if self._leaving and self._leaving[-1].sources:
            self._hold_up_kernels(self._leaving[-1])
            self._leaving[-1].sources.clear()

    def _issue(self, stream: Any, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> _Batch:
        self._forget_finished()
        # Kernels may still write the sources, or use the memory that the targets have been given.
        self._computed.record(self._device.current_stream())
        stream.wait_event(self._computed)
        event = self._spare_events.pop() if self._spare_events else self._device.event()
        batch = _Batch(event, [], [])
        with self._device.issuing_on(stream):
            for target, source in zip(targets, sources):
                if memory.has_data(source):
                    memory.start_copy(target, source)
                    batch.targets.append(memory.alias(target))
                    batch.sources.append(memory.alias(source))
        event.record(stream)
        return batch

    def _hold_up_kernels(self, batch: _Batch) -> None:
        if orders_transfers(self._device):
            self._device.current_stream().wait_event(batch.done)
        else:
            batch.done.synchronize()

    def _forget_finished(self) -> None:
        for batches in (self._leaving, self._coming):
            while batches and batches[0].done.query():
                self._spare_events.append(batches.pop(0).done)


def _writing(tensors: Sequence[Tensor], batches: Sequence[_Batch]) -> list[_Batch]:
    addresses = {each._ptr() for each in filter(memory.has_data, tensors)}
    return [batch for batch in batches if any(x._ptr() in addresses for x in batch.targets)]
