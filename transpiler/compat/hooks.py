"""Routes `Executor.run` to the pipeline for transpiled programs, and leaves all others alone."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import paddle

from transpiler.bindings import guards, tensors
from transpiler.compat import clones, idioms, paddle_calls
from transpiler.devices.places import check_executor_place
from transpiler.runtime.evaluation import Evaluation
from transpiler.runtime.pipeline import Pipeline
from transpiler.runtime.startup import Startup


@functools.cache
def install() -> None:
    guards.install()
    idioms.install()
    clones.install()
    paddle_calls.install()
    plain_run = paddle.static.Executor.run
    names = list(inspect.signature(plain_run).parameters)[2:]

    @functools.wraps(plain_run)
    def run(executor: Any, program: Any = None, *args: Any, **kwargs: Any) -> Any:
        target, given = idioms.unwrapped(program), {**dict(zip(names, args)), **kwargs}
        pipeline, startup = Pipeline.find(target), Startup.find(target)
        if not (pipeline or startup or isinstance(target, Evaluation)):
            clones.check_has_weights(target, given.get("scope"))
            return plain_run(executor, program, *args, **kwargs)

        scope = given.get("scope") or paddle.static.global_scope()
        if startup:
            check_executor_place(executor.place)
            startup.run(target, scope, lambda: plain_run(executor, target, scope=scope))
            return []
        feed, fetch_list = given.get("feed"), list(_flattened(given.get("fetch_list")))
        if pipeline:
            arrays = pipeline.train(feed, fetch_list, scope, target)
        else:
            arrays = target._run(feed, fetch_list)
        if given.get("return_numpy", True):
            return arrays
        return [None if a is None else tensors.from_array(a, paddle.CPUPlace()) for a in arrays]

    paddle.static.Executor.run = run


def _flattened(values: Any) -> Iterator[Any]:
    if isinstance(values, list | tuple):
        for value in values:
            yield from _flattened(value)
    elif values is not None:
        yield values
