"""Idioms of fleet scripts that fail under PIR: some work again, the others name their replacement.

Each patch acts only where Paddle would raise, and a refusal is of the kind that Paddle raises.
"""

import inspect
from typing import Any

import paddle

from passes.errors import TranspileError
from transpiler.bindings.patching import Plain
from transpiler.runtime.evaluation import Evaluation
from transpiler.runtime.pipeline import Pipeline
from transpiler.runtime.startup import Startup

_FEED_BATCHES = "`for batch in loader: executor.run(main, feed=batch)`"


class MissingAttribute(TranspileError, AttributeError):
    """A refusal that `hasattr`, and `getattr` with a default, take for an absent attribute."""


class RefusedArgument(TranspileError, TypeError):
    """A refusal where Paddle raises a TypeError."""


def unwrapped(program: Any) -> Any:
    """The program that `Executor.run` and its kin mean by this argument."""
    if isinstance(program, paddle.static.CompiledProgram):
        return vars(program).get("_program")
    return paddle.static.default_main_program() if program is None else program


def _is_transpiled(program: Any) -> bool:
    return bool(Pipeline.find(program) or Startup.find(program)) or isinstance(program, Evaluation)


def missing_attribute(plain: None, program: Any, name: str) -> Any:
    if name == "_pipeline_opt" and _is_transpiled(program):
        raise MissingAttribute(
            "PIR programs have no `_pipeline_opt`. Give the startup and main programs themselves "
            "to executor.run. transpiler.layout(main) has this rank's stages, and "
            "`transpiler dump` prints the sections."
        )
    if name == "_is_distributed" and _is_transpiled(program):
        raise MissingAttribute(
            "save_persistables and load_persistables do not work under PIR. On every rank, call "
            "transpiler.save_checkpoint(directory, main) and load_checkpoint."
        )
    return object.__getattribute__(program, name)  # raises Python's own error


def compiled_program(
    plain: Plain, compiled: Any, program_or_graph: Any, build_strategy: Any = None
) -> None:
    if _is_transpiled(program_or_graph):
        vars(compiled)["_program"] = program_or_graph
    else:
        plain(compiled, program_or_graph, build_strategy)


def from_generator(plain: Plain, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(plain).bind(*args, **kwargs).arguments
    if paddle.framework.in_pir_mode() and not given.get("iterable", True):
        raise RefusedArgument(
            "PIR has no non-iterable loaders. Pass iterable=True, drop loader.start() and "
            f"loader.reset(), and loop with {_FEED_BATCHES}."
        )
    return plain(*args, **kwargs)


def from_dataset(
    plain: Plain, executor: Any, program: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if _is_transpiled(unwrapped(program)):
        raise TranspileError(
            f"{plain.__name__} does not work under PIR. Make a paddle.io.DataLoader, and loop "
            f"with {_FEED_BATCHES}."
        )
    return plain(executor, program, *args, **kwargs)
