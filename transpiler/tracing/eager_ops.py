"""Makes Paddle's values act as eager tensors do while a Layer is traced, or refuse."""

import contextlib
import functools
import math
import sys
from typing import Any, NoReturn

import paddle

from transpiler.bindings import pir
from transpiler.bindings.patching import Patch, Patches, Plain
from transpiler.tracing import py_layers
from transpiler.tracing.callers import is_users
from transpiler.tracing.recording import Recording
from transpiler.tracing.sizes import ON_DATA, Number

_Value = paddle.pir.Value
# Paddle's own functions that divide by x.shape[0], which is -1 in a static graph.
_COMPUTE_WITH_SIZES = ("kl_div", "rnnt_loss")
_AS_PYTHON = frozenset(
    "numpy tolist item __bool__ __int__ __float__ __index__ __array__ __complex__".split()
)
_MAKE_TENSORS = ("detach", "clone", "contiguous")  # these crash in static mode
# The in-place ops that are not their namesake followed by an assignment.
_NEW_CONTENTS = {
    "zero_": paddle.zeros_like,
    "fill_": lambda x, value: paddle.full_like(x, value),
    "copy_": lambda x, other, blocking=True: paddle.assign(other).astype(x.dtype),
    "set_value": lambda x, value: paddle.assign(value).detach(),
    "detach_": lambda x: x.detach(),
    "uniform_": lambda x, min=-1.0, max=1.0: paddle.uniform(paddle.shape(x), x.dtype, min, max),
    "normal_": lambda x, mean=0.0, std=1.0: paddle.randn(paddle.shape(x), x.dtype) * std + mean,
    "bernoulli_": lambda x, p=0.5: paddle.bernoulli(paddle.full_like(x, p)),
}


def _for_user() -> bool:
    """Whether the user's code called the handler that asks."""
    return is_users(sys._getframe(3))


def shape(run: Recording, plain: Plain, value: pir.Value) -> Any:
    caller = sys._getframe(2)
    if is_users(caller) or caller.f_code.co_name in _COMPUTE_WITH_SIZES:
        return run.shape_of(value, plain(value))
    return plain(value)


class _Count(int):
    """What an eager tensor's `size` is: a number, and as in PyTorch a function."""

    sizes: Any

    def __call__(self, dim: int | None = None) -> Any:
        return self.sizes if dim is None else self.sizes[dim]


class _FreeCount(Number):
    __call__ = _Count.__call__


def size(run: Recording, plain: Plain, value: pir.Value) -> Any:
    if not _for_user():
        return plain(value)
    total: Any = math.prod(sizes := run.shape_of(value, value.shape))
    count: Any = _FreeCount(total, run, total.formula) if pir.is_value(total) else _Count(total)
    count.sizes = sizes
    return count


def own_name(run: Recording, plain: Plain, value: pir.Value) -> Any:
    tensor = run.tensor_behind(value) if _for_user() else None
    return plain(value) if tensor is None else tensor.name


def in_dynamic_mode(run: Recording, plain: Plain) -> bool:
    return _for_user() or bool(plain())


def seed(run: Recording, plain: Plain, seed: int) -> NoReturn:
    run.refuse(
        "A pipeline seeds each random op itself, so this would not. Seed before parallelize."
    )


def length(run: Recording, plain: Plain, thing: Any) -> Any:
    if type(thing) is _Value and _for_user():
        return run.shape_of(thing, thing.shape)[0]
    return plain(thing)


def is_instance(run: Recording, plain: Plain, thing: Any, kind: Any) -> bool:
    if type(thing) is _Value and _for_user():
        return bool(plain(thing, kind) or issubclass(paddle.Tensor, kind))
    if plain(thing, Number) and _for_user():
        return issubclass(thing.python_type, kind)
    return bool(plain(thing, kind))


def item(run: Recording, plain: Plain, value: pir.Value, *index: int) -> Any:
    element = plain(value, *index)
    return Number(element.detach().reshape([]), run) if _for_user() else element


def as_python(run: Recording, name: str, plain: Plain, value: pir.Value, *args: Any) -> Any:
    return run.refuse(ON_DATA) if _for_user() else plain(value, *args)


def register_hook(run: Recording, plain: Plain, value: pir.Value, hook: Any) -> NoReturn:
    run.refuse(
        "A pipeline would not call this gradient hook. Pass the tensor through a PyLayer whose "
        "backward does the same."
    )


