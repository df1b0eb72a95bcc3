"""How the tensors of a message lie in the buffers that a device's library carries."""

from collections.abc import Sequence
from typing import Any

from transpiler.bindings import device_memory as memory
from transpiler.comm.group import Tensor

_PACK_UP_TO_BYTES = 64 << 10  # a larger tensor is worth a transfer of its own, with no copy


class MessageLayout:
    """Its small tensors travel in one pack, and each of the others alone. All travel as bytes."""

    def __init__(self, signatures: Sequence[memory.Signature], place: Any) -> None:
        self.signatures = [(dtype, tuple(shape)) for dtype, shape in signatures]
        sizes, self._place = [memory.byte_count(each) for each in signatures], place
        small = [index for index, size in enumerate(sizes) if 0 < size <= _PACK_UP_TO_BYTES]
        self._packed = small if len(small) > 1 else []
        self._alone = [i for i, size in enumerate(sizes) if size and i not in self._packed]

    def filled(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The buffers to send."""
        pack, slots = self._pack()
        for index, slot in slots.items():
            memory.copy_into(slot, tensors[index])
        return pack + [bytes_of(tensors[index], self._place) for index in self._alone]

    def empty(self) -> tuple[list[Tensor], list[Tensor]]:
        """The buffers to receive into, and the tensors that they then hold."""
        pack, slots = self._pack()
        tensors = [
            slots[index] if index in slots else memory.empty(signature, self._place)
            for index, signature in enumerate(self.signatures)
        ]
        return pack + [bytes_of(tensors[index], self._place) for index in self._alone], tensors

    def _pack(self) -> tuple[list[Tensor], dict[int, Tensor]]:
        if not self._packed:
            return [], {}
        signatures = [self.signatures[index] for index in self._packed]
        offsets = memory.offsets(signatures)
        pack = memory.empty_bytes(offsets[-1], self._place)
        views = (memory.view(pack, *each, self._place) for each in zip(offsets, signatures))
        return [pack], dict(zip(self._packed, views))


def bytes_of(tensor: Tensor, place: Any) -> Tensor:
    # What an op without a device kernel computes stays on the host.
    return memory.as_bytes(memory.on_place(tensor, place), place)
