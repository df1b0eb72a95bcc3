"""Measures our speed and memory beside the peers: python tools/benchmark.py [PART ...].

PyTorch takes part if it is installed. Run it on an idle machine, with 16 GiB free.
"""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import click
import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tools.benchmarks.jobs import ROOT, Contender, Results, environment, measure, measure_in_turns
from tools.benchmarks.workload import DEEP_LLAMA, LLAMA, MIXTURE, TENSOR_LLAMA, WORKLOADS, Workload

STEPS = {"main": 1, "small": 9, "llama": 1}  # in a turn
TURNS = 10  # for each round
OUR_SCHEDULES = (("1F1B", 1), ("ZBH1", 1), ("ZBV", 2))
TORCH_SCHEDULES = ("1F1B", "Interleaved1F1B", "InterleavedZeroBubble", "ZBVZeroBubble")
# The Llama's blocks in each stage. Its head costs about as much as three of them.
TORCH_LLAMA_CUTS = {
    "1F1B": ([5, 3], [6, 2]),
    "Interleaved1F1B": ([3, 3, 2, 0], [3, 2, 3, 0]),
    "InterleavedZeroBubble": ([3, 3, 2, 0], [3, 2, 3, 0]),
    "ZBVZeroBubble": ([3, 3, 2, 0], [2, 3, 3, 0]),
}
DOORS = ("static", "eager")
PARTS = (*STEPS, "transpile", "check", "memory", "layers", "weights", "tensor", "replicas")
PARTS += ("regions", "fitting", "sharded", "experts", "experts-search", "models", "start")
PLAIN = "plain Paddle, 1 process"
# Each takes the whole batch and waits for nobody: what it costs to depend on two cores at once.
ALONE, SIDE_BY_SIDE = "ours, 1F1B, world of one", "two of our 1F1B worlds of one at once"
MIB = 2**20
STAGE_3 = {"sharding": True, "sharding_configs": {"stage": 3}}


def contenders(size: str) -> dict[str, Contender]:
    found = {}

    def enter(name: str, target: str, ranks: int, **options: Any) -> None:
        found[name] = Contender(target, ranks, {"steps": STEPS[size], **options})

    if size != "llama":
        enter(PLAIN, "static_graph.plain", 1)
        enter("PipelineLayer", "pipeline_layer.train", 2)
    ours = "eager_layers.planned_llama" if size == "llama" else "static_graph.ours"
    for name, chunks in OUR_SCHEDULES:
        enter(f"ours, {name}, world of one", ours, 1, schedule=name, chunks=chunks)
        enter(f"ours, {name}", ours, 2, schedule=name, chunks=chunks)
    found[SIDE_BY_SIDE] = found[ALONE]._replace(copies=2)
    for name in TORCH_SCHEDULES if importlib.util.find_spec("torch") else ():
        for blocks in TORCH_LLAMA_CUTS[name] if size == "llama" else [None]:
            cut = f", {'+'.join(map(str, blocks))} blocks" if blocks else ""
            enter(
                f"PyTorch, {name}{cut}", "torch_pipelining.train", 2, schedule=name, blocks=blocks
            )
    return found


def step_times(name: str, results: Results) -> np.ndarray:
    """The slower rank's, in each turn."""
    losses = next(each["losses"] for each in results if each["losses"][0] is not None)
    if not losses[-1] < losses[0]:
        print(f"Warning: the loss of {name} did not fall: {losses}")
    return np.max([each["seconds"] for each in results], 0)


def quartiles(values: np.ndarray, digits: int) -> str:
    low, middle, high = (f"{each:.{digits}f}" for each in np.percentile(values, [25, 50, 75]))
    return f"{middle} ({low} to {high})"