def stop_gradient(run: Recording, plain: Plain, value: pir.Value, stops: bool) -> None:
    """In a graph the flag would also stop the gradients of earlier uses."""
    if not _for_user() or stops == value.stop_gradient:
        plain(value, stops)
    elif pir.identity(value) in run.state_names:
        run.refuse(
            "This freezes or frees a weight in the middle of the forward pass. Set stop_gradient "
            "before parallelize, or use weight.detach()."
        )
    elif stops:
        value.value_assign(value.detach())
    else:
        plain(value, stops)


def in_place(run: Recording, name: str, plain: Plain, *args: Any, **kwargs: Any) -> Any:
    if name == "requires_grad_":
        return plain(*args, **kwargs)
    owners = (paddle, paddle.nn.functional, _Value)
    twins = (getattr(owner, name[:-1], None) for owner in owners)
    compute = _NEW_CONTENTS.get(name) or next(filter(callable, twins), None)
    position = int(name == "where_")
    if compute is None or len(args) <= position or name == "log_normal_":
        run.refuse(f"`{name}` cannot be traced here. Use an op that returns a new tensor.")
    args = tuple(map(run.value_of, args))
    return run.overwrite(args[position], compute(*args, **kwargs))


def eager_only(run: Recording, plain: Plain, value: pir.Value, name: str) -> Any:
    if name in _NEW_CONTENTS:
        return functools.partial(in_place, run, name, plain, value)
    if name == "data":
        return value.detach()
    if name[0] != "_" and not isinstance(value, Number) and _for_user():
        # `hasattr` must not answer otherwise than in eager mode.
        if name in (own := getattr(run.tensor_behind(value), "__dict__", {})):
            return own[name]
        if hasattr(paddle.Tensor, name):
            run.refuse(f"A traced tensor has no `{name}`. Write this with other ops.")
    return object.__getattribute__(value, name)


def assign(run: Recording, plain: Plain, x: Any, output: Any = None) -> Any:
    if output is None or not _for_user():
        return plain(x, output)
    return run.overwrite(run.value_of(output), plain(x))


def get_item(run: Recording, plain: Plain, value: pir.Value, index: Any) -> Any:
    if _for_user():
        run.indexings += 1
        if run.most_indexings is not None and run.indexings > run.most_indexings:
            run.refuse("This loops over an axis whose size is free. Use ops on the whole tensor.")
    return plain(value, index)


def set_item(run: Recording, plain: Plain, value: pir.Value, index: Any, new: Any) -> None:
    if isinstance(new, int | float):  # the gradient of the op for numbers ignores the assignment
        new = paddle.full([], new, value.dtype)
    elif isinstance(new, Number):
        new = _Value(new).astype(value.dtype)
    run.overwrite(value, plain(paddle.assign(value), index, run.value_of(new)))


def as_value(run: Recording, plain: Plain, tensor: Any) -> Any:
    return run.value_of(tensor)


def tensor_attribute(run: Recording, plain: Plain, tensor: Any, name: str) -> Any:
    """An eager tensor would compute at once, and the result would be frozen into the trace."""
    found = None if name in ("T", "mT", "data") else plain(tensor, name)
    computes = (found is None or callable(found)) and (hasattr(_Value, name) or name in _ALSO)
    is_traced = name in _MAKE_TENSORS or (computes and name[0] != "_" and _for_user())
    if is_traced and not _is_constant(run, tensor, name):
        if name in _AS_PYTHON - {"item"}:
            run.refuse(ON_DATA)
        return getattr(run.value_of(tensor), name)
    return plain(tensor, name)


def tensor_operator(
    run: Recording, name: str, plain: Plain, tensor: Any, *args: Any, **kwargs: Any
) -> Any:
    if name not in _AS_PYTHON:
        return getattr(run.value_of(tensor), name)(*map(run.value_of, args))
    if not _is_constant(run, tensor, name):
        run.refuse(ON_DATA)
    return plain(tensor, *args, **kwargs)


def value_operator(run: Recording, name: str, plain: Plain, value: pir.Value, other: Any) -> Any:
    return plain(value, run.value_of(other))


