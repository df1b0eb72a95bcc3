"""`transpiler plan`: the cuts and the schedule, with predicted step time and memory."""

import json
import os
import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.table import Table

from passes.analysis.sharding.summary import as_json
from passes.compile import compile_training
from passes.errors import TranspileError
from passes.layout import resolve_mesh
from passes.planner.advice import format_bytes, format_seconds
from passes.planner.choose import Choice, Planner
from passes.planner.forecast import Forecast, forecast
from passes.planner.plan import fitting_choice, plan_of
from passes.planner.saved import FORMAT
from transpiler import files
from transpiler.cli import script
from transpiler.cli.plan_notes import notes_on, regions_of
from transpiler.cli.search import show_layouts
from transpiler.cluster.resources import thread_settings
from transpiler.pictures import chrome_trace, draw_svg, draw_terminal

_DEFAULT_FILE = "plan.json"
_START = re.compile(rf'(?s).{{0,20}}"format":\s*"{FORMAT}"'.encode())


@click.command()
@script.options
@script.device_options
@script.format_option("svg", "trace")
@click.option("--profile", is_flag=True, help="Measure the costs here, and save the plan.")
@click.option(
    "--save",
    type=click.Path(dir_okay=False, path_type=Path),
    show_default=f"{_DEFAULT_FILE} with --profile",
    help="Write the plan to a file, for the option plan= of distributed_optimizer.",
)
@click.option("--search", is_flag=True, help="Rank whole layouts, and print the options to paste.")
@click.option(
    "--global-batch",
    type=click.IntRange(1, 2**31),
    metavar="ROWS",
    help="For --search: the rows of a step, over all replicas.",
)
def plan(
    world_size: int,
    output: str,
    profile: bool,
    save: Path | None,
    search: bool,
    global_batch: int | None,
    **source: Any,
) -> None:
    """Show the cuts and the schedule, with predicted time and memory.

    SCRIPT runs up to its minimize or parallelize, with no peers. Arguments after -- go to it.
    """
    if search != bool(global_batch):
        raise TranspileError("--search and --global-batch ROWS go together. Give both.")
    if search and (profile or save or output not in ("text", "json")):
        raise TranspileError(
            "--search prints text or JSON, from shapes. For --profile, --save or a picture, paste "
            "its options into the script, and plan that."
        )
    if profile and save is None:
        save = Path(_DEFAULT_FILE)
    if save:
        _check_place(save)
    if profile and world_size > 0:  # as `run` would set them, and before Paddle is imported
        os.environ.update(thread_settings(world_size))
    imported = script.import_script(world_size, **source)
    graph, settings = imported.graph, imported.settings
    if global_batch:
        show_layouts(graph, settings, world_size, global_batch, source["hardware"], output)
        return
    mesh = resolve_mesh(graph.marks, settings, world_size)
    with script.stdout_to_stderr():
        if profile:
            from transpiler.profiling import profiler

            planner, choice = profiler.profile(imported, mesh, click.echo)
        else:
            planner = Planner(graph, replace(settings, plan=None) if save else settings, mesh)
            choice = fitting_choice(planner)
        compile_training(plan_of(planner, choice))  # what `minimize` would refuse has no forecast
        expected = forecast(planner, choice)
    _show(planner, expected, output)
    if save:
        _save(planner, choice, save)


def _check_place(path: Path) -> None:
    if not path.parent.is_dir():
        raise TranspileError(f"There is no folder {path.parent} to save the plan in.")
    if path.is_dir() or files.holds_other_than(path, _START):
        raise TranspileError(f"{path} exists and is not a saved plan. Name another with --save.")


def _save(planner: Planner, choice: Choice, path: Path) -> None:
    try:
        _check_place(path)  # again, since the script may have written there
        files.write_text(path, planner.to_save(choice).to_json())
    except OSError as error:
        raise TranspileError(f"The plan cannot be saved as {path}: {error.strerror}.") from error
    click.echo(
        f"Saved the plan. To train with it:\n"
        f"    fleet.distributed_optimizer(optimizer, strategy, ..., plan={str(path)!r})\n"
        "or give parallelize the same option.",
        err=True,
    )


def _show(planner: Planner, expected: Forecast, output: str) -> None:
    schedule, settings = expected.schedule, planner.settings
    title = (
        f"{settings.schedule_mode}: {len(schedule.ranks)} ranks, {len(schedule.placement)} stages, "
        f"{settings.accumulate_steps} micro-batches. "
        f"Predicted step {format_seconds(expected.step_seconds)}, "
        f"idle {expected.idle_share:.1%}, peak memory {format_bytes(max(expected.peak_bytes))}."
    )
    if output == "json":
        click.echo(json.dumps(_as_json(planner, expected)))
    elif output == "svg":
        click.echo(draw_svg(expected.spans, title, sublayers=expected.sublayers), nl=False)
    elif output == "trace":
        click.echo(chrome_trace(expected.spans, sublayers=expected.sublayers))
    else:
        console = Console(highlight=False, markup=False, emoji=False)
        console.print(title, style="bold", soft_wrap=True)
        console.print(_speed(expected), soft_wrap=True)
        console.print(_table(expected))
        console.print(draw_terminal(expected.spans, console.width))
        if expected.cuts:
            console.print(
                f"To keep these stages, give parallelize {_cuts(expected)}", soft_wrap=True
            )
        for note in notes_on(planner, expected):
            console.print(note, soft_wrap=True)


def _speed(expected: Forecast) -> str:
    tokens = f" and {expected.tokens_per_second:,.0f} tokens" if expected.tokens_per_second else ""
    return (
        f"That is {expected.rows_per_second:,.1f} rows{tokens} a second, at a utilization of "
        f"{expected.utilization:.1%}."
    )


def _cuts(expected: Forecast) -> str:
    chunks = len(expected.stages) // len(expected.schedule.ranks)
    cuts = f"cuts={json.dumps(expected.cuts, ensure_ascii=False)}"
    return f"{cuts}, chunks={chunks}" if chunks > 1 else cuts


def _as_json(planner: Planner, expected: Forecast) -> dict[str, object]:
    return {
        "placement": expected.schedule.placement,
        "cuts": expected.cuts,
        "stages": [asdict(stage) for stage in expected.stages],
        "ranks": [[task._asdict() for task in tasks] for tasks in expected.schedule.ranks],
        "step_seconds": expected.step_seconds,
        "peak_bytes": expected.peak_bytes,
        "idle_share": expected.idle_share,
        "rows_per_second": expected.rows_per_second,
        "tokens_per_second": expected.tokens_per_second,
        "utilization": expected.utilization,
        "measured": planner.timings.measured,
        "eager": regions_of(planner),
        **(
            {"tensor": as_json(planner.graph, planner.tensors)} if planner.tensors.parts > 1 else {}
        ),
    }


def _table(expected: Forecast) -> Table:
    table = Table(box=None, pad_edge=False)
    routed = ["all-to-all"] * any(stage.all_to_all_bytes for stage in expected.stages)
    for heading in ("stage", "rank", "ops", "weights", "time", "sends", *routed, "rank's peak"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("begins with", overflow="fold")
    for number, (stage, rank) in enumerate(zip(expected.stages, expected.schedule.placement)):
        table.add_row(
            *map(str, (number, rank, stage.ops, len(stage.parameters))),
            format_seconds(stage.seconds),
            format_bytes(stage.sent_bytes),
            *(format_bytes(stage.all_to_all_bytes) for _ in routed),
            format_bytes(expected.peak_bytes[rank]),
            stage.begins,
        )
    return table
