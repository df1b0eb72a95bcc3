"""Lets a scope work in the memory of eager tensors."""

from __future__ import annotations

import weakref
from collections.abc import Collection
from typing import ClassVar, NamedTuple

from transpiler.bindings import eager_memory, tensors
from transpiler.bindings.executor import Scope
from transpiler.bindings.tensors import Tensor
from transpiler.checkpoint.holdings import LocalTensor
from transpiler.devices import accelerator
from transpiler.runtime.regions import Region
from transpiler.training.shares import WHOLE, Share


class _Slot(NamedTuple):
    share: Share
    region: Region
    dense: Tensor  # the scope's


class Binding:
    """A scope's tensors for one pipeline. Making one empties the one before, of any trainer."""

    _latest: ClassVar[weakref.ref[Binding] | None] = None

    def __init__(self, scope: Scope, offloaded: Collection[str]) -> None:
        if before := Binding._latest and Binding._latest():
            before.empty()
        Binding._latest = weakref.ref(self)
        self._scope = scope  # which owns the slots
        self._offloaded = offloaded
        self._slots: dict[str, _Slot] = {}
        self._addresses: dict[str, int] = {}  # of those that are the Shares' own memory
        self._copies: list[_Slot] = []
        self.is_empty = False

    def add(self, share: Share, part: LocalTensor) -> None:
        slot = _Slot(share, part.region, self._scope.var(part.name).get_tensor())
        self._slots[part.name] = slot
        if share.region == part.region and self.can_work_in(share, [part]):
            slot.dense._share_data_nocheck_with(share.dense)
            self._addresses[part.name] = _address(slot.dense)
        else:
            self._copies.append(slot)

    def can_work_in(self, share: Share, parts: Collection[LocalTensor]) -> bool:
        """Whether a step can use the tensor's own memory."""
        is_offloaded = any(part.name in self._offloaded for part in parts)
        places = [accelerator().place, *([accelerator().host_place] if is_offloaded else [])]
        return share.region != WHOLE or any(eager_memory.is_plain(share.tensor, x) for x in places)

    def copy_constants(self) -> None:
        """Those in whose memory the executor cannot work. The script may have changed them."""
        for share, region, dense in self._copies:
            array = region.of(share.read()).copy()
            dense._share_data_nocheck_with(tensors.from_array(array, accelerator().place))

    def take_back(self, written: Collection[str]) -> None:
        """A kernel may have given a tensor that it wrote new memory."""
        for name in written:
            if slot := self._slots.get(name):
                address = _address(slot.dense)
                if address != self._addresses.get(name):
                    self._addresses[name] = address
                    slot.share.hold(slot.region, slot.dense)

    def is_copy(self, name: str) -> bool:
        return name not in self._addresses

    def share_of(self, name: str) -> Share | None:
        return self._slots[name].share if name in self._slots else None

    def empty(self) -> None:
        for slot in self._slots.values():
            slot.dense._clear()
        self.is_empty = True


def _address(dense: Tensor) -> int:
    return int(dense._ptr()) if dense._is_initialized() else 0
