"""Sees what eager code does with tensors while a region is rehearsed."""

import math
import sys
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle

from transpiler.bindings import eager
from transpiler.bindings.patching import BuiltIns, Patch, Patches, Plain
from transpiler.tracing.callers import is_users
from transpiler.tracing.recording import CONVERSIONS

_PRODUCTS = ("matmul", "linear", "linear_v2", "__matmul__")
_MOST_FLOPS, _FEW_TERMS = 2**30, 16


class Unfit(Exception):
    """The call cannot be a region as it is. A larger one may do."""


class UsesWeights(BaseException):
    """It passes any handler of the model's."""


@dataclass
class Watch:
    is_exact: bool  # no product is cut short
    forbidden: Collection[int]  # the ids of the tensors whose use raises UsesWeights
    used: set[int] = field(default_factory=set)  # the ids of all that are used
    reads: list[tuple[str, Any]] = field(default_factory=list)  # each conversion, and its result
    hooked: list[Any] = field(default_factory=list)
    differentiates: bool = False


def _with_few_terms(name: str, x: Any, y: Any, *rest: Any, **options: Any) -> tuple[Any, ...]:
    """A large product of noise is as good with a few of its terms."""
    turned = [*(rest if name == "matmul" else ()), False, False]
    is_plain = not (
        turned[0] or options.get("transpose_x") or (name == "linear_v2" and any(rest[1:]))
    )
    if not (
        is_plain and isinstance(x, paddle.Tensor) and isinstance(y, paddle.Tensor) and y.ndim > 1
    ):
        return x, y, *rest
    is_turned = turned[1] or options.get("transpose_y")
    if math.prod(x.shape) * y.shape[-2 if is_turned else -1] < _MOST_FLOPS:
        return x, y, *rest
    few = y[..., :_FEW_TERMS] if is_turned else y[..., :_FEW_TERMS, :]
    return x[..., :_FEW_TERMS], few, *rest


def on_use(watch: Watch, name: str, plain: Plain, /, *args: Any, **kwargs: Any) -> Any:
    for each in (*args, *kwargs.values()):
        watch.used.update(map(id, each) if isinstance(each, list | tuple) else [id(each)])
    if watch.forbidden and not watch.used.isdisjoint(watch.forbidden):
        raise UsesWeights
    if name in _PRODUCTS and len(args) > 1 and not watch.is_exact:
        args = _with_few_terms(name, *args, **kwargs)
    found = plain(*args, **kwargs)
    if name in CONVERSIONS and is_users(sys._getframe(2)):
        watch.reads.append((name, found.copy() if isinstance(found, np.ndarray) else found))
    elif name == "register_hook":
        watch.hooked.append(args[0])
    return found


def on_data(watch: Watch, plain: Plain, tensor: Any) -> Any:
    watch.used.add(id(tensor))
    return plain(tensor)


def on_setting(watch: Watch, plain: Plain, tensor: Any, name: str, new: Any) -> None:
    if name == "data" and eager.is_parameter(tensor):
        raise Unfit("It gives a parameter other memory. Use set_value, or a local variable.")
    plain(tensor, name, new)


def on_gradients(watch: Watch, plain: Plain, *args: Any, **kwargs: Any) -> Any:
    watch.differentiates = True
    return plain(*args, **kwargs)


_USE = "Notes the tensors that it uses."
_OPERATORS = r"r?(add|sub|mul|\w*div|pow|mod|matmul|and|x?or)|[gl][te]|eq|ne|neg|abs|invert|.etitem"
PATCHES = (
    Patches("paddle._C_ops", "[a-z].*|_run_custom_op", on_use, _USE),
    BuiltIns("paddle paddle.linalg paddle.nn.functional", "[a-z].*", on_use, _USE),
    Patches(
        "paddle.Tensor", f"[a-z].*|__({_OPERATORS}|bool|int|float|index|array)__", on_use, _USE
    ),
    Patch("paddle.Tensor", "data", on_data, _USE),
    Patch("paddle.Tensor", "__setattr__", on_setting, "Refuses to replace a parameter's `data`."),
    Patch("paddle.base.core.eager", "run_partial_grad", on_gradients, "Notes `paddle.grad`."),
    Patch("paddle.base.core.eager", "run_backward", on_gradients, "Notes `backward`."),
)
