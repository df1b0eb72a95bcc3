"""What this rank holds of each eager tensor that trainers use."""

from __future__ import annotations

import contextlib
import enum
import weakref
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import numpy as np

from passes.ir import Type
from transpiler.bindings import eager_access, eager_memory, pir, tensors
from transpiler.bindings.arrays import array_dtype
from transpiler.bindings.tensors import Tensor
from transpiler.checkpoint.holdings import StatePlacement
from transpiler.devices import accelerator
from transpiler.runtime.regions import Region

WHOLE = Region()


class Change(enum.IntEnum):
    """What the script has done to a tensor, that the other ranks have yet to hear of."""

    NONE = 0
    FIRST_WINS = 1
    MUST_AGREE = 2


class Share:
    """It goes with its tensor, so all trainers of a Layer use one, and it outlives them.

    A tensor that this rank holds whole has the memory itself. Any other is hidden.
    """

    _by_id: ClassVar[dict[int, Share]] = {}
    epoch: ClassVar[int] = 0  # counts the times that any got other memory or contents

    def __init__(self, tensor: Any, name: str) -> None:
        self.name, self._tensor = name, weakref.ref(tensor)
        self.placement: StatePlacement | None = None  # None while it is whole on every rank
        self.was_placed = False
        self.region: Region | None = WHOLE  # None if this rank has nothing of it
        # Ranks may have been seeded differently.
        self.change = Change.FIRST_WINS if self.has_value else Change.NONE
        self.is_drawn = False  # from a lazy initialiser, and not loaded or set since
        self.has_gradient = False  # eager training would have left it one, of zeros
        self.awaits_update = False  # gradient merge holds a gradient for it
        self.version = 0  # counts the script's writes
        self._part: Tensor | None = None
        self._stamp = eager_memory.stamp(tensor)

    @classmethod
    def of(cls, tensor: Any, name: str) -> Share:
        if id(tensor) not in cls._by_id:
            if eager_access.written:  # those that built this tensor's Layer are no changes to it
                cls.notice_changes()
            cls._by_id[id(tensor)] = cls(tensor, name)
            weakref.finalize(tensor, cls._by_id.pop, id(tensor))
        return cls._by_id[id(tensor)]

    @classmethod
    def is_trainers(cls, tensor: Any) -> bool:
        """Whether a trainer has given it a place, and so has to make it whole again."""
        return id(tensor) in cls._by_id and cls._by_id[id(tensor)].was_placed

    @classmethod
    def notice_changes(cls) -> None:
        """Those that the script has made since the last call."""
        written = eager_access.written - {None}
        for share in list(cls._by_id.values()):
            if (tensor := share.tensor) is None:
                continue
            if eager_memory.stamp(tensor) != share._stamp or (
                written and eager_memory.allocation_of(tensor) in written
            ):
                share._on_write()
        eager_access.written.clear()

    @classmethod
    def overlook_changes(cls, tensors: Iterable[Any]) -> None:
        """They were not the script's."""
        for share in filter(None, (cls._by_id.get(id(each)) for each in tensors)):
            before, share._stamp = share._stamp, eager_memory.stamp(share.tensor)
            if before and share._stamp and before[0] != share._stamp[0]:  # it has other memory
                cls.epoch += 1

    @classmethod
    def notice_freed_gradients(cls) -> None:
        for freed in eager_access.freed_gradients.intersection(cls._by_id):
            cls._by_id[freed].has_gradient = False
        eager_access.freed_gradients.clear()

    @classmethod
    def has_gradient_for(cls, parameter: Any) -> bool:
        """Whether it would have one in eager training, before a step's backward pass."""
        if eager_access.freed_gradients:
            cls.notice_freed_gradients()
        share = cls._by_id.get(id(parameter))
        is_noted = share is not None and (share.has_gradient or share.awaits_update)
        return is_noted or parameter.grad is not None

    @property
    def tensor(self) -> Any:
        return self._tensor()

    @property
    def type(self) -> Type:
        return Type(pir.dtype_name(self.tensor.dtype), tuple(self.tensor.shape))

    @property
    def has_value(self) -> bool:
        """On some rank. A lazy parameter has none at first."""
        return self.placement is not None or eager_memory.has_data(self.tensor)

    @property
    def dense(self) -> Tensor | None:
        """The memory of this rank's region."""
        return eager_memory.dense_of(self.tensor) if self.region == WHOLE else self._part

    def read(self) -> np.ndarray:
        """A copy of this rank's region, on the host."""
        if self.region == WHOLE and not eager_memory.is_plain(self.tensor, self.tensor.place):
            return np.asarray(self.tensor.numpy(), order="C")
        return tensors.to_array(self.dense)

    def checksum(self) -> int | None:
        if self.region is None or not self.has_value:
            return None
        return zlib.crc32(self.read().reshape(-1).view(np.uint8).data)

    def place(self, placement: StatePlacement | None) -> None:
        self.placement = placement
        self.was_placed |= placement is not None

    def hold(self, region: Region | None, dense: Tensor | None) -> None:
        """Takes that memory, with no copy."""
        tensor = self.tensor
        self.region, self._part = region, None
        Share.epoch += 1
        if region == WHOLE:
            eager_memory.share(tensor, dense)
        else:
            self._part = None if region is None else tensors.alias_of(dense)
            eager_memory.hide(tensor, self.name, accelerator().place, self._filled)
            if tensor.grad is not None:
                self.has_gradient, tensor.grad = True, None
        self._stamp = eager_memory.stamp(tensor)

    def hold_array(self, region: Region, array: np.ndarray, place: Any = None) -> None:
        contiguous = np.asarray(array, order="C")
        self.hold(region, tensors.from_array(contiguous, place or accelerator().place))

    def narrow(self, region: Region | None) -> None:
        """Keeps a part of what it has."""
        if region == self.region:
            return
        if region is None:
            self.hold(None, None)
        else:
            assert self.region is not None
            self.hold_array(region, region.inside(self.region, self.read(), self.type.shape))

    def _on_write(self) -> None:
        self.change, self.is_drawn = max(self.change, Change.MUST_AGREE), False
        self.version += 1
        Share.epoch += 1
        tensor, region = self.tensor, self.region
        self._stamp = eager_memory.stamp(tensor)
        if self.placement is not None and self.type != self.placement.type:
            self.placement, self.region, self._part = None, WHOLE, None  # a new tensor, in effect
        elif region != WHOLE and eager_memory.has_data(tensor):
            self.region = WHOLE
            self.narrow(region)

    @contextlib.contextmanager
    def _filled(self) -> Iterator[None]:
        """Lets the script write a hidden tensor. Only this rank's region of the result is kept."""
        type, region, part = self.type, self.region, self._part
        whole = np.zeros(type.shape, array_dtype(type.dtype))
        if region is not None:
            own = self.read()
            for there, here in WHOLE.shared_with(region, type.shape):
                whole[there] = own[here]
        eager_memory.share(self.tensor, tensors.from_array(whole, accelerator().place))
        try:
            yield
        except BaseException:
            self.hold(region, part)
            raise
        self._on_write()
