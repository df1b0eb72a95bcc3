"""`transpiler check`: verifies a job of any size, in one process."""

import contextlib
import json
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import click

from passes.compile import compile_job
from passes.errors import TranspileWarning
from passes.layout import resolve_mesh
from passes.mesh import WITHIN_REPLICA
from transpiler.cli import script

_TEXT = """\
Verified {ranks:,} ranks: {replicas:,} x a pipeline of {pipeline_degree:,}{split}.
  stages         {stages:>11,}
  micro-batches  {micro_batches:>11,}  under {schedule}
  ops            {ops:>11,}  in one pipeline; none reads a value too early or too late
  transfers      {transfers:>11,}  in a step; each meets its receive, even if all of them block
  collectives    {collectives:>11,}  at startup and in a step; the members of each ring agree
  updates        {updates:>11,}  of parameters; each gets the original program's gradient"""
_ALIKE = "Two steps on the example give the results, gradients and weights of plain Paddle."


@click.command()
@script.options
@script.device_options
@script.format_option()
@click.option(
    "--run", is_flag=True, help="Also train the example, eagerly and compiled, and compare."
)
def check(world_size: int, output: str, run: bool, **source: Any) -> None:
    """Verify the programs of all ranks together.

    SCRIPT runs up to its minimize or parallelize, with no peers. Arguments after -- go to it.
    """
    with _collected_warnings() as warned:
        imported = script.import_script(world_size, **source)
        from transpiler.optimizer import warn_of_doubts

        graph, settings = imported.graph, imported.settings
        with script.stdout_to_stderr():
            compiled = compile_job(graph, settings, resolve_mesh(graph.marks, settings, world_size))
        warn_of_doubts(compiled)
    layout = compiled.plan.layout
    inner = {x: size for x in WITHIN_REPLICA[::-1] if (size := getattr(layout.mesh, x)) > 1}
    report = {
        **asdict(compiled.summary),
        "replicas": layout.mesh.data,
        "pipeline_degree": layout.mesh.pipeline,
        **{f"{axis}_degree": size for axis, size in inner.items()},
        "stages": layout.stages,
        "micro_batches": settings.accumulate_steps,
        "schedule": settings.schedule_mode,
        "warnings": warned,
    }
    difference = _first_difference(world_size, **source) if run else None
    if run:
        report["difference"] = difference
    if output == "json":
        click.echo(json.dumps(report))
    else:
        split = "".join(f" x {size} {axis} ranks" for axis, size in inner.items())
        click.echo(
            _TEXT.format(**report, split=split).replace("Verified 1 ranks", "Verified 1 rank")
        )
        for warning in warned:
            click.secho(f"Warning: {warning}", fg="yellow")
        if run:
            click.secho(difference or _ALIKE, fg="red" if difference else None)
    if difference:
        raise SystemExit(1)


def _first_difference(
    world_size: int, path: str, arguments: Sequence[str], **others: Any
) -> str | None:
    from transpiler.cli import trial

    with script.stdout_to_stderr():
        return trial.first_difference(lambda: script.layer_job_of(path, arguments, world_size))


@contextlib.contextmanager
def _collected_warnings() -> Iterator[list[str]]:
    """Takes ours for the report. Others are shown as usual."""
    messages: list[str] = []
    show = warnings.showwarning

    def collect(message: Warning | str, *rest: Any, **keywords: Any) -> None:
        if not isinstance(message, TranspileWarning):
            show(message, *rest, **keywords)
        elif str(message) not in messages:
            messages.append(str(message))

    with warnings.catch_warnings():
        warnings.simplefilter("always", TranspileWarning)
        warnings.showwarning = collect
        yield messages
