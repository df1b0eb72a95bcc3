"""Eager tensors, and the switch between Paddle's two modes."""

import contextlib
import ctypes
import warnings
import zlib
from collections.abc import Iterator
from typing import Any

import paddle
from paddle.base import core, framework
from paddle.base.dygraph.base import to_static_mode_guard
from paddle.jit.dy2static.program_translator import ProgramTranslator

from transpiler.bindings.tensors import Tensor

MOST_CHECKED = 1 << 20  # bytes of an array that are checked for changes at each step
_MOST_COPIED, _GLIMPSE = 1 << 14, 256  # bytes, from a device and of a weight
_ONE_OP = [f"paddle.nn.initializer.{n}" for n in "constant uniform normal xavier kaiming".split()]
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
    translator = ProgramTranslator()  # what `to_static` decorates is to run as plain Python
    translates, translator.enable_to_static = translator.enable_to_static, False
    try:
        with to_static_mode_guard(True), paddle.pir.core.static_op_arg_cast_guard(as_value):
            yield
    finally:
        translator.enable_to_static = translates


def is_parameter(tensor: Any) -> bool:
    return isinstance(tensor, framework.EagerParamBase)


def has_data(tensor: Any) -> bool:
    return bool(tensor._is_initialized())


def is_lazy(parameter: Any) -> bool:
    return parameter._init_func is not None


def fingerprint(tensor: Any) -> tuple[int, int]:
    """Tells when a constant has changed: by its version, and its contents if it is small."""
    most = MOST_CHECKED if has_data(tensor) and tensor.place.is_cpu_place() else _MOST_COPIED
    is_small = has_data(tensor) and tensor._numel() * tensor.element_size() <= most
    return tensor.inplace_version, zlib.crc32(tensor.numpy().tobytes() if is_small else b"")


def glimpse(tensor: Any) -> Any:
    """Cheap enough to take of every weight at every step. Most changes to a tensor change it."""
    if not has_data(tensor) or not tensor.place.is_cpu_place():
        return has_data(tensor), tensor.inplace_version
    size = min(tensor._numel() * tensor.element_size(), _GLIMPSE) if tensor.is_contiguous() else 0
    return tensor.inplace_version, ctypes.string_at(tensor.data_ptr(), size)


def copied(tensor: Any, place: Any) -> Tensor:
    dense = tensor.detach().contiguous()  # it must outlive the reference that get_tensor returns
    return dense.get_tensor()._copy(place)


def drawn(parameter: Any, place: Any) -> Tensor:
    """A first value for a lazy parameter, which itself stays empty."""
    twin = framework.EagerParamBase(list(parameter.shape), parameter.dtype, name=parameter.name)
    parameter._init_func(twin, None)
    if not (twin.place.is_cpu_place() and isinstance(place, core.CPUPlace)):
        return copied(twin, place)
    tensor = core.DenseTensor()
    tensor._share_data_nocheck_with(twin.get_tensor())
    return tensor


def initialiser_op(parameter: Any) -> tuple[str, dict[str, Any]] | None:
    """The type and the settings of the one op that one of Paddle's own initialisers would run."""
    call = parameter._init_func
    if getattr(getattr(call, "func", None), "__module__", None) not in _ONE_OP:
        return None
    program = paddle.static.Program()
    with static_mode(), paddle.static.program_guard(program, paddle.static.Program()):
        meta = paddle.pir.core.ParameterMeta(list(parameter.shape), parameter.dtype)
        op = call(meta, program.global_block()).get_defining_op()
    given = (each.get_defining_op().attrs().get("value") for each in op.operands_source())
    return op.name().removeprefix("pd_op."), op.attrs() | dict(zip(op.get_input_names(), given))


def hooks_so_far(tensor: Any) -> int:
    """With those since removed. Hooks are numbered from 0, so a new one's number tells."""
    number, probes = tensor._register_grad_hook(id), vars(tensor)
    tensor._remove_grad_hook(number)
    probes[_PROBES] = probes.get(_PROBES, 0) + 1
    return int(number + 1 - probes[_PROBES])