def speed(size: str, rounds: int) -> None:
    results = measure_in_turns(contenders(size), WORKLOADS.get(size, LLAMA), rounds * TURNS)
    times = {name: step_times(name, each) for name, each in results.items()}
    best = min((f"ours, {name}" for name, _ in OUR_SCHEDULES), key=lambda n: median(times[n]))
    print(f"\n| {size} workload | Step, ms | ({best}) / this |\n|---|--:|--:|")
    for name, seconds in times.items():
        print(f"| {name} | {quartiles(seconds * 1e3, 1)} | {quartiles(times[best] / seconds, 2)} |")
    speedups = {name: seconds / times[best] for name, seconds in times.items()}
    alone = min((n for n in times if n.endswith("world of one")), key=lambda n: median(speedups[n]))
    for name in filter(times.__contains__, (alone, PLAIN)):
        print(f"Speed-up over {name}: {quartiles(speedups[name], 2)}")
    ceiling = 2 * times[ALONE] / times[SIDE_BY_SIDE]
    print(f"Speed-up of two worlds that never meet: {quartiles(ceiling, 2)}")
    print(f"Our speed-up as a share of that: {quartiles(speedups[alone] / ceiling, 2)}")


def transpile(rounds: int) -> None:
    own = {}
    for layers in (24, 240):
        workload = Workload(layers, 256, 128, micro_batches=32)
        plain, ours = [], []
        for _ in range(rounds):
            plain += measure("transpile.plain", 1, workload)
            ours += measure("transpile.ours", 1, workload, degree=16)
        base, total = (median(run["seconds"] for run in runs) for runs in (plain, ours))
        own[layers] = median(run["own_seconds"] for run in ours)
        print(
            f"minimize at {layers} layers: {total:.2f} s against plain {base:.2f} s, "
            f"{total / base:.2f}x; our own share {own[layers]:.2f} s"
        )
    print(f"Growth of our own share: {own[240] / own[24]:.1f}x")


