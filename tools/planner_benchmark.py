"""Measures the planner's cuts against cuts between blocks, on two ranks, beside its predictions.

python tools/planner_benchmark.py [--model distilgpt2|resnet18|llama] [--rounds N] [--small]

All candidates stay in memory, so that their steps can alternate: about 11 GiB for distilgpt2.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import statistics
import sys
import tempfile
import time
import warnings
from dataclasses import replace
from pathlib import Path

from transpiler.cluster.launch import launch
from transpiler.cluster.resources import thread_settings

RANKS = 2
os.environ.update(thread_settings(RANKS))  # before Paddle starts, and so also for the profile
ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = str(ROOT), str(ROOT / "examples")
warnings.simplefilter("ignore")

import gpt2  # noqa: E402
import numpy as np  # noqa: E402
import paddle  # noqa: E402

import transpiler  # noqa: E402
from passes.mesh import Mesh  # noqa: E402
from passes.planner.choose import Planner  # noqa: E402
from passes.planner.forecast import forecast  # noqa: E402
from tools.benchmarks import paddle_llama  # noqa: E402
from tools.benchmarks.workload import LLAMA  # noqa: E402
from transpiler.cluster import session  # noqa: E402
from transpiler.profiling.profiler import profile  # noqa: E402
from transpiler.runtime.pipeline import Pipeline  # noqa: E402

FROM_SHAPES, FROM_PROFILE = "planned from shapes", "planned with --profile"


def guard(cut, stage):
    return paddle.static.device_guard(f"gpu:{stage}") if cut else contextlib.nullcontext()


class DistilGpt2:
    block_cuts = (4, 5, 6)  # of 6 blocks. The output layer alone is worth more than 5 of them
    micro_batches, rows, length = 4, 1, 64

    def __init__(self, small):
        self.config = gpt2.DISTILGPT2 | ({"n_embd": 48, "vocab_size": 512} if small else {})

    def loss(self, cut):
        return gpt2.language_model(self.config, self.length, [cut] if cut else [])[2]

    def feed(self, rng, rows):
        text = rng.integers(self.config["vocab_size"], size=(rows, self.length + 1))
        return {"tokens": text[:, :-1].copy(), "following": text[:, 1:, None].copy()}


class ResNet18:
    block_cuts = (3, 4, 5, 6, 7)  # of 8 blocks
    micro_batches, rows = 8, 4

    def __init__(self, small):
        self.side, self.rows = (32, 2) if small else (112, self.rows)

    def loss(self, cut):
        net = paddle.vision.models.resnet18()
        with guard(cut, 0):
            images = paddle.static.data("images", [-1, 3, self.side, self.side])
            hidden = net.maxpool(net.relu(net.bn1(net.conv1(images))))
        for index, block in enumerate([*net.layer1, *net.layer2, *net.layer3, *net.layer4]):
            with guard(cut, int(index >= (cut or 0))):
                hidden = block(hidden)
        with guard(cut, 1):
            labels = paddle.static.data("labels", [-1, 1], "int64")
            logits = net.fc(net.avgpool(hidden).flatten(1))
            return paddle.nn.functional.cross_entropy(logits, labels)

    def feed(self, rng, rows):
        images = rng.normal(size=(rows, 3, self.side, self.side)).astype("float32")
        return {"images": images, "labels": rng.integers(1000, size=(rows, 1))}


class Llama:
    block_cuts = (4, 5, 6)  # of 8 blocks
    micro_batches, rows = LLAMA.micro_batches, LLAMA.rows

    def __init__(self, small):
        self.workload = replace(LLAMA, width=32, tokens=8, vocabulary=64) if small else LLAMA

    def loss(self, cut):
        hidden, labels = (paddle.static.data(n, [-1, self.workload.tokens], "int64") for n in "xy")
        for index, layer in enumerate(paddle_llama.Llama(self.workload), -1):
            with guard(cut, int(index >= (cut or 0))):
                hidden = layer(hidden)
        with guard(cut, 1):
            return paddle.nn.functional.cross_entropy(hidden, labels)

    def feed(self, rng, rows):
        return dict(zip("xy", self.workload.batch()))


MODELS = {"distilgpt2": DistilGpt2, "resnet18": ResNet18, "llama": Llama}


def candidates(model):
    """Each one's name, and the blocks on its first rank."""
    by_hand = {f"after block {cut}": cut for cut in model.block_cuts}
    return {FROM_PROFILE: None, FROM_SHAPES: None, **by_hand}


def minimized(model, cut, **options):
    main, startup = paddle.static.Program(), paddle.static.Program()
    usual = {
        "pipeline_degree": RANKS,
        "accumulate_steps": model.micro_batches,
        "micro_batch_size": model.rows,
        "whole_batch": False,  # or the ResNet would have no pipeline to cut
    }
    with paddle.static.program_guard(main, startup), paddle.utils.unique_name.guard():
        optimizer = transpiler.PipelineOptimizer(paddle.optimizer.AdamW(1e-4), **usual | options)
        optimizer.minimize(model.loss(cut))
    return main, startup