def _is_constant(run: Recording, tensor: Any, name: str) -> bool:
    """Whether Python may have the contents. The trace then holds for these contents only."""
    if name not in _AS_PYTHON or run.weights.has_key(tensor):
        return False
    run.read_by_python.add(run.weights.name_of(tensor))
    return True


def set_attribute(run: Recording, plain: Plain, layer: Any, name: str, value: Any) -> None:
    buffers = vars(layer).get("_buffers", {})
    if not pir.is_value(value):
        plain(layer, name, value)
    elif name not in buffers:
        object.__setattr__(layer, name, value)
    else:
        run.replace_buffer(layer, name, value)


def call_layer(run: Recording, plain: Plain, layer: Any, *args: Any, **kwargs: Any) -> Any:
    if (path := run.paths.get(id(layer))) is None:
        return plain(layer, *args, **kwargs)
    outer = run.enter(path)
    try:
        result = run.results[path] = plain(layer, *args, **kwargs)
    finally:
        run.enter(outer)
    return result


def no_name_struct(run: Recording, plain: Plain, prefix: str) -> Any:
    return contextlib.nullcontext()


def recompute(run: Recording, plain: Plain, function: Any) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        run.recomputed.append((args, result := function(*args, **kwargs)))
        return result

    return call


def apply_py_layer(run: Recording, plain: Plain, cls: type, *args: Any, **kwargs: Any) -> Any:
    return py_layers.apply(run, cls, args, kwargs)


_ALSO = (*_NEW_CONTENTS, "data")
_VALUE, _TENSOR, _LAYER = "paddle.pir.Value", "paddle.Tensor", "paddle.nn.Layer"
_BINARY = r"__(r?(add|sub|mul|\w+div|pow|mod|matmul|and|x?or)|[gl][te]|eq|ne)__"
_OTHERS = "__(neg|abs|invert|.etitem|bool|int|float|index|array|complex)__"
PATCHES = (
    Patch(_VALUE, "shape", shape, "Gives a stand-in for each free size, in place of -1."),
    Patch(_VALUE, "size", size, "Gives a number, as for an eager tensor."),
    Patch(_VALUE, "name", own_name, "Gives a weight's name in the Layer."),
    Patch("paddle paddle.framework", "in_dynamic_mode", in_dynamic_mode, "Tells a model yes."),
    Patch("paddle", "seed", seed, "Refuses, with the line."),
    Patch("builtins", "len", length, "Gives a value's first size."),
    Patch("builtins", "isinstance", is_instance, "Takes a value for a tensor, a size for an int."),
    Patch(_VALUE, "item", item, "Stops the gradient."),
    Patches(_VALUE, "numpy|tolist|__(bool|int|float)__", as_python, "Refuses, with the line."),
    Patch(_VALUE, "register_hook", register_hook, "Refuses, with the line."),
    Patch(_VALUE, "stop_gradient", stop_gradient, "Setting it leaves earlier uses alone."),
    Patches(f"{_VALUE} paddle paddle.nn.functional", "[a-z].*_", in_place, "Works in place."),
    Patch(_VALUE, "__getattr__", eager_only, "Adds `zero_`, `copy_`, `data` and their kin."),
    Patch("paddle", "assign", assign, "Works in place."),
    Patch(_VALUE, "__getitem__", get_item, "Ends a loop over a free axis."),
    Patch(_VALUE, "__setitem__", set_item, "Works in place."),
    Patch("paddle.pir.core", "_convert_into_value", as_value, "Names weights by their keys."),
    Patch(_TENSOR, "__getattribute__", tensor_attribute, "Traces an eager tensor's methods."),
    Patches(_TENSOR, f"{_BINARY}|{_OTHERS}", tensor_operator, "Traces its operators."),
    Patches(_VALUE, _BINARY, value_operator, "Takes an eager tensor on the right."),
    Patch(_LAYER, "__setattr__", set_attribute, "Replaces a buffer as eager code does."),
    Patch(_LAYER, "_dygraph_call_func", call_layer, "Notes each op's sublayer."),
    Patch("paddle.nn.layer.layers", "name_struct", no_name_struct, "Saves quadratic time."),
    Patch("paddle.distributed.auto_parallel.interface", "recompute", recompute, "Notes the call."),
    Patch("paddle.autograd.PyLayer", "apply", apply_py_layer, "Builds a `pylayer` op."),
)
