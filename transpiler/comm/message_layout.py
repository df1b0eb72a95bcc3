"""How the tensors of a message lie in the buffers that a device's library carries."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from transpiler.bindings import device_memory as memory
from transpiler.bindings import tensors
from transpiler.comm.group import Tensor

_PACK_UP_TO_BYTES = 64 << 10  # a larger tensor is worth a transfer of its own, with no copy


class MessageLayout:
    """Its small tensors travel in one pack, and each of the others alone. All travel as bytes.

    `known` pairs positions with their values. Those do not travel, and arrive on the host.
    """

    def __init__(
        self, signatures: Sequence[memory.Signature], known: Sequence[tuple[int, Any]], place: Any
    ) -> None:
        self.signatures = [(dtype, tuple(shape)) for dtype, shape in signatures]
        self._known, self._place = dict(known), place
        self.description = self.signatures, list(self._known.items())
        sizes = {i: memory.byte_count(each) for i, each in enumerate(signatures)}
        sizes = {index: size for index, size in sizes.items() if size and index not in self._known}
        small = [index for index, size in sizes.items() if size <= _PACK_UP_TO_BYTES]
        self._packed = small if len(small) > 1 else []
        self._alone = [index for index in sizes if index not in self._packed]

    @staticmethod
    def of(message: Sequence[Tensor], sizes: Sequence[int], place: Any) -> "MessageLayout":
        on_host = [index for index in sizes if memory.is_on_host(message[index])]
        known = [(index, tensors.to_array(message[index]).tolist()) for index in on_host]
        return MessageLayout([*map(memory.signature, message)], known, place)

    def __str__(self) -> str:
        return str([self._known.get(n, shape) for n, (_, shape) in enumerate(self.signatures)])

    def carried(self, message: Sequence[Tensor]) -> list[Tensor]:
        return [each for index, each in enumerate(message) if index not in self._known]

    def filled(self, message: Sequence[Tensor]) -> list[Tensor]:
        """The buffers to send."""
        pack, slots = self._pack()
        for index, slot in slots.items():
            memory.copy_into(slot, message[index])
        return pack + [bytes_of(message[index], self._place) for index in self._alone]

    def empty(self) -> tuple[list[Tensor], list[Tensor]]:
        """The buffers to receive into, and the tensors that they then hold."""
        pack, slots = self._pack()
        for index, values in self._known.items():
            array = np.array(values, memory.dtype_of(self.signatures[index]))
            slots[index] = tensors.from_array(array, paddle.CPUPlace())
        message = [
            slots[index] if index in slots else memory.empty(signature, self._place)
            for index, signature in enumerate(self.signatures)
        ]
        return pack + [bytes_of(message[index], self._place) for index in self._alone], message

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
