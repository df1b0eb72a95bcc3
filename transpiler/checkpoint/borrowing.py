"""A trainer's state lies in eager tensors. The calls that save and load borrow it from there."""

import contextlib
from collections.abc import Mapping
from typing import Any

from passes.ir import Type


def borrowed(
    target: Any,
    call: str,
    layer: Any = None,
    *,
    by_replica: bool = False,
    expected: Mapping[str, Type] | None = None,
) -> contextlib.AbstractContextManager[Any]:
    """Gives what stands for the target in the block: a program stands for itself.

    Every rank enters it, or `by_replica` all ranks of one replica, which then get only the
    weights. `expected` is the optimizer's state that the block is to load.
    """
    if lend := getattr(type(target), "_lend", None):
        return lend(target, call, layer, by_replica, expected or {})
    return contextlib.nullcontext(target)
