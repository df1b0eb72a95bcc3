"""Runs a script up to its `minimize` or `parallelize`, for `dump`, `check` and `plan`."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import runpy
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from passes.errors import TranspileError
from passes.hardware import BUILT_IN, read_hardware
from passes.mesh import MOST_RANKS

if TYPE_CHECKING:
    from transpiler.cluster.session import Session
    from transpiler.frontend.program import ImportedProgram
    from transpiler.parallelizing import LayerJob

_PADDLE_NOISE = "No ccache found|Tensor do not have 'place'"
_HOW = (
    "Call transpiler.parallelize(model, optimizer, example), or use `from transpiler import "
    "fleet` and fleet.distributed_optimizer(optimizer, strategy).minimize(loss)."
)


def device_options(command: Callable[..., None]) -> Callable[..., None]:
    blocking = "Compile for an accelerator on which each transfer blocks, as on an XPU."
    hardware = f"What to plan for: {', '.join(BUILT_IN)} or a JSON file of rates."
    command = click.option("--blocking", is_flag=True, help=blocking)(command)
    return click.option("--hardware", metavar="NAME", help=hardware)(command)


def format_option(*others: str) -> Any:
    formats = click.Choice(["text", "json", *others])
    return click.option("--format", "output", type=formats, default="text")


def options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the keywords of `import_script`, but for the device's and `rank`."""
    count = {"type": click.IntRange(min=1), "metavar": "N"}
    optimizers = click.Choice(["SGD", "Momentum", "Adam", "AdamW"], case_sensitive=False)
    decorators = [
        click.argument("path", metavar="SCRIPT"),
        click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[-- ARGS]"),
        click.option(
            "--world-size", type=int, required=True, metavar="N", help="Ranks in the whole job."
        ),
        click.option("--loss", metavar="NAME", help="Saved program: its loss."),
        _saved_option("--micro-batches", "accumulate_steps", "micro-batches in a step", **count),
        _saved_option("--micro-batch-size", "micro_batch_size", "rows in each", **count),
        _saved_option("--schedule", "schedule_mode", "the schedule", metavar="MODE"),
        _saved_option("--pipeline-degree", "pipeline_degree", "ranks in a pipeline", **count),
        _saved_option("--chunks", "chunks", "stages on each rank", **count),
        _saved_option("--recompute", "recompute", "recompute activations", is_flag=True),
        _saved_option("--optimizer", "optimizer", "AdamW by default", type=optimizers),
    ]
    for decorate in reversed(decorators):
        command = decorate(command)
    return command


def _saved_option(flag: str, keyword: str, help: str, **settings: Any) -> Any:
    return click.option(flag, keyword, help=f"Saved program: {help}.", **settings)


def import_script(
    world_size: int,
    path: str,
    arguments: Sequence[str],
    blocking: bool,
    hardware: str | None = None,
    rank: int = 0,
    **rest: Any,
) -> ImportedProgram:
    """What the script gives to `minimize`, when it runs as this rank of a job with no peers.

    The `rest` are for a saved program.
    """
    given = {name: value for name, value in rest.items() if value not in (None, False)}
    is_saved = _is_saved(path)
    if not Path(path).is_file():
        raise TranspileError(f"There is no file {path}. Give a training script or a saved program.")
    if not 1 <= world_size <= MOST_RANKS:
        raise TranspileError(
            f"--world-size is {world_size}, but a job has at least 1 rank, and at most "
            f"{MOST_RANKS:,}."
        )
    if is_saved and arguments:
        raise TranspileError(f"{path} is a saved program, and takes no arguments after `--`.")
    if not is_saved and given:
        raise TranspileError(
            "--loss, --micro-batches and the like are for a saved program (.json or .pdmodel). "
            "A script has its own settings; give its arguments after `--`."
        )
    rates = None if hardware is None else read_hardware("--hardware", hardware)
    warnings.filterwarnings("ignore", _PADDLE_NOISE)
    with stdout_to_stderr():
        from transpiler.cli.saved import import_saved
        from transpiler.cluster import session

        try:
            with session.pretend(rank, world_size) as job:
                job.connect()
                if is_saved:
                    imported = import_saved(Path(path), **given)
                else:
                    imported = _run_to_minimize(path, arguments, job)
        finally:
            atexit.register(_give_up_stdout)  # runs before the script's own exit handlers
    settings = replace(imported.settings, hardware=rates or imported.settings.hardware)
    settings = settings.on_device(not (blocking or settings.rates.is_accelerator), blocking)
    return replace(imported, settings=settings)