def imported(model, cut):
    with session.pretend(0, RANKS):
        return Pipeline.find(minimized(model, cut)[0]).imported


def predict(model, folder):
    """Forecasts for all candidates, from one profile and from shapes. Saves the profiled plan."""
    mesh, unmarked = Mesh(pipeline=RANKS), imported(model, None)
    profiled, choice = profile(unmarked, mesh)
    (folder / "plan.json").write_text(profiled.to_save(choice).to_json())
    forecasts = {}
    for name, cut in candidates(model).items():
        found = imported(model, cut) if cut else unmarked
        estimating = Planner(found.graph, found.settings, mesh)
        # Guards add no ops, so one profile serves every variant.
        assert [op.type for op in estimating.graph.ops] == [op.type for op in profiled.graph.ops]
        measuring = Planner(found.graph, found.settings, mesh, profiled.timings)
        own = choice if name == FROM_PROFILE else estimating.choose()
        forecasts[name] = [
            forecast(planner, planner.priced(own.cuts, own.schedule))
            for planner in (measuring, estimating)
        ]
    return forecasts


def started(model, cut, **options):
    """A function that takes one step."""
    main, startup = minimized(model, cut, **options)
    executor, scope, layout = (
        paddle.static.Executor(),
        paddle.static.Scope(),
        transpiler.layout(main),
    )
    executor.run(startup, scope=scope)
    batch = model.feed(np.random.default_rng(0), model.rows * model.micro_batches)
    feed = {name: np.split(each, layout.replicas)[layout.replica] for name, each in batch.items()}
    return lambda: executor.run(main, feed=feed, scope=scope)


def take_turns(steps, rounds):
    """Runs on each rank. A round is one step of every candidate; the first round warms up."""
    world, seconds = transpiler.world(), {name: [] for name in steps}
    for _ in range(rounds + 1):
        for name, step in steps.items():
            world.barrier()
            start = time.perf_counter()
            step()
            seconds[name].append(max(world.all_gather(time.perf_counter() - start)))
    return {name: each[1:] for name, each in seconds.items()}


def paired_ratio(seconds, others):
    """Round by round, since the host's speed drifts."""
    return statistics.median(own / other for own, other in zip(seconds, others))


def measure(model, folder, rounds):
    plans = {FROM_PROFILE: folder / "plan.json"}
    steps = {
        name: started(model, cut, plan=plans.get(name)) for name, cut in candidates(model).items()
    }
    seconds = take_turns(steps, rounds)
    if transpiler.world().is_primary:
        (folder / "seconds.json").write_text(json.dumps(seconds))


def table_rows(model_name, forecasts, seconds):
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    best = min(medians.keys() - {FROM_PROFILE, FROM_SHAPES}, key=medians.get)
    for name, (profiled, estimated) in forecasts.items():
        cells = (
            model_name,
            name,
            " + ".join(str(stage.ops) for stage in profiled.stages),
            f"{estimated.step_seconds:.2f}",
            f"{profiled.step_seconds:.2f}",
            f"{medians[name]:.2f} ({min(seconds[name]):.2f} to {max(seconds[name]):.2f})",
            f"{profiled.step_seconds / medians[name] - 1:+.0%}",
            f"{paired_ratio(seconds[name], seconds[best]):.2f}",
        )
        yield f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", choices=MODELS, help="only this one")
    parser.add_argument("--rounds", type=int, default=5, help="timed steps of each candidate")
    parser.add_argument("--small", action="store_true", help="shrunken models, to try the tool")
    parser.add_argument("--as-rank", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    paddle.enable_static()
    if options.as_rank:
        measure(MODELS[options.model](options.small), options.as_rank, options.rounds)
        return
    lines = [
        "| Model | Cut | Forward ops | Predicted from shapes, s | Predicted from the profile, s "
        "| Measured, s | Error of the profile | Over the best block cut |",
        "|---|---|---:|---:|---:|---:|---:|---:|",
    ]
    for name in [options.model] if options.model else MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            print(f"{name}: profiling", file=sys.stderr)
            forecasts = predict(MODELS[name](options.small), folder)
            print(f"{name}: measuring", file=sys.stderr)
            command = [sys.executable, __file__, *sys.argv[1:], "--model", name]
            if failure := launch([*command, "--as-rank", scratch], RANKS):
                sys.exit(failure)
            lines += table_rows(name, forecasts, json.loads((folder / "seconds.json").read_text()))
    print("\n".join(lines))


if __name__ == "__main__":
    main()
