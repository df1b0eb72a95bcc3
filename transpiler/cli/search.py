"""`transpiler plan --search`: the best few layouts of a job, and the options to paste."""

import json
from typing import Any

import click
from rich.console import Console
from rich.table import Table

from passes.compile import compile_training
from passes.doubts import doubts
from passes.ir import Program
from passes.planner.advice import format_bytes, format_seconds
from passes.planner.layouts import LayoutSearch, Ranked, as_keywords
from passes.planner.plan import Plan
from passes.settings import Settings
from transpiler.cli import script
from transpiler.cli.plan_notes import basis


def show_layouts(
    graph: Program,
    settings: Settings,
    world_size: int,
    rows: int,
    hardware: str | None,
    output: str,
) -> None:
    """`hardware` is the name that the command was given."""
    warnings: dict[str, None] = {}

    def check(plan: Plan) -> None:
        warnings.update(dict.fromkeys(doubts(compile_training(plan).phases)))

    with script.stdout_to_stderr():
        search = LayoutSearch(graph, settings, world_size, rows)
        found = search.best(check)
    shared = {
        "pipeline": None if settings.pipeline else True,
        "memory_limit": search.settings.memory_limit,
        "hardware": hardware,
    }
    layouts = [_as_json(each, shared) for each in found]
    if output == "json":
        click.echo(json.dumps({"layouts": layouts, "warnings": list(warnings)}))
        return
    console = Console(highlight=False, markup=False, emoji=False)
    console.print(
        f"The best of {len(search.candidates):,} layouts of {world_size} ranks, for a step of "
        f"{rows:,} rows:",
        style="bold",
    )
    console.print(_table(found))
    notes = [
        f"For the first, feed each replica {rows // found[0].mesh.data:,} rows, and give these "
        "options in place of the script's own:",
        f"    {as_keywords(layouts[0]['options'])}",
        *(["The script marks its stages, so their number was kept."] if graph.marks else []),
        *basis(graph, settings),
        *(f"Warning: {warning}" for warning in warnings),
    ]
    for note in notes:
        console.print(note, soft_wrap=True)


def _as_json(ranked: Ranked, shared: dict[str, Any]) -> dict[str, Any]:
    return {
        "options": {n: v for n, v in (ranked.options.keywords | shared).items() if v is not None},
        "replicas": ranked.mesh.data,
        "step_seconds": ranked.expected.step_seconds,
        "peak_bytes": max(ranked.expected.peak_bytes),
        "idle_share": ranked.expected.idle_share,
    }


def _table(found: list[Ranked]) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in (
        "ten-\nsor",
        "con-\ntext",
        "pipe-\nline",
        "data",
        "micro-\nbatches",
        "schedule",
        "with",
        "step",
        "peak",
        "idle",
    ):
        table.add_column(heading, justify="right", no_wrap=True)
    for each in found:
        options, expected, stage = each.options, each.expected, each.options.sharding_stage
        table.add_row(
            *map(str, (each.mesh.tensor, each.mesh.context, each.mesh.pipeline, each.mesh.data)),
            f"{options.accumulate_steps} × {options.micro_batch_size}",
            options.schedule_mode,
            "\n".join(
                [f"experts {options.expert_degree}"] * (options.expert_degree > 1)
                + ["recompute"] * bool(options.recompute)
                + [f"sharding {stage}"] * bool(stage)
                + ["offload"] * options.offload
            ),
            format_seconds(expected.step_seconds),
            format_bytes(max(expected.peak_bytes)),
            f"{expected.idle_share:.1%}",
        )
    return table
