"""`transpiler schedule`: builds, simulates and draws a schedule for given costs."""

import json

import click
from rich.console import Console

from passes import progress
from passes.schedules.costs import Costs, check_cost
from passes.schedules.modes import MODES, build_schedule, canonical_mode, check_size
from passes.schedules.simulator import simulate
from passes.schedules.tasks import Schedule
from passes.schedules.timeline import Timeline
from passes.schedules.transfers import chain_edges, place_transfers
from transpiler.cli.script import format_option
from transpiler.pictures import chrome_trace, draw_svg, draw_terminal


@click.command(context_settings={"show_default": True})
@click.option("--ranks", type=int, required=True, help="Ranks in the pipeline.")
@click.option("--micro-batches", type=int, required=True, help="Micro-batches in a step.")
@click.option("--mode", default="1F1B", help=f"One of {', '.join(MODES)}.")
@click.option("--chunks", type=int, show_default="1; 2 for ZBV", help="Stages on each rank.")
@click.option("--forward", default=1.0, help="Time of the forward pass.")
@click.option("--backward", default=1.0, help="Time of the input gradient.")
@click.option("--weight", default=1.0, help="Time of the weight gradient.")
@click.option("--latency", default=0.0, help="Time of a message between two ranks.")
@click.option(
    "--weight-memory", default=0.5, help="Share of the activations that the weight gradient needs."
)
@click.option(
    "--memory-limit",
    type=float,
    show_default="none; 1F1B's peak for auto",
    help="Micro-batches whose activations fit on a rank.",
)
@click.option("--blocking", is_flag=True, help="Let each transfer hold up both of its ranks.")
@format_option("svg", "trace")
def schedule(
    ranks: int,
    micro_batches: int,
    mode: str,
    chunks: int | None,
    latency: float,
    weight_memory: float,
    memory_limit: float | None,
    blocking: bool,
    output: str,
    **times: float,
) -> None:
    """Draw a schedule for given costs.

    Times are for one micro-batch on one rank, in any unit. A rank's chunks share them equally.
    """
    mode = canonical_mode(mode)
    if chunks is None:
        chunks = 2 if mode == "ZBV" else 1
    check_size(ranks, chunks, micro_batches)
    for name, value in {**times, "latency": latency, "weight-memory": weight_memory}.items():
        check_cost(f"--{name}", value)
    costs = Costs.uniform(
        ranks * chunks,
        **{name: value / chunks for name, value in times.items()},
        memory=1 / chunks,
        weight_memory=weight_memory / chunks,
        latency=latency,
        blocking=blocking,
    )
    with progress.doing("scheduling"):
        built = build_schedule(mode, ranks, micro_batches, chunks, costs, memory_limit)
        orders = place_transfers(built, chain_edges(built.placement), costs) if blocking else None
        timeline = simulate(built, costs, orders)
    title = (
        f"{mode}: {ranks} ranks, {ranks * chunks} stages, {micro_batches} micro-batches. "
        f"Makespan {timeline.makespan:,.10g}, idle {timeline.idle_share:.1%}, "
        f"peak memory {max(timeline.peak_memory):.4g}."
    )
    if output == "json":
        click.echo(json.dumps(_as_json(built, timeline)))
    elif output == "svg":
        click.echo(draw_svg(timeline.spans(), title, in_seconds=False), nl=False)
    elif output == "trace":
        click.echo(chrome_trace(timeline.spans(), in_seconds=False))
    else:
        console = Console(highlight=False, markup=False)
        console.print(title, style="bold", soft_wrap=True)
        console.print(draw_terminal(timeline.spans(), console.width, in_seconds=False))


def _as_json(built: Schedule, timeline: Timeline) -> dict[str, object]:
    return {
        "placement": built.placement,
        "ranks": [[item._asdict() for item in order] for order in timeline.orders],
        "makespan": timeline.makespan,
        "idle_share": timeline.idle_share,
        "peak_memory": timeline.peak_memory,
    }
