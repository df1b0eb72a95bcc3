"""Real calls of Paddle's public API, taken from the examples in its own docstrings."""

import contextlib
import doctest
import functools
import importlib
import inspect
import io
import warnings
from typing import NamedTuple

import numpy as np
import paddle
from paddle.utils import flatten, map_structure

MODULES = "nn.functional geometric linalg fft signal".split()
# Their examples change the process's settings, or use files, devices or the network.
_SIDE_EFFECTS = (
    "set_device set_default enable_static set_flags set_printoptions save( load( download "
    "distributed paddle.static REQUIRES +SKIP"
).split()


class Call(NamedTuple):
    name: str
    function: object
    arguments: tuple  # (args, kwargs), with an `Operand` for each tensor
    arrays: list

    def __call__(self, tensors):
        args, kwargs = map_structure(
            lambda each: tensors[each.index] if isinstance(each, Operand) else each, self.arguments
        )
        return [each for each in flatten(self.function(*args, **kwargs)) if hasattr(each, "dtype")]


class Operand:
    def __init__(self, index):
        self.index = index


def public_functions():
    for name in paddle.tensor.tensor_method_func:
        if hasattr(paddle, name):
            yield paddle, name
    for path in MODULES:
        module = importlib.import_module(f"paddle.{path}")
        yield from ((module, name) for name in module.__all__)


@functools.cache
def documented_calls():
    paddle.disable_static()
    paddle.seed(0)
    np.random.seed(0)
    return [call for owner, name in public_functions() for call in _calls_of(owner, name)]


def _calls_of(owner, name):
    function, calls = getattr(owner, name), []
    text = inspect.getdoc(function) or ""
    if any(word in text.partition(">>>")[2] for word in _SIDE_EFFECTS):
        return calls

    def record(*args, **kwargs):
        arrays = []

        def operand(each):
            if not isinstance(each, paddle.Tensor):
                return each
            arrays.append(np.array(each.numpy()))
            return Operand(len(arrays) - 1)

        arguments = map_structure(operand, (args, kwargs))
        result = function(*args, **kwargs)
        calls.append(Call(f"{name}#{len(calls)}", function, arguments, arrays))
        return result

    setattr(owner, name, record)
    try:
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            scope = {"paddle": paddle}
            with contextlib.suppress(Exception):  # some examples need a GPU
                for example in doctest.DocTestParser().get_examples(text):
                    exec(example.source, scope)
    finally:
        setattr(owner, name, function)
    return calls


def call(name, function, *arrays):
    operands = tuple(map(Operand, range(len(arrays))))
    return Call(name, function, (operands, {}), [np.asarray(array) for array in arrays])


def built(call):
    """The call's program, or None if Paddle cannot build it in static mode."""
    program = paddle.static.Program()
    with paddle.static.program_guard(program, paddle.static.Program()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        inputs = [paddle.static.data(f"x{n}", a.shape, a.dtype) for n, a in enumerate(call.arrays)]
        try:
            call(inputs)
        except Exception:
            return None
    return program
