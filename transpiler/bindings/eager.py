"""Eager tensors, and the switch between Paddle's two modes."""

import contextlib
import math
import warnings
from collections.abc import Iterator
from typing import Any

import paddle
from paddle.base import core, framework
from paddle.base.dygraph.base import to_static_mode_guard

from transpiler.bindings.tensors import Tensor

_SMALL = 4096
_PROBES = "_transpiler_hook_probes"


def static_mode() -> contextlib.AbstractContextManager[None]:
    return framework._dygraph_guard(None)


@contextlib.contextmanager
def building() -> Iterator[None]:
    """Static mode, in which names do not depend on what the process has built before."""
    names = paddle.utils.unique_name.guard()
    with static_mode(), names, paddle.enable_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(Tensor|Value) do not have")
        yield


@contextlib.contextmanager
def tracing_mode(as_value: Any) -> Iterator[None]:
    """Paddle's ops then take eager tensors, and `as_value` gives the value for each."""
    with to_static_mode_guard(True), paddle.pir.core.static_op_arg_cast_guard(as_value):
        yield


def is_parameter(tensor: Any) -> bool:
    return isinstance(tensor, framework.EagerParamBase)


def has_data(tensor: Any) -> bool:
    return bool(tensor._is_initialized())


def is_lazy(parameter: Any) -> bool:
    return parameter._init_func is not None


def fingerprint(tensor: Any) -> tuple[int, bytes]:
    """Tells when a constant has changed: by its version, and its contents if it is small."""
    is_small = has_data(tensor) and math.prod(tensor.shape) <= _SMALL
    return tensor.inplace_version, tensor.numpy().tobytes() if is_small else b""


def copied(tensor: Any, place: Any) -> Tensor:
    dense = tensor.detach().contiguous()  # it must outlive the reference that get_tensor returns
    return dense.get_tensor()._copy(place)


def drawn(parameter: Any) -> Tensor:
    """A first value for a lazy parameter, which itself stays empty."""
    twin = framework.EagerParamBase(list(parameter.shape), parameter.dtype, name=parameter.name)
    parameter._init_func(twin, None)
    tensor = core.DenseTensor()
    tensor._share_data_nocheck_with(twin.get_tensor())
    return tensor


def has_had_hooks(tensor: Any) -> bool:
    """Hooks are numbered from 0, so a new one's number tells how many came before it."""
    number, probes = tensor._register_grad_hook(lambda gradient: gradient), vars(tensor)
    tensor._remove_grad_hook(number)
    probes[_PROBES] = probes.get(_PROBES, 0) + 1
    return bool(number >= probes[_PROBES])
