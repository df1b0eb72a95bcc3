"""Sees what a script does to eager tensors. Reading one that this rank lacks is an error.

Without this, some of Paddle's calls would take such a tensor for an empty one.
"""

import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import paddle

from passes.errors import TranspileError
from transpiler.bindings import eager_memory
from transpiler.bindings.eager_memory import absence_of
from transpiler.bindings.patching import Patch, Patches, Plain

# Whoever takes note of these clears them.
written: set[int | None] = set()  # allocations. Not every write changes a tensor's stamp.
freed_gradients: set[int] = set()  # the ids of their tensors

# These write their second argument, and other writes their first.
_WRITE_THE_SECOND = ("assign_out_", "where_", "_share_underline_tensor_to", "_share_buffer_to")
_SETTERS = ("set_value", "set_tensor", "_setitem_dygraph", "_inplace_assign", *_WRITE_THE_SECOND)
# After these, each element depends on no other of that tensor. So a rank can change its own part.
_BY_ELEMENT = frozenset(
    (
        *_SETTERS,
        *"copy_ assign_value_ full_ fill_ uniform_inplace_ gaussian_inplace_ exponential_ add_ "
        "subtract_ multiply_ divide_ scale_ clip_ lerp_ masked_fill_ fill_diagonal_".split(),
    )
)


class Absent(TranspileError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"This rank does not hold all of `{name}`. Use it inside "
            "`with trainer.gathered():`, which every rank enters."
        )
        self.name = name


@contextlib.contextmanager
def overlooking_writes() -> Iterator[None]:
    """Those of the block are not the script's."""
    before = set(written)
    try:
        yield
    finally:
        written.intersection_update(before)


def on_op(name: str, plain: Plain, /, *args: Any, **kwargs: Any) -> Any:
    if paddle.base.framework.in_dygraph_mode():
        return on_method(name, plain, *args, **kwargs)
    return plain(*args, **kwargs)  # a trace takes only the tensor's type


def on_method(name: str, plain: Plain, /, *args: Any, **kwargs: Any) -> Any:
    position = int(name in _WRITE_THE_SECOND)
    writes = name in _SETTERS or (name.endswith("_") and not name.endswith("__"))
    target = args[position] if writes and len(args) > position else None
    if name in _BY_ELEMENT and (absence := absence_of(target)):
        _refuse_absent([*args[:position], *args[position + 1 :], *kwargs.values()], but=target)
        with absence.filled(), paddle.no_grad():
            return plain(*args, **kwargs)
    _refuse_absent([*args, *kwargs.values()])
    if isinstance(target, paddle.Tensor):
        written.add(eager_memory.allocation_of(target))
    return plain(*args, **kwargs)


def get_tensor(plain: Plain, tensor: Any) -> Any:
    """An optimizer's `set_state_dict` asks for it, but only writes."""
    if sys._getframe(2).f_code.co_name != "set_state_dict":
        _refuse_absent([tensor])
    return plain(tensor)


def place(plain: Plain, tensor: Any) -> Any:
    absence = absence_of(tensor)
    return plain(tensor) if absence is None else absence.place


def before_saving(plain: Plain, saved: Any) -> Any:
    """`paddle.save` asks this before it opens the file, and so before it empties an older one."""
    _refuse_absent([saved])
    return plain(saved)


def clear_gradient(plain: Plain, tensor: Any, set_to_zero: bool = True) -> None:
    if not set_to_zero:
        freed_gradients.add(id(tensor))
    plain(tensor, set_to_zero)


def _refuse_absent(things: Iterable[Any], but: Any = None) -> None:
    for thing in things:
        if isinstance(thing, list | tuple | dict):
            _refuse_absent(thing.values() if isinstance(thing, dict) else thing)
        elif thing is not but and (absence := absence_of(thing)):
            raise Absent(absence.name)


_TENSOR = "paddle.Tensor"
_METHODS = (
    r"numpy|tolist|clone|contiguous|copy_|set_value|set_tensor|to_sparse_csr|_copy_to"
    r"|_apply_?|_inplace_assign|_share_\w+|_[gs]etitem_\w+|__(deepcopy|array|dlpack)__"
    r"|__(bool|int|float|index|complex|[gl][te]|eq|ne|r?(add|sub|mul|\w*div|pow|mod|matmul))__"
)
_GUARDS = "Notes a write, and refuses to read a tensor that this rank lacks."
FOR_GRADIENTS = (
    Patch(_TENSOR, "clear_gradient", clear_gradient, "Notes that a gradient was freed."),
)
FOR_CONTENTS = (
    Patches("paddle._C_ops", "[a-z].*", on_op, _GUARDS),
    Patches(_TENSOR, _METHODS, on_method, _GUARDS),
    Patch(_TENSOR, "get_tensor", get_tensor, "Refuses to read such a tensor."),
    Patch(_TENSOR, "place", place, "Answers for such a tensor too."),
    Patch("paddle.framework.io", "_is_state_dict", before_saving, "Refuses before writing."),
)


@functools.cache
def install(patches: tuple[Patch, ...]) -> None:
    for patch in patches:
        patch.apply()