def timed(verb: str, script: str, *arguments: str) -> str:
    """The time and the memory that a command takes."""
    command = [sys.executable, "-m", "transpiler", verb, ROOT / "tools" / "benchmarks" / script]
    start = time.perf_counter()
    process = subprocess.Popen([*command, *arguments], env=environment(), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise click.ClickException(f"transpiler {verb} failed")
    seconds, busy = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    return f"{seconds:.1f} s ({busy:.1f} s of CPU), {usage.ru_maxrss / 1024:.0f} MiB"


def check() -> None:
    print(f"check of 64 x 16 x 256: {timed('check', 'transpile.py', '--world-size', '1024')}")
    for size, ranks in (("7B", "8"), ("70B", "512")):
        figures = timed("check", "large_llama.py", "--world-size", ranks, "--", size)
        print(f"check of a {size} Llama for {ranks} ranks: {figures}")
    figures = timed("check", "large_llama.py", "--world-size", "8", "--", "7B", "--regions")
    print(f"check of that 7B Llama with an eager region in each block: {figures}")
    search = "--world-size 64 --hardware h100 --search --global-batch 512 -- 7B".split()
    print(f"plan --search for a 7B Llama on 64 GPUs: {timed('plan', 'large_llama.py', *search)}")


def start() -> None:
    for layers in (8, 80):
        arguments = f"--world-size 8 -- 7B --layers {layers}".split()
        print(f"check of {layers} layers: {timed('check', 'large_llama.py', *arguments)}")
    search = "--world-size 256 --hardware h100 --search --global-batch 1024 -- 70B".split()
    print(f"plan --search for a 70B Llama on 256 GPUs: {timed('plan', 'large_llama.py', *search)}")


def tensor(rounds: int) -> None:
    ours, options = "ours, 2 tensor ranks", {"steps": 1}
    jobs = {
        ours: Contender("eager_layers.split_llama", 2, options),
        "ours, world of one": Contender("eager_layers.split_llama", 1, options),
    }
    if importlib.util.find_spec("torch"):
        jobs["PyTorch, 2 tensor ranks"] = Contender("torch_tensor.train", 2, options)
    beside_ours("Llama", ours, measure_in_turns(jobs, TENSOR_LLAMA, rounds * TURNS))


def replicas(rounds: int) -> None:
    ours, options = "ours, 2 replicas", {"steps": 1, "name": "ResNet-18", "rows": 32}
    jobs = {
        ours: Contender("stock_models.ours", 2, options),
        "ours, world of one": Contender("stock_models.ours", 1, options),
        "eager Paddle, 1 process": Contender("stock_models.eager", 1, options),
        "two unrelated eager processes, on half the rows each": Contender(
            "stock_models.eager", 1, {**options, "rows": 16}, copies=2
        ),
    }
    beside_ours("ResNet-18", ours, measure_in_turns(jobs, WORKLOADS["main"], rounds * TURNS))


def models(rounds: int) -> None:
    ours, eager = "ours, world of one", "eager Paddle"
    for name, rows in {"ResNet-18": 16, "ViT": 8, "BERT": 16}.items():
        options = {"steps": 1, "name": name, "rows": rows}
        jobs = {
            ours: Contender("stock_models.ours", 1, options),
            eager: Contender("stock_models.eager", 1, options),
        }
        results = measure_in_turns(jobs, WORKLOADS["main"], rounds * TURNS)
        own, theirs = (step_times(each, results[each]) for each in jobs)
        print(
            f"{name} on {rows} rows: {quartiles(own * 1e3, 0)} ms, which is "
            f"{quartiles(own / theirs, 2)} of eager Paddle's time"
        )


def regions(rounds: int) -> None:
    ours, options = "traced", {"steps": 1, "schedule": "1F1B", "chunks": 1}
    eager = {
        "a norm as a region": ["3.norm1"],
        "a block as a region": ["3"],
        "each block as a region": [*map(str, range(1, 9))],
    }
    jobs = {
        name: Contender("eager_layers.planned_llama", 2, {**options, "eager": paths})
        for name, paths in {ours: [], **eager}.items()
    }
    jobs["a loss on the host"] = Contender(
        "eager_layers.planned_llama", 2, {**options, "on_host": True}
    )
    beside_ours("Llama", ours, measure_in_turns(jobs, LLAMA, rounds * TURNS))


def experts(rounds: int) -> None:
    ours, options = "ours, 2 expert ranks", {"steps": 1}
    jobs = {
        ours: Contender("mixture.ours", 2, {**options, "expert_degree": 2}),
        "ours, 2 replicas": Contender("mixture.ours", 2, options),
        "ours, world of one": Contender("mixture.ours", 1, options),
        "eager Paddle, 1 process": Contender("mixture.eager", 1, options),
        "eager Paddle, DataParallel": Contender("mixture.eager", 2, options),
    }
    results = measure_in_turns(jobs, MIXTURE, rounds * TURNS)
    beside_ours("Mixture", ours, results)
    held = max(each["experts"] for each in results[ours])
    share = held / results["ours, world of one"][0]["experts"]
    print(f"A rank has {share:.3f} of the experts' weights and state")


def experts_search() -> None:
    search = "--world-size 64 --hardware h100 --search --global-batch 512 -- 48 128".split()
    for kind, more in {"stacked": ["stacked"], "listed": []}.items():
        figures = timed("plan", "large_mixture.py", *search, *more)
        print(f"plan --search for 48 layers of 128 {kind} experts on 64 GPUs: {figures}")


def beside_ours(model: str, ours: str, results: dict[str, Results]) -> None:
    times = {name: step_times(name, each) for name, each in results.items()}
    print(f"| {model} | Step, ms | Over ours | Peak above idle, MiB |\n|---|--:|--:|--:|")
    for name, seconds in times.items():
        peak = max(each["peak"] for each in results[name]) / MIB
        ratio = quartiles(seconds / times[ours], 2)
        print(f"| {name} | {quartiles(seconds * 1e3, 0)} | {ratio} | {peak:.0f} |")


def layers(rounds: int) -> None:
    for size, workload in WORKLOADS.items():
        steps = rounds * TURNS * STEPS[size]
        pairs = measure("eager_layers.beside_static", 2, workload, steps=steps)
        for clock in ("wall", "cpu"):
            static, eager = (np.sum([r[door][clock] for r in pairs], 0) / 2 for door in DOORS)
            print(
                f"parallelize / minimize, {size} workload, {clock} time of a step: "
                f"{quartiles(eager / static, 3)} of {median(static) * 1e3:.0f} ms"
            )


def weights() -> None:
    for tied in (False, True):
        for rank, each in enumerate(
            measure("eager_layers.weights", 4, WORKLOADS["main"], tied=tied)
        ):
            peaks = ", ".join(f"{when} {peak / MIB:.0f}" for when, peak in each["peaks"].items())
            share = each["share"] / MIB
            print(
                f"Tied {tied}: rank {rank} holds {share:.0f} of {each['total'] / MIB:.0f} MiB. "
                f"Peak above idle after {peaks} MiB; the bound is {1.5 * share + 64:.0f}"
            )


def memory() -> None:
    def peak(ranks: int, workload: Workload, above_idle: bool, **options: Any) -> list[float]:
        results = measure("memory.train", ranks, workload, stages=ranks, **options)
        return [(each["peak"] - above_idle * each["idle"]) / MIB for each in results]

    few, many = (peak(2, replace(WORKLOADS["main"], micro_batches=n), False) for n in (4, 40))
    for rank, (before, after) in enumerate(zip(few, many)):
        growth = f"{before:.0f} to {after:.0f} MiB, {after / before - 1:+.1%}"
        print(f"Peak of rank {rank}, from 4 to 40 micro-batches: {growth}")

    activations = Workload(layers=8, width=128, tokens=256, micro_batches=4, rows=16)
    long_rows = Workload(layers=16, width=64, tokens=512, micro_batches=8)
    cases = (
        (long_rows, 4, False),
        (long_rows, 4, True),
        (activations, 4, False),
        (activations, 2, True),
    )
    for workload, ranks, checkpoints in cases:
        without = max(peak(ranks, workload, True))
        recomputed = max(peak(ranks, workload, True, recompute=True, checkpoints=checkpoints))
        print(
            f"Recompute of {workload.layers} layers on {ranks} ranks, checkpoints {checkpoints}: "
            f"{recomputed:.0f} MiB against {without:.0f} MiB, {recomputed / without:.2f}x"
        )

    brief = replace(WORKLOADS["main"], micro_batches=1)
    (whole,) = measure("memory.train", 1, brief, stages=1)
    for replicas in (2, 4):
        results = measure("memory.train", replicas, brief, stages=1, sharding=True)
        share = max(each["optimizer_state"] for each in results) / whole["optimizer_state"]
        print(f"Optimizer state over {replicas} replicas: {share * replicas:.3f} x 1/{replicas}")


def sharded(rounds: int) -> None:
    ours = "ours, stage 3"
    jobs = {ours: Contender("fitting.train", 2, {"steps": 1, **STAGE_3})}
    if importlib.util.find_spec("torch"):
        jobs["PyTorch, FSDP2"] = Contender("torch_fsdp.train", 2, {"steps": 1})
    beside_ours("Llama", ours, measure_in_turns(jobs, DEEP_LLAMA, rounds * TURNS))


def fitting() -> None:
    long_rows = Workload(8, 128, 1024, 1, key_heads=4)
    head = Workload(0, 64, 1024, 1, vocabulary=65536)
    cases: dict[str, tuple[Workload, int, dict[str, Any]]] = {
        "16 layers, 4 replicas": (DEEP_LLAMA, 4, {}),
        "The same at stage 3": (DEEP_LLAMA, 4, STAGE_3),
        "Long rows, one rank": (long_rows, 1, {}),
        "The same on 2 context ranks": (long_rows, 2, {"context_degree": 2}),
        "The same on one rank, within 128 MiB": (
            long_rows,
            1,
            {"recompute": "auto", "memory_limit": 128 * MIB},
        ),
        "A large head": (head, 1, {}),
    }
    print("| Llama | Peak above idle, MiB | Of tensors | Planned |\n|---|--:|--:|--:|")
    for name, (workload, ranks, options) in cases.items():
        results = measure("fitting.train", ranks, workload, **options)
        sizes = (max(each[key] for each in results) for key in ("peak", "tensors", "planned"))
        print(f"| {name} |", *(f"{size / MIB:.0f} |" for size in sizes), flush=True)


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option(
    "--rounds",
    type=click.IntRange(1),
    default=3,
    help="Repeats. A timed step gets ten turns in each.",
)
def main(parts: tuple[str, ...], rounds: int) -> None:
    repeated = {"transpile": transpile, "layers": layers, "tensor": tensor, "replicas": replicas}
    repeated |= {"regions": regions, "sharded": sharded, "experts": experts, "models": models}
    once = {"check": check, "memory": memory, "fitting": fitting, "weights": weights}
    once |= {"experts-search": experts_search, "start": start}
    for part in parts or PARTS:
        if part in STEPS:
            speed(part, rounds)
        elif part in repeated:
            repeated[part](rounds)
        else:
            once[part]()
        sys.stdout.flush()


if __name__ == "__main__":
    main()
