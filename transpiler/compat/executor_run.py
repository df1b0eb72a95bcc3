"""Routes `Executor.run` to the pipeline for transpiled programs, and leaves all others alone."""

import inspect
from collections.abc import Iterator
from typing import Any

import paddle

from transpiler.bindings import tensors
from transpiler.bindings.patching import Plain
from transpiler.cluster import session
from transpiler.compat import clones, idioms
from transpiler.devices import accelerator
from transpiler.devices.places import check_executor_place
from transpiler.runtime.evaluation import Evaluation
from transpiler.runtime.pipeline import Pipeline
from transpiler.runtime.startup import Startup
from transpiler.runtime.step import train

# Those of `Executor.run`, after the executor and the program.
_PARAMETERS = list(inspect.signature(paddle.static.Executor.run).parameters)[2:]


def run(plain: Plain, executor: Any, program: Any = None, *args: Any, **kwargs: Any) -> Any:
    target, given = idioms.unwrapped(program), {**dict(zip(_PARAMETERS, args)), **kwargs}
    pipeline, startup = Pipeline.find(target), Startup.find(target)
    if not (pipeline or startup or isinstance(target, Evaluation)):
        clones.check_has_weights(target, given.get("scope"))
        return plain(executor, program, *args, **kwargs)

    scope = given.get("scope") or paddle.static.global_scope()
    if startup:
        session.start()  # selects the device, which an executor made earlier does not know
        check_executor_place(executor.place)
        own = paddle.static.Executor(accelerator().place)
        startup.run(target, scope, lambda: plain(own, target, scope=scope))
        return []
    feed, fetch_list = given.get("feed"), list(_flattened(given.get("fetch_list")))
    if pipeline:
        arrays = train(pipeline, feed, fetch_list, scope, target)
    else:
        arrays = target._run(feed, fetch_list)
    if given.get("return_numpy", True):
        return arrays
    return [None if a is None else tensors.from_array(a, paddle.CPUPlace()) for a in arrays]


def _flattened(values: Any) -> Iterator[Any]:
    if isinstance(values, list | tuple):
        for value in values:
            yield from _flattened(value)
    elif values is not None:
        yield values
