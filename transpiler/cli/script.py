"""Runs a user's training script as far as its `minimize`, for `dump`, `check` and `plan`."""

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
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

import click

from passes.errors import TranspileError

if TYPE_CHECKING:
    from transpiler.capture import Captured

_PADDLE_NOISE = "No ccache found|Tensor do not have 'place'"
_HOW = (
    "Use `from transpiler import fleet`, and call "
    "fleet.distributed_optimizer(optimizer, strategy).minimize(loss)."
)

blocking_option = click.option(
    "--blocking", is_flag=True, help="Order transfers as for accelerators, where each one blocks."
)


def script_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the parameters `script`, `arguments`, `world_size` and `loss`.

    The other options for saved programs go to `capture` through click's context.
    """
    count = {"type": click.IntRange(min=1), "metavar": "N"}
    optimizers = click.Choice(["SGD", "Momentum", "Adam", "AdamW"], case_sensitive=False)
    decorators = [
        click.argument("script"),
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
    def remember(context: click.Context, _: click.Parameter, value: Any) -> None:
        if value is not None and value is not False:
            context.meta.setdefault(__name__, {})[keyword] = value

    help = f"Saved program: {help}."
    return click.option(flag, expose_value=False, callback=remember, help=help, **settings)


def capture(
    path: str | Path,
    arguments: Sequence[str],
    world_size: int,
    rank: int = 0,
    loss: str | None = None,
) -> Captured:
    """What the script gives to `minimize`, when it runs as this rank of a job with no peers."""
    context = click.get_current_context(silent=True)
    options = context.meta.get(__name__, {}) if context else {}
    is_saved = Path(path).suffix.lower() in (".json", ".pdmodel")
    if not Path(path).is_file():
        raise TranspileError(f"There is no file {path}. Give a training script or a saved program.")
    if world_size < 1:
        raise TranspileError(f"--world-size is {world_size}, but a job has at least 1 rank.")
    if is_saved and arguments:
        raise TranspileError(f"{path} is a saved program, and takes no arguments after `--`.")
    if not is_saved and (options or loss is not None):
        raise TranspileError(
            "--loss, --micro-batches and the like are for a saved program (.json or .pdmodel). "
            "A script has its own settings; give its arguments after `--`."
        )
    warnings.filterwarnings("ignore", _PADDLE_NOISE)
    with stdout_to_stderr():
        from transpiler.capture import Captured
        from transpiler.cli.saved import capture_saved
        from transpiler.cluster import session

        try:
            with session.pretend(rank, world_size):
                session.start()
                if is_saved:
                    return capture_saved(Path(path), loss, options)
                raise _run_script(str(path), arguments)
        except Captured as captured:
            return captured
        finally:
            atexit.register(_give_up_stdout)  # runs before the script's own exit handlers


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


class _PlainTraining(BaseException):
    """Stops a script that is about to train without a pipeline."""


def _run_script(path: str, arguments: Sequence[str]) -> TranspileError:
    """Raises `Captured`, or returns the reason why the script did not get that far."""
    with _as_main(path, arguments), _watching_plain_minimize() as plain_calls:
        try:
            runpy.run_path(path, run_name="__main__")
        except _PlainTraining:
            pass
        except TranspileError as error:
            own = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == path]
            if error.source or not own:
                return error
            return TranspileError(str(error), f"{path}:{own[-1].lineno}")
        except SystemExit as stop:
            if not plain_calls:
                return TranspileError(
                    f"{path} exited before it called minimize, with status {stop.code or 0!r}. "
                    "If it needs arguments, give them after `--`."
                )
        except Exception as error:
            return TranspileError(f"{path} failed before minimize.\n{_traceback(error, path)}")
    if plain_calls:
        return TranspileError(
            f"This is plain Paddle's minimize, which makes no pipeline. {_HOW}", plain_calls[0]
        )
    return TranspileError(f"{path} never calls minimize on a distributed optimizer. {_HOW}")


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


@contextlib.contextmanager
def _watching_plain_minimize() -> Iterator[list[str]]:
    """Lists the lines that call Paddle's own minimize. After one, no program may run."""
    import paddle

    from transpiler.compat import hooks

    hooks.install()  # first, so that undoing the patches below leaves it in place
    calls: list[str] = []
    plain_minimize, plain_run = paddle.optimizer.Optimizer.minimize, paddle.static.Executor.run

    def minimize(*args: Any, **kwargs: Any) -> Any:
        callers = (
            (frame.f_globals.get("__name__", ""), f"{frame.f_code.co_filename}:{line}")
            for frame, line in traceback.walk_stack(sys._getframe(1))
        )
        module, place = next(each for each in callers if not each[0].startswith("paddle."))
        if not module.startswith("transpiler."):
            calls.append(place)
            if paddle.in_dynamic_mode():
                raise _PlainTraining
        return plain_minimize(*args, **kwargs)

    def run(*args: Any, **kwargs: Any) -> Any:
        if calls:
            raise _PlainTraining
        return plain_run(*args, **kwargs)

    with (
        mock.patch.object(paddle.optimizer.Optimizer, "minimize", minimize),
        mock.patch.object(paddle.static.Executor, "run", run),
    ):
        yield calls
