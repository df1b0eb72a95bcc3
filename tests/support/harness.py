"""Trains cases on real processes, and compares them with plain Paddle in one process.

A test module lists its `CASES`. All of one world size share a job, since a start takes seconds:

    @pytest.mark.parametrize("case", CASES, ids=str)
    def test_matches_one_process(case, trained):
        assert_matches(case, trained(case))
"""

from __future__ import annotations

import contextlib
import importlib
import sys
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import numpy as np
import paddle

from tests.support.jobs import run_ok


def sgd():
    return paddle.optimizer.SGD(0.1)  # Adam and clipping would hide a wrong constant factor


@dataclass(frozen=True)
class Case:
    name: str
    # Builds the forward graph. Returns the loss, or a dict with "loss", and perhaps "options" for
    # the optimizer and other values, which are fetched under their keys.
    build: Callable
    data: Callable  # (random generator, rows, step) -> the feed of all replicas
    ranks: int = 2
    replicas: int = 1
    micro_batches: int = 4
    schedule: str = "1F1B"
    optimizer: Callable = sgd
    options: dict = field(default_factory=dict)
    strategy: dict = field(default_factory=dict)
    rows: tuple = (8, 7, 3)  # for each step: every replica's rows, or a tuple with each one's
    whole: tuple = ()  # inputs without a batch axis
    seed_by_rank: bool = False
    after: Callable | None = None  # (Run) -> more arrays for the result, after the last step
    tensor: int = 1  # the tensor ranks of each pipeline rank
    context: int = 1
    ladder: tuple = ()  # the arguments of `on_ladder`

    def __str__(self):
        return self.name

    @property
    def world_size(self):
        return self.ranks * self.replicas * self.tensor * self.context

    def feed(self, step, replica=None):
        rows = self.rows[step]
        rows = rows if isinstance(rows, tuple) else (rows,) * self.replicas
        feed = self.data(np.random.default_rng(step), sum(rows), step)
        if replica is None:
            return feed
        share = slice(sum(rows[:replica]), sum(rows[: replica + 1]))
        return {name: a if name in self.whole else a[share] for name, a in feed.items()}


@dataclass
class Run:
    """A built and started model. `replica` is None for plain Paddle."""

    case: Case
    main: object
    executor: object
    values: dict
    parameters: list
    scheduler: object
    replica: int | None

    def weights(self):
        is_spread = self.case.strategy.get("sharding_configs", {}).get("stage") == 3
        if (is_spread or self.case.tensor * self.case.context > 1) and self.replica is not None:
            from transpiler import state_dict

            return {n: a for n, a in state_dict(self.main).items() if n in self.parameters}
        scope = paddle.static.global_scope()
        found = {name: scope.find_var(name) for name in self.parameters}
        held = {name: var.get_tensor() for name, var in found.items() if var is not None}
        return {name: np.array(t) for name, t in held.items() if t._is_initialized()}

    def step(self, step):
        feed = self.case.feed(step, self.replica)
        fetched = self.executor.run(self.main, feed=feed, fetch_list=list(self.values.values()))
        if isinstance(self.scheduler, paddle.optimizer.lr.LRScheduler):
            self.scheduler.step()
        return {key: value for key, value in zip(self.values, fetched) if value is not None}


@contextlib.contextmanager
def on_ladder(level=None, share=None):
    """Decides for `recompute="auto"`, since no budget could make a tiny graph take each rung."""
    from passes.planner.choose import Planner

    choices = {"_levels_to_try": lambda *_: [level], "_shares_to_try": lambda _: [share]}
    with contextlib.nullcontext() if level is None else mock.patch.multiple(Planner, **choices):
        yield


def distribute(case, optimizer, options):
    from transpiler import fleet

    strategy = fleet.DistributedStrategy()
    strategy.pipeline = True
    strategy.pipeline_configs = {
        "accumulate_steps": case.micro_batches,
        "schedule_mode": case.schedule,
    }
    strategy.tensor_parallel = case.tensor > 1
    strategy.tensor_parallel_configs = {"tensor_parallel_degree": case.tensor}
    if case.context > 1:
        options = {"context_degree": case.context, **options}
    if case.ladder:
        options = {"recompute": "auto", **options}
    for name, value in case.strategy.items():
        setattr(strategy, name, value)
    return fleet.distributed_optimizer(optimizer, strategy, **case.options, **options)


