"""Eager tensors, and the switch between Paddle's two modes."""

import contextlib
import itertools
import warnings
import zlib
from collections.abc import Iterator
from typing import Any

import paddle
from paddle.base import core, framework
from paddle.base.dygraph.base import to_static_mode_guard
from paddle.jit.dy2static.program_translator import ProgramTranslator

from transpiler.bindings import call_stacks
from transpiler.bindings.eager_memory import has_data
from transpiler.bindings.tensors import Tensor

_ONE_OP = [f"paddle.nn.initializer.{n}" for n in "constant uniform normal xavier kaiming".split()]
PROBES = "_transpiler_hook_probes"


_tracers: list[Any] = []  # Paddle's, of the dynamic mode that was left last


def static_mode() -> contextlib.AbstractContextManager[None]:
    if (tracer := framework._dygraph_tracer()) is not None:
        _tracers[:] = [tracer]
    return framework._dygraph_guard(None)


@contextlib.contextmanager
def dynamic_mode() -> Iterator[None]:
    """Within `static_mode`."""
    with framework._dygraph_guard(_tracers[0]), _as_plain_python(), not_translating():
        yield


@contextlib.contextmanager
def building() -> Iterator[None]:
    """Static mode, in which names do not depend on what the process has built before."""
    names = paddle.utils.unique_name.guard()
    with static_mode(), names, paddle.enable_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(Tensor|Value) do not have")
        with call_stacks.shortened():
            yield


@contextlib.contextmanager
def tracing_mode(as_value: Any) -> Iterator[None]:
    """Paddle's ops then take eager tensors, and `as_value` gives the value for each."""
    casting = paddle.pir.core.static_op_arg_cast_guard(as_value)
    with _as_plain_python(), to_static_mode_guard(True), casting:
        yield


@contextlib.contextmanager
def _as_plain_python() -> Iterator[None]:
    """For what `to_static` decorates."""
    translator = ProgramTranslator()
    translates, translator.enable_to_static = translator.enable_to_static, False
    try:
        yield
    finally:
        translator.enable_to_static = translates


@contextlib.contextmanager
def not_translating() -> Iterator[None]:
    """Within `tracing_mode`. An optimizer would make its state as eager tensors there."""
    with to_static_mode_guard(False):
        yield


def calls_only_forward(layer: Any) -> bool:
    """Whether a call in eager mode goes straight there."""
    is_built = type(layer)._build_once is paddle.nn.Layer._build_once or layer._built
    return is_built and not layer._forward_pre_hooks and not layer._forward_post_hooks


def is_parameter(tensor: Any) -> bool:
    return isinstance(tensor, framework.EagerParamBase)


def is_lazy(parameter: Any) -> bool:
    return parameter._init_func is not None


def fingerprint(tensor: Any) -> int:
    """Tells when a constant has changed. Its version does not: `set_value` leaves that alone."""
    return zlib.crc32(tensor.numpy().tobytes()) if has_data(tensor) else 0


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
    number = tensor._register_grad_hook(id)
    tensor._remove_grad_hook(number)
    return int(number - next(vars(tensor).setdefault(PROBES, itertools.count())))
