"""Idioms of fleet scripts that fail under PIR: some work again, the others name their replacement.

Each hook acts only where Paddle would raise, and a refusal is still of the kind that Paddle raises.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any

import paddle
from paddle.base import reader

from passes.errors import TranspileError
from transpiler.runtime.evaluation import Evaluation
from transpiler.runtime.pipeline import Pipeline
from transpiler.runtime.startup import Startup

_FEED_BATCHES = "`for batch in loader: executor.run(main, feed=batch)`"


class MissingAttribute(TranspileError, AttributeError):
    """A refusal that `hasattr`, and `getattr` with a default, take for an absent attribute."""


class RefusedArgument(TranspileError, TypeError):
    """A refusal where Paddle raises a TypeError."""


def install() -> None:
    paddle.pir.Program.__getattr__ = _explain_missing_attribute
    _accept_compiled_programs()
    _hook_generator_loaders()
    _refuse_datasets("train_from_dataset")
    _refuse_datasets("infer_from_dataset")


def unwrapped(program: Any) -> Any:
    """The program that `Executor.run` and its kin mean by this argument."""
    if isinstance(program, paddle.static.CompiledProgram):
        return vars(program).get("_program")
    return paddle.static.default_main_program() if program is None else program


def _is_transpiled(program: Any) -> bool:
    return bool(Pipeline.find(program) or Startup.find(program)) or isinstance(program, Evaluation)


def _explain_missing_attribute(program: Any, name: str) -> Any:
    if name == "_pipeline_opt" and _is_transpiled(program):
        raise MissingAttribute(
            "PIR programs have no `_pipeline_opt`. Give the startup and main programs themselves "
            "to executor.run. transpiler.layout(main) has this rank's stages, and "
            "`transpiler dump` prints the sections."
        )
    return object.__getattribute__(program, name)  # raises Python's own error


def _accept_compiled_programs() -> None:
    """Paddle's CompiledProgram rejects every PIR program. A pipeline is compiled already."""
    plain = paddle.static.CompiledProgram.__init__

    @functools.wraps(plain)
    def init(compiled: Any, program_or_graph: Any, build_strategy: Any = None) -> None:
        if _is_transpiled(program_or_graph):
            vars(compiled)["_program"] = program_or_graph
        else:
            plain(compiled, program_or_graph, build_strategy)

    paddle.static.CompiledProgram.__init__ = init


def _hook_generator_loaders() -> None:
    plain = reader.DataLoader.from_generator

    @functools.wraps(plain)
    def from_generator(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(plain).bind(*args, **kwargs).arguments
        if paddle.framework.in_pir_mode() and not given.get("iterable", True):
            raise RefusedArgument(
                "PIR has no non-iterable loaders. Pass iterable=True, drop loader.start() and "
                f"loader.reset(), and loop with {_FEED_BATCHES}."
            )
        return plain(*args, **kwargs)

    # Scripts for Paddle 2 look for it in paddle.io.
    for loader in (reader.DataLoader, paddle.io.DataLoader):
        loader.from_generator = staticmethod(from_generator)


def _refuse_datasets(name: str) -> None:
    plain = getattr(paddle.static.Executor, name)

    @functools.wraps(plain)
    def from_dataset(executor: Any, program: Any = None, *args: Any, **kwargs: Any) -> Any:
        if _is_transpiled(unwrapped(program)):
            raise TranspileError(
                f"{name} does not work under PIR. Make a paddle.io.DataLoader, and loop with "
                f"{_FEED_BATCHES}."
            )
        return plain(executor, program, *args, **kwargs)

    setattr(paddle.static.Executor, name, from_dataset)
