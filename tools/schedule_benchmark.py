"""Sets the `auto` schedule beside the best published ones, at equal memory.

    python tools/schedule_benchmark.py [--chunks 2] [--chunks 3] [--max-ranks 8]

It exits with 1 if a target is missed. The settings are in data/zero_bubble.json.
"""

from __future__ import annotations

import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import click
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

from passes.schedules.auto import lower_bound
from passes.schedules.costs import Costs
from passes.schedules.modes import build_schedule
from passes.schedules.simulator import simulate

SETTINGS = json.loads((Path(__file__).parent / "data/zero_bubble.json").read_text())["settings"]
# By chunks: our idle share over the best peer's must be below these, at worst and on average.
TARGETS = {2: (1.0, 1.0), 3: (0.82, 0.75)}
MAX_SECONDS = 60  # of processor time, which other programs on the machine disturb least


class Result(NamedTuple):
    makespan: float
    bound: float
    idle_ratio: float
    seconds: float


def costs_of(setting: dict[str, Any], chunks: int) -> Costs:
    return Costs.uniform(
        setting["ranks"] * chunks,
        forward=setting["forward"] / chunks,
        backward=setting["backward"] / chunks,
        weight=setting["weight"] / chunks,
        memory=1 / chunks,
        weight_memory=setting["weight_memory"] / chunks,
        latency=setting["latency"],
    )


def measure(setting: dict[str, Any], chunks: int) -> Result:
    ranks, micro_batches = setting["ranks"], setting["micro_batches"]
    costs = costs_of(setting, chunks)
    began = time.process_time()
    schedule = build_schedule("auto", ranks, micro_batches, chunks, costs, memory_limit=ranks)
    seconds = time.process_time() - began
    timeline = simulate(schedule, costs)
    assert max(timeline.peak_memory) <= ranks + 1e-6
    peer_idle_share = 1 - timeline.busy[0] / min(setting["makespan"].values())
    bound = lower_bound(schedule.placement, micro_batches, costs)
    return Result(timeline.makespan, bound, timeline.idle_share / peer_idle_share, seconds)


def report(settings: list[dict[str, Any]], results: list[Result], chunks: int) -> Table:
    peers = list(settings[0]["makespan"])
    columns = ["ranks", "micro-batches", *peers, "auto", "bound", "idle / best peer", "CPU time"]
    table = Table("model", title=f"Makespans in ms; auto with {chunks} chunks", box=box.MARKDOWN)
    for column in columns:
        table.add_column(column, justify="right")
    for setting, result in zip(settings, results):
        makespans = [*setting["makespan"].values(), result.makespan, result.bound]
        table.add_row(
            *(str(setting[key]) for key in ("model", "ranks", "micro_batches")),
            *(f"{microseconds / 1000:.1f}" for microseconds in makespans),
            f"{result.idle_ratio:.3f}",
            f"{result.seconds:.0f} s",
        )
    return table


@click.command(help=__doc__)
@click.option("--chunks", type=click.IntRange(2, 3), multiple=True, default=(2, 3))
@click.option("--max-ranks", type=click.IntRange(min=8), default=32, help="Skip larger settings.")
def main(chunks: tuple[int, ...], max_ranks: int) -> None:
    console, status = Console(width=140), Console(stderr=True)
    settings = [setting for setting in SETTINGS if setting["ranks"] <= max_ranks]
    missed = False
    for count in chunks:
        progress = track(settings, f"{count} chunks", console=status, transient=True)
        results = [measure(setting, count) for setting in progress]
        console.print(report(settings, results, count))
        ratios = [result.idle_ratio for result in results]
        worst, mean = max(ratios), statistics.mean(ratios)
        worst_target, mean_target = TARGETS[count]
        in_time = all(result.seconds < MAX_SECONDS for result in results)
        met = worst < worst_target and mean < mean_target and in_time
        console.print(
            f"Idle share over the best peer's: worst {worst:.3f} (target {worst_target}), "
            f"mean {mean:.3f} (target {mean_target}). {'Met' if met else 'MISSED'}.\n"
        )
        missed |= not met
    sys.exit(missed)


if __name__ == "__main__":
    main()