@contextlib.contextmanager
def started(case, rank=None):
    """Builds the case in programs and a scope of its own. Without a rank, it is plain Paddle."""
    paddle.enable_static()
    paddle.seed(7 + (rank if case.seed_by_rank and rank else 0))
    main, startup = paddle.static.Program(), paddle.static.Program()
    with paddle.static.scope_guard(paddle.static.Scope()), paddle.utils.unique_name.guard():
        with paddle.static.program_guard(main, startup):
            built = case.build()
            values = dict(built) if isinstance(built, dict) else {"loss": built}
            options = values.pop("options", {})
            parameters = [p.name for p in main.global_block().all_parameters()]
            optimizer = case.optimizer()
            scheduler = optimizer._learning_rate
            if rank is not None:
                optimizer = distribute(case, optimizer, options)
            with on_ladder(*case.ladder):
                optimizer.minimize(values["loss"])
        executor = paddle.static.Executor(paddle.CPUPlace() if rank is None else None)
        executor.run(startup)
        replica = None if rank is None else rank // (case.world_size // case.replicas)
        yield Run(case, main, executor, values, parameters, scheduler, replica)


def train(case, rank=None):
    """Arrays by "before/NAME", "after/NAME", "STEP/KEY" and whatever `case.after` adds."""
    with started(case, rank) as run:
        result = {f"before/{name}": value for name, value in run.weights().items()}
        for step in range(len(case.rows)):
            result |= {f"{step}/{key}": value for key, value in run.step(step).items()}
        result |= {f"after/{name}": value for name, value in run.weights().items()}
        return result | (case.after(run) if case.after else {})


def under(prefix, result):
    return {
        k.removeprefix(f"{prefix}/"): v for k, v in result.items() if k.startswith(f"{prefix}/")
    }


def assert_copies_agree(case, results):
    """Returns the final weights, which every replica must hold, bit for bit."""
    weights = {}
    for name in {name for result in results for name in under("after", result)}:
        copies = [result[f"after/{name}"] for result in results if f"after/{name}" in result]
        assert len(copies) >= case.replicas, name
        for copy in copies:
            np.testing.assert_array_equal(copy, copies[0], err_msg=name)
        weights[name] = copies[0]
    return weights


def assert_matches(case, results, tolerance=1e-3):
    """The weights, and with one replica the losses, are those of plain Paddle. Returns these."""
    reference, weights = train(case), assert_copies_agree(case, results)
    assert weights.keys() == under("after", reference).keys()
    moves = {name: reference[f"after/{name}"] - reference[f"before/{name}"] for name in weights}
    assert any(move.any() for move in moves.values()), "the reference learnt nothing"
    for name, weight in weights.items():
        error = np.linalg.norm(weight - reference[f"after/{name}"])
        allowed = tolerance * (np.linalg.norm(moves[name]) + 1e-3 * np.linalg.norm(weight))
        assert error <= allowed + 1e-7, f"{name} is off by {error}"
    for step in range(len(case.rows) if case.replicas == 1 else 0):
        for result in results:
            expected = reference[f"{step}/loss"]
            assert result[f"{step}/loss"].shape == expected.shape
            np.testing.assert_allclose(result[f"{step}/loss"], expected, tolerance, 1e-6)
    return reference


class Jobs:
    """Runs a module's cases of one world size when the first of them is asked for."""

    def __init__(self, module, folder):
        self.module, self.folder, self.failures = module, folder, {}

    def __call__(self, case):
        size = case.world_size
        folder = self.folder / str(size)
        if size not in self.failures:
            self.failures[size] = None
            arguments = ["-m", "tests.support.harness", self.module.__name__, folder]
            try:
                run_ok(arguments, size, folder, timeout=600)
            except AssertionError as error:
                self.failures[size] = error
        files = [folder / f"{case.name}.{rank}.npz" for rank in range(size)]
        for file in files:
            error = file.with_suffix(".error")
            assert not error.exists(), error.read_text()
            assert file.exists(), self.failures[size]
        return [dict(np.load(file)) for file in files]


def main(module, folder):
    from transpiler import fleet

    warnings.simplefilter("ignore")
    fleet.init(is_collective=True)
    rank = fleet.worker_index()
    for case in importlib.import_module(module).CASES:
        if case.world_size == fleet.worker_num():
            file = Path(folder) / f"{case.name}.{rank}.npz"
            try:
                np.savez(file, **train(case, rank))
            except Exception:
                file.with_suffix(".error").write_text(traceback.format_exc())


if __name__ == "__main__":
    main(*sys.argv[1:])
