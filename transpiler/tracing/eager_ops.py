"""Makes Paddle's values act as eager tensors do while a Layer is traced, or refuse."""

import contextlib
import dis
import functools
import math
import sys
from types import FrameType
from typing import Any, NoReturn

import numpy as np
import paddle

from passes import progress
from transpiler.bindings import autodiff, eager, pir
from transpiler.bindings.patching import BuiltIns, Patch, Patches, Plain
from transpiler.frontend.eager_regions import note_on
from transpiler.tracing import folding, nests, py_layers, routing, scalars
from transpiler.tracing.callers import is_users, users_line
from transpiler.tracing.recording import CONVERSIONS, Recording
from transpiler.tracing.sizes import Number
from transpiler.tracing.untraceable import START

_Value = paddle.pir.Value
# Paddle's own functions that compute with x.shape[0], which is -1 in a static graph.
_COMPUTE_WITH_SIZES = (
    "kl_div",
    "rnnt_loss",
    "_feature_alpha_dropout_impl",
    "put_along_axis",
    "infer_broadcast_shape",
)
_LONGEST_LOOP = 1000  # of subscripts that may be waiting for an IndexError
_MAKE_TENSORS = ("detach", "clone", "contiguous")  # these crash in static mode
_FLAGS = {"stop_gradient": True, "trainable": False, "requires_grad": False}  # and what stops
# The in-place ops that are not their namesake followed by an assignment.
_NEW_CONTENTS = {
    "zero_": paddle.zeros_like,
    "fill_": lambda x, value: paddle.full_like(x, value),
    "copy_": lambda x, other, blocking=True: paddle.assign(other).astype(x.dtype),
    "set_value": lambda x, value: paddle.assign(value).detach(),
    "detach_": lambda x: x.detach(),
    "uniform_": lambda x, min=-1.0, max=1.0: paddle.uniform(paddle.shape(x), x.dtype, min, max),
    "normal_": lambda x, mean=0.0, std=1.0: paddle.randn(paddle.shape(x), x.dtype) * std + mean,
    "exponential_": lambda x, lam=1.0: -paddle.log1p(-paddle.rand(paddle.shape(x), x.dtype)) / lam,
    "bernoulli_": lambda x, p=0.5: paddle.bernoulli(paddle.full_like(x, p)),
}


def _for_user() -> bool:
    """Whether the user's code called the handler that asks."""
    return is_users(sys._getframe(3))


def shape(run: Recording, plain: Plain, value: pir.Value) -> Any:
    caller = sys._getframe(2)
    computes = caller.f_code.co_name in _COMPUTE_WITH_SIZES
    if is_users(caller) or computes or _draws_from_distribution(caller):
        return run.shape_of(value, plain(value))
    return plain(value)


def _draws_from_distribution(caller: FrameType) -> bool:
    return caller.f_globals.get("__name__", "").startswith("paddle.distribution.")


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
    cause = "A pipeline seeds each random op itself, so this would not"
    run.refuse(cause, "Seed before parallelize.", since=START)


def length(run: Recording, plain: Plain, thing: Any) -> Any:
    if type(thing) is _Value and _for_user():
        return run.shape_of(thing, thing.shape)[0]
    return plain(thing)


def is_instance(run: Recording, plain: Plain, thing: Any, kind: Any) -> bool:
    if type(thing) is _Value and _for_user():
        tensor = run.tensor_behind(thing)
        return plain(thing, kind) or issubclass(
            paddle.Tensor if tensor is None else type(tensor), kind
        )
    if plain(thing, Number) and _for_user():
        return issubclass(thing.python_type, kind)
    return bool(plain(thing, kind))


def is_tensor(run: Recording, plain: Plain, *args: Any, **kwargs: Any) -> bool:
    is_number = isinstance((*args, *kwargs.values())[0], Number) and _for_user()
    return not is_number and plain(*args, **kwargs)


