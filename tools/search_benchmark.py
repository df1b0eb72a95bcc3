"""Measures the first choice of `plan --search` against the other layouts of two cores.

python -m tools.search_benchmark [--model llama|distilgpt2|resnet18] [--rounds N] [--small]

Each layout below stage 2 gets two timed steps. The fastest few and the first choice then take
turns.
"""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import median

from tools import planner_benchmark as cuts  # first: it sets the threads that Paddle starts with

# isort: split
import paddle

import transpiler
from passes.planner.layouts import LayoutSearch, as_keywords
from transpiler.cluster.launch import launch

FINALISTS = 4


def layouts(model):
    """The options of each, with the search's first choice first."""
    found = cuts.imported(model, None)
    search = LayoutSearch(found.graph, found.settings, cuts.RANKS, model.rows * model.micro_batches)
    first = search.best(lambda plan: None)[0].options
    others = (each for each in search.candidates if each != first and each.sharding_stage < 2)
    return [each.keywords for each in (first, *others)]


def measure(model, folder, rounds):
    """Runs on each rank."""
    options = {as_keywords(each): each for each in json.loads((folder / "all.json").read_text())}
    steps = {name: cuts.started(model, None, **each) for name, each in options.items()}
    heats = {name: min(each) for name, each in cuts.take_turns(steps, 2).items()}
    names = dict.fromkeys([next(iter(steps)), *sorted(heats, key=heats.get)[:FINALISTS]])
    final = cuts.take_turns({name: steps[name] for name in names}, rounds)
    if transpiler.world().is_primary:
        (folder / "seconds.json").write_text(json.dumps([heats, final]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", choices=cuts.MODELS, default="llama")
    parser.add_argument("--rounds", type=int, default=15, help="timed steps of each finalist")
    parser.add_argument("--small", action="store_true", help="a shrunken model, to try the tool")
    parser.add_argument("--as-rank", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    paddle.enable_static()
    model = cuts.MODELS[options.model](options.small)
    if options.as_rank:
        measure(model, options.as_rank, options.rounds)
        return
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "all.json").write_text(json.dumps(layouts(model)))
        command = [sys.executable, "-m", "tools.search_benchmark", *sys.argv[1:]]
        if failure := launch([*command, "--as-rank", scratch], cuts.RANKS):
            sys.exit(failure)
        heats, final = json.loads(Path(scratch, "seconds.json").read_text())
    for name in sorted(heats, key=heats.get):
        print(f"{heats[name]:.3f} s: {name}")
    best = min(final.values(), key=median)
    print("\n| Layout, the first choice first | Step, s | Over the best |\n|---|--:|--:|")
    for name, seconds in final.items():
        print(f"| {name} | {median(seconds):.3f} | {cuts.paired_ratio(seconds, best):.2f} |")


if __name__ == "__main__":
    main()