def _is_saved(path: str) -> bool:
    return Path(path).suffix.lower() in (".json", ".pdmodel")


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keeps stdout for our own result: Python, C++ and child processes all write to stderr."""
    _flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        _flush()
        os.dup2(original, 1)
        os.close(original)


def _give_up_stdout() -> None:
    _flush()
    os.dup2(2, 1)


def _flush() -> None:
    for stream in filter(None, (sys.stdout, sys.__stdout__)):
        with contextlib.suppress(OSError, ValueError):  # closed, or a broken pipe
            stream.flush()
    ctypes.CDLL(None).fflush(None)


class Reached(BaseException):
    """Ends a script or a compilation early, with the wanted program as its argument.

    Not an Exception, so that it passes through the script's own handlers.
    """


def layer_job_of(path: str, arguments: Sequence[str], world_size: int) -> LayerJob:
    """What the script gives to `parallelize`, in a new run of it."""
    import paddle

    from transpiler.cluster import session
    from transpiler.parallelizing import LayerJob

    def stop(given: LayerJob) -> None:
        raise Reached(given)

    paddle.disable_static()
    with session.pretend(0, world_size) as job, paddle.utils.unique_name.guard():
        job.on_parallelize = stop
        job.connect()
        found = _run_to_minimize(path, arguments, job) if not _is_saved(path) else None
    paddle.disable_static()
    if not isinstance(found, LayerJob):
        raise TranspileError(
            "--run trains the example that a script gives to parallelize, and a static graph has "
            "none. Leave --run out."
        )
    return found


def _run_to_minimize(path: str, arguments: Sequence[str], job: Session) -> Any:
    import paddle

    from transpiler.bindings.patching import applied
    from transpiler.compat import patches
    from transpiler.compat.plain_training import PlainTraining

    def stop(imported: ImportedProgram) -> None:
        raise Reached(imported)

    plain_calls: list[str] = []
    job.on_minimize = stop
    patches.install()  # first, so that undoing the others leaves these in place
    with _as_main(path, arguments), applied(patches.UNDER_THE_CLI, plain_calls):
        try:
            runpy.run_path(path, run_name="__main__")
        except Reached as reached:
            paddle.enable_static()  # for lowering, after a script of eager Layers
            return reached.args[0]
        except PlainTraining:
            pass
        except TranspileError as error:
            own = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == path]
            if error.source or not own:
                raise
            raise TranspileError(str(error), f"{path}:{own[-1].lineno}") from None
        except SystemExit as exit:
            if not plain_calls:
                raise TranspileError(
                    f"{path} exited before it called minimize, with status {exit.code or 0!r}. "
                    "If it needs arguments, give them after `--`."
                ) from None
        except Exception as error:
            shown = _traceback(error, path)
            raise TranspileError(f"{path} failed before minimize.\n{shown}") from None
    if plain_calls:
        raise TranspileError(
            f"This is plain Paddle's minimize, which makes no pipeline. {_HOW}", plain_calls[0]
        )
    raise TranspileError(
        f"{path} never calls minimize on a distributed optimizer, or parallelize. {_HOW}"
    )


def _traceback(error: Exception, path: str) -> str:
    """As Python would show it, without the frames that lead to the script."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename != path:
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


@contextlib.contextmanager
def _as_main(path: str, arguments: Sequence[str]) -> Iterator[None]:
    before, folder = sys.argv, os.getcwd()
    sys.argv = [path, *arguments]
    sys.path.insert(0, str(Path(path).resolve().parent))  # stays, for the script's own passes
    try:
        yield
    finally:
        sys.argv = before
        os.chdir(folder)