def is_scalar(run: Recording, plain: Plain, element: Any) -> bool:
    return (isinstance(element, Number) and _for_user()) or plain(element)


def item(run: Recording, plain: Plain, value: pir.Value, *index: int) -> Any:
    element = plain(value, *index)
    if run.answer and _for_user():
        return run.answer(element, "item")
    return Number(element.detach().reshape([]), run) if _for_user() else element


def as_python(run: Recording, name: str, plain: Plain, value: pir.Value, *args: Any) -> Any:
    return run.read(value, name) if _for_user() else plain(value, *args)


def as_index(run: Recording, plain: Plain, value: pir.Value) -> int:
    if not _for_user():
        raise TypeError("A Value cannot be interpreted as an integer.")
    return int(run.read(value, "__index__"))


def register_hook(run: Recording, plain: Plain, value: pir.Value, hook: Any) -> NoReturn:
    """The region must hold all uses of the value."""
    made = value.get_defining_op().id()
    run.refuse(
        "A graph would not call this gradient hook",
        "Pass the tensor through a PyLayer whose backward does the same.",
        since=made,
        until=None if value.use_empty() else made,
    )


def set_on_tensor(run: Recording, plain: Plain, tensor: Any, name: str, new: Any) -> None:
    is_followed = name in ("data", *_FLAGS) and (not pir.is_value(tensor) or _for_user())
    if not is_followed:
        plain(tensor, name, new)
    elif name in _FLAGS:
        run.stop_gradient(run.value_of(tensor), bool(new) == _FLAGS[name])
    elif run.state_behind(value := run.value_of(tensor)) is not None and not value.stop_gradient:
        run.forbid("This gives a parameter other memory. Use set_value, or a local variable.")
    else:
        with paddle.no_grad():
            run.overwrite(value, paddle.assign(run.value_of(new)))


def in_place(run: Recording, name: str, plain: Plain, /, *args: Any, **kwargs: Any) -> Any:
    if name == "requires_grad_":
        learns = (*args[1:], *kwargs.values(), True)[0]
        run.stop_gradient(args[0], not learns)
        return args[0]
    owners = (paddle, paddle.nn.functional, _Value)
    twins = (getattr(owner, name[:-1], None) for owner in owners)
    compute = _NEW_CONTENTS.get(name) or next(filter(callable, twins), None)
    position = int(name == "where_")
    if compute is None or len(args) <= position or name == "log_normal_":
        run.refuse(f"`{name}` cannot be traced here", "Use an op that returns a new tensor.")
    args = tuple(map(run.value_of, args))
    return run.overwrite(args[position], compute(*args, **kwargs))


def eager_only(run: Recording, plain: Plain, value: pir.Value, name: str) -> Any:
    if name in _NEW_CONTENTS:
        return functools.partial(in_place, run, name, plain, value)
    if name == "data":
        return value.detach()
    if name == "__array_priority__":  # so NumPy leaves `array * value` to the value
        return 100.0
    if (name[0] != "_" or name == "__array__") and not isinstance(value, Number) and _for_user():
        if name == "__array__":
            array = run.read(value, name)
            return lambda dtype=None, copy=None: np.asarray(array, dtype)
        # `hasattr` must not answer otherwise than in eager mode.
        if name in (own := getattr(run.tensor_behind(value), "__dict__", {})):
            return own[name]
        if hasattr(paddle.Tensor, name):
            run.refuse(f"A traced tensor has no `{name}`", "Write this with other ops.")
    return object.__getattribute__(value, name)


def assign(run: Recording, plain: Plain, x: Any, output: Any = None) -> Any:
    if output is None:
        return scalars.constant(plain, x)
    if not _for_user():
        return plain(x, output)
    return run.overwrite(run.value_of(output), plain(x))


def to_tensor(run: Recording, plain: Plain, data: Any, dtype: Any = None, *args: Any) -> Any:
    """Paddle would return a value itself, and set its `stop_gradient`."""
    if isinstance(data, Number) and data.python_type is float:
        dtype = dtype or paddle.get_default_dtype()
    if pir.is_value(data := run.value_of(data)):
        return plain(paddle.assign(data.detach()), dtype, *args)
    if all(isinstance(each, int | float | np.generic) for each in nests.leaves(data).values()):
        array = np.array(data)
        if dtype or array.dtype == np.int64:  # Paddle would go through the default dtype
            data = array
    if dtype and "float" in str(dtype):
        return plain(data, dtype, *args)
    return scalars.constant(lambda each: plain(each, dtype, *args), data)


def with_out(run: Recording, name: str, plain: Plain, /, *args: Any, **kwargs: Any) -> Any:
    """Paddle's static builders ignore `out=`."""
    if (out := kwargs.pop("out", None)) is None:
        return plain(*args, **kwargs)
    found = plain(*args, **kwargs)
    if not all(each.stop_gradient for each in nests.values_in([found])):
        run.refuse(
            "In eager mode, whether a gradient passes through `out=` depends on how that tensor "
            "was made",
            "Use the op's result, and leave `out=` out.",
        )
    targets = [run.value_of(each) for each in nests.leaves([out]).values()]
    return nests.with_values(found, map(run.overwrite, targets, nests.values_in([found])))


def view(run: Recording, plain: Plain, x: Any, *args: Any, **kwargs: Any) -> Any:
    first, *more = (*args, *kwargs.values())
    if isinstance(first, list | tuple | int | _Value):
        sizes = first if isinstance(first, list | tuple) else [first, *more]
        return paddle.reshape(run.value_of(x), sizes)
    return plain(x, *args, **kwargs)


def view_as(run: Recording, plain: Plain, x: Any, other: Any) -> Any:
    other = run.value_of(other)
    return paddle.reshape(run.value_of(x), run.shape_of(other, other.shape))


def gradients(run: Recording, plain: Plain, *args: Any, **kwargs: Any) -> Any:
    """`paddle.grad` calls this, and drops its own `create_graph`."""
    run.gradients_at = run.gradients_at or users_line()
    if any(map(note_on, run.block.ops)):
        run.refuse(
            "A gradient in the forward pass cannot pass through a region", since=START, until=START
        )
    found, caller = plain(*args, **kwargs), sys._getframe(2)
    if is_users(caller) or caller.f_locals.get("create_graph", True):
        return found
    return [each if each is None else each.detach() for each in found]


def auto_cast(run: Recording, plain: Plain, enable: bool = True, *args: Any, **kwargs: Any) -> Any:
    return plain(enable and paddle.get_device() != "cpu", *args, **kwargs)


def initialise(run: Recording, plain: Plain, initialiser: Any, target: Any, *args: Any) -> Any:
    if isinstance(target, _Value | paddle.Tensor):
        run.refuse("An initialiser has no effect on a traced tensor", "Use set_value.")
    return plain(initialiser, target, *args)


def get_item(run: Recording, plain: Plain, value: pir.Value, index: Any) -> Any:
    """Python iterates by asking for items 0, 1, ... until one fails, which here none would."""
    if type(index) is int and value.is_dense_tensor_type() and value.shape[:1] == [-1]:
        caller = sys._getframe(2)
        is_subscript = dis.opname[caller.f_code.co_code[caller.f_lasti]].startswith("BINARY_")
        if not is_subscript and (expert := routing.item_of(run, value, index)) is not None:
            return expert
        place = pir.identity(value), caller.f_code, caller.f_lasti
        if run.indexed.get(place) == index - 1 and (not is_subscript or index > _LONGEST_LOOP):
            run.refuse(
                "This loops over an axis whose size is free, or depends on the data",
                "Use ops on the whole tensor, or loop over a fixed range and mask.",
            )
        run.indexed[place] = index
    return plain(value, routing.plain_index(run, index))


def set_item(run: Recording, plain: Plain, value: pir.Value, index: Any, new: Any) -> None:
    if isinstance(new, int | float | np.number):  # the op for numbers has a wrong gradient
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
        if name in CONVERSIONS.keys() - {"item"}:
            return lambda *_, **__: run.read(run.value_of(tensor), name)
        return getattr(run.value_of(tensor), name)
    return plain(tensor, name)


def tensor_operator(
    run: Recording, name: str, plain: Plain, tensor: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if name not in CONVERSIONS:
        return getattr(run.value_of(tensor), name)(*map(run.value_of, args))
    if not _is_constant(run, tensor, name):
        return run.read(run.value_of(tensor), name)
    return plain(tensor, *args, **kwargs)


def value_operator(run: Recording, name: str, plain: Plain, value: pir.Value, other: Any) -> Any:
    if isinstance(other, np.integer | np.floating):
        other = other.item()
    if isinstance(other, int | float):
        return scalars.operate(run, name, plain, value, other)
    if isinstance(other, complex):
        is_double = value.dtype in (paddle.float64, paddle.complex128)
        other = np.array(other, "complex128" if is_double else "complex64")
    if isinstance(other, np.ndarray):
        other = paddle.assign(other)
    elif isinstance(other, str | list | tuple | dict):  # Paddle would crash
        return NotImplemented
    return plain(value, run.value_of(other))


def _is_constant(run: Recording, tensor: Any, name: str) -> bool:
    """Whether Python may have the contents. The trace then holds for these contents only."""
    if name not in CONVERSIONS or run.weights.has_key(tensor) or run.answer:
        return False
    run.read_by_python[run.weights.name_of(tensor)] = users_line()
    return True


def set_attribute(run: Recording, plain: Plain, layer: Any, name: str, value: Any) -> None:
    buffers = vars(layer).get("_buffers", {})
    if not pir.is_value(value):
        plain(layer, name, value)
    elif name not in buffers:
        object.__setattr__(layer, name, value)
    else:
        run.replace_buffer(layer, name, value)


def register_buffer(
    run: Recording, plain: Plain, layer: Any, name: str, tensor: Any, persistable: bool = True
) -> None:
    if pir.is_value(tensor):
        setattr(layer, name, tensor)
    else:
        plain(layer, name, tensor, persistable)


def call_layer(run: Recording, plain: Plain, layer: Any, *args: Any, **kwargs: Any) -> Any:
    # Paddle's own would set `_built` in every Layer, and the search for regions would watch each.
    call = layer.forward if eager.calls_only_forward(layer) else functools.partial(plain, layer)
    if (path := run.paths.get(id(layer))) is None:
        return call(*args, **kwargs)
    progress.at(path)
    with run.within(path):
        result = call(*args, **kwargs)
    if not run.answer:
        run.results[path] = result
    return result


def no_name_struct(run: Recording, plain: Plain, prefix: str) -> Any:
    return contextlib.nullcontext()


def recompute(run: Recording, plain: Plain, function: Any) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        outer, run.is_recomputing = run.is_recomputing, True
        try:
            run.recomputed.append((args, result := function(*args, **kwargs)))
        finally:
            run.is_recomputing = outer
        return result

    return call


def apply_py_layer(run: Recording, plain: Plain, cls: type, *args: Any, **kwargs: Any) -> Any:
    return py_layers.apply(run, cls, args, kwargs)


_ALSO = (*_NEW_CONTENTS, "data")
_VALUE, _TENSOR, _LAYER = "paddle.pir.Value", "paddle.Tensor", "paddle.nn.Layer"
_WITH_BUILDERS = "paddle._C_ops paddle paddle.linalg paddle.nn.functional"
_BINARY = r"__(r?(add|sub|mul|\w+div|pow|mod|matmul|and|x?or)|[gl][te]|eq|ne)__"
_OTHERS = "__(neg|abs|invert|.etitem|bool|int|float|index|array|complex)__"
PATCHES = (
    Patch(_VALUE, "shape", shape, "Gives a stand-in for each free size, in place of -1."),
    Patch(_VALUE, "size", size, "Gives a number, as for an eager tensor."),
    Patch(_VALUE, "name", own_name, "Gives a weight's name in the Layer."),
    Patch("paddle paddle.framework", "in_dynamic_mode", in_dynamic_mode, "Tells a model yes."),
    Patch("paddle", "seed", seed, "Makes an eager region."),
    Patch("builtins", "len", length, "Gives a value's first size."),
    Patch("builtins", "isinstance", is_instance, "Takes a value for a tensor, a size for an int."),
    Patch("paddle", "is_tensor", is_tensor, "Says no for a size."),
    Patch("numpy", "isscalar", is_scalar, "Says yes for a size."),
    Patch(_VALUE, "item", item, "Stops the gradient."),
    Patches(
        _VALUE,
        "numpy|tolist|__(bool|int|float)__",
        as_python,
        "Gives what the batch alone decides.",
    ),
    Patch(_VALUE, "__index__", as_index, "Does the same."),
    Patch(_VALUE, "register_hook", register_hook, "Makes an eager region."),
    Patch(_VALUE, "__setattr__", set_on_tensor, "`stop_gradient` leaves earlier uses alone."),
    Patch(_TENSOR, "__setattr__", set_on_tensor, "Freezes a weight for its later uses."),
    Patches(f"{_VALUE} paddle paddle.nn.functional", "[a-z].*_", in_place, "Works in place."),
    Patch(_VALUE, "__getattr__", eager_only, "Adds `zero_`, `copy_`, `data` and their kin."),
    Patch("paddle", "assign", assign, "Works in place."),
    Patch("paddle.tensor.creation", "_to_tensor_static", to_tensor, "Copies a value."),
    Patch(f"{_VALUE} paddle", "view", view, "Reshapes."),
    Patch(f"{_VALUE} paddle", "view_as", view_as, "Reshapes."),
    Patch("paddle.base.core", "call_vjp", autodiff.whole_vjp, "Mends a second derivative."),
    Patch("paddle.static", "gradients", gradients, "Heeds `create_graph`."),
    Patch("paddle.amp.auto_cast:", "amp_guard", auto_cast, "Has no effect on the CPU."),
    Patch("paddle.nn.initializer.Initializer", "__call__", initialise, "Makes an eager region."),
    Patch(_VALUE, "__getitem__", get_item, "Makes a region of a loop over a free size."),
    Patch(_VALUE, "__setitem__", set_item, "Works in place."),
    Patch("paddle.pir.core", "_convert_into_value", as_value, "Names weights by their keys."),
    Patch(_TENSOR, "__getattribute__", tensor_attribute, "Traces an eager tensor's methods."),
    Patches(_TENSOR, f"{_BINARY}|{_OTHERS}", tensor_operator, "Traces its operators."),
    Patches(_VALUE, _BINARY, value_operator, "Takes an eager tensor or an array."),
    *scalars.PATCHES,
    *folding.PATCHES,
    BuiltIns(_WITH_BUILDERS, "[a-z].*[^_]", with_out, "Writes to `out=`."),
    Patch(_LAYER, "__setattr__", set_attribute, "Replaces a buffer as eager code does."),
    Patch(_LAYER, "register_buffer", register_buffer, "Does the same."),
    Patch(_LAYER, "_dygraph_call_func", call_layer, "Notes each op's sublayer."),
    Patch("paddle.nn.layer.layers", "name_struct", no_name_struct, "Saves quadratic time."),
    Patch("paddle.distributed.auto_parallel.interface", "recompute", recompute, "Notes the call."),
    Patch("paddle.autograd.PyLayer", "apply", apply_py_layer, "Builds a `pylayer` op."),
)
