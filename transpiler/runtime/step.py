"""One step on this rank, of training or of evaluation."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from passes.errors import TranspileError
from passes.sharding import Sharding
from transpiler.bindings import pir, tensors
from transpiler.bindings.arrays import converted
from transpiler.bindings.executor import Scope
from transpiler.cluster import interrupts, session
from transpiler.cluster.all_gather import all_gather
from transpiler.devices import accelerator
from transpiler.lowering.lowering import Lowering
from transpiler.runtime import freshness, handshake, unpipelined
from transpiler.runtime.eager_code import EagerCode
from transpiler.runtime.empty_replicas import borrow_means
from transpiler.runtime.feeds import read_feed, warn_if_one_micro_batch
from transpiler.runtime.interpreter import Backend
from transpiler.runtime.pipeline import Names, Pipeline, Variant
from transpiler.runtime.rings import aborting_on_error, open_rings
from transpiler.runtime.runner import Runner, Step, StepRecord
from transpiler.runtime.whole_steps import running


@running("a training step")
def train(
    pipeline: Pipeline,
    feed: Any,
    fetch_list: Sequence[Any],
    scope: Scope,
    main: pir.Program,
    eager: EagerCode | None = None,
) -> list[np.ndarray | None]:
    """`main` is the pipeline's main program, or a clone of it."""
    start, here = time.perf_counter(), pipeline.here
    here.started_scope("the main program")
    with interrupts.held_back(session.current().channels):
        fetched = run_step(
            pipeline, feed, lambda: _checked_fetches(pipeline, fetch_list, scope, main), eager=eager
        )
        here.reach(here.steps + 1)
    here.last_seconds = time.perf_counter() - start
    return fetched


def has_updated(pipeline: Pipeline) -> bool:
    """Whether the latest step was due for an update, and did not overflow."""
    here = pipeline.here
    assert here.last_runner is not None
    is_due = here.steps % pipeline.settings.gradient_merge_configs.k_steps == 0
    return is_due and not here.last_runner.has_overflowed()


def run_step(
    pipeline: Pipeline,
    feed: Any,
    fetches: Callable[[], Sequence[str]],
    evaluated: Names | None = None,
    eager: EagerCode | None = None,
) -> list[np.ndarray | None]:
    """Trains, or computes `evaluated` on this replica. None stands for what another rank has.

    `fetches` names the results. If it refuses, or the feed is bad, all ranks of the step refuse.
    """
    here, guess = pipeline.here, pipeline.compiled.batch_inputs
    trains, placeholders = evaluated is None, pipeline.imported.placeholders
    ranks = here.world if trains else pipeline.with_weights
    what = "a training step" if trains else "an evaluation's inputs"
    schedulers = pipeline.imported.schedulers if trains else {}
    rates = {name: float(scheduler()) for name, scheduler in schedulers.items()}
    micro_batches = pipeline.settings.accumulate_steps

    def check_programs(hellos: list[handshake.Hello]) -> None:
        own = here.world if trains else here.own_replica
        handshake.check_same_program(own, [hellos[ranks.index(rank)]["program"] for rank in own])

    task = f"the opening of {what}"
    with all_gather(what, ranks, task, "Rank {}: ", check_programs, interruptible=True) as hellos:
        hellos.own = {
            "program": pipeline.id,
            "rates": list(rates.values()),
            "blank": here.is_blank(placeholders),
            "seed": accelerator().initial_seed(),
        }
        wanted = fetches()
        expected = pipeline.variant(Variant(guess, evaluated or frozenset(), trains))
        hellos.own["fetches"] = wanted
        hellos.own["gathers"] = None if trains else handshake.gathers_in(expected)
        freshness.check_not_stale(here.scope, here.held, expected.program)
        needed = expected.feeds_by_rank[here.at.pipeline]
        arrays = read_feed(feed, expected.program, needed, micro_batches)
        compared = arrays.keys() - (guess if len(here.own_replica) == 1 else ())
        hellos.own["inputs"] = handshake.describe(arrays, compared)
    if all(hello["blank"] for hello in hellos.all):
        raise freshness.blank_weights(placeholders)
    by_rank = dict(zip(ranks, hellos.all))
    if not trains and len(ranks) > len(here.own_replica):
        handshake.check_lockstep(by_rank, here.replicas, pipeline.program, micro_batches, guess)
        by_rank = {rank: by_rank[rank] for rank in here.own_replica}
    replicas, told = here.replicas if trains else [here.own_replica], list(by_rank.values())
    batch = handshake.agree(by_rank, replicas, here.rank, pipeline.program, micro_batches, guess)
    # The feed settles which inputs have rows. A wrong guess means compiling again.
    inputs = (guess - batch.whole) | batch.split
    fetched = frozenset(name for hello in told for name in hello["fetches"])
    if trains and not here.was_fed:
        here.was_fed, types = True, [pipeline.program.types[name] for name in batch.split]
        warn_if_one_micro_batch(batch.rows, types, pipeline.settings)
    if trains:
        usual = pipeline.variant(Variant(inputs))
        metrics = frozenset(filter(usual.phases.is_metric, fetched)) | (fetched & usual.logits)
        variant = Variant(inputs, metrics, splits_rows=batch.is_regular or not usual.splits_rows)
    else:
        variant = Variant(inputs, fetched, trains=False)
    splits_tokens = handshake.splits_tokens(by_rank, replicas, pipeline.compiled.plan.tokens)
    variant = variant._replace(splits_tokens=splits_tokens)
    runner = _runner(pipeline, variant, ranks)
    handshake.check_same_inputs(by_rank, runner.compiled.phases.shared_feeds())
    if trains:
        if here.last_runner and here.last_runner is not runner:
            runner.take_over(here.last_runner)
        here.last_runner, runner.before_writing = runner, here.tear
        freshness.mark_stale(here.scope, here.changed_elsewhere)
    else:
        here.evaluations += 1
    with aborting_on_error():
        for name in filter(here.holds, rates):
            array = np.array(rates[name], pipeline.program.types[name].dtype)
            tensors.store(here.scope, name, tensors.from_array(array, accelerator().place))
        # Negative step numbers keep an evaluation's draws apart from those of training.
        number = here.steps if trains else -here.evaluations
        seeds = told[0]["seed"], by_rank[here.leader]["seed"]
        step = Step(arrays, batch, number, *seeds, (pipeline.id, variant), eager)
        shardings = {n: each for n in sorted(fetched) if (each := runner.sharding_of(n)).is_sharded}
        loss = [runner.program.loss] if trains and runner.program.loss else []
        found = runner.run(step, [*wanted, *shardings, *loss])
        found |= _gathered(found, shardings, pipeline, runner.lengths)
        if batch.has_empty_replica:
            found = borrow_means(found, runner.compiled, here.rank, batch.rows)
    if trains:
        kept = found.keys() if pipeline.settings.fetches_all_rows else loss
        shapes = {name: array.shape for name, array in arrays.items()}
        runner.record = StepRecord(batch, shapes, {name: found[name].copy() for name in kept})
    amp = pipeline.settings.amp_configs
    if amp.use_pure_fp16:  # the script knows its values as float32
        values = found.keys() - pipeline.program.state.keys()
        narrow = (name for name in values if pipeline.program.types[name].dtype == amp.dtype)
        found |= {name: converted(found[name], "float32") for name in narrow}
    return [found.get(name) for name in wanted]


def _gathered(
    found: Mapping[str, np.ndarray],
    shardings: Mapping[str, Sharding],
    pipeline: Pipeline,
    lengths: Mapping[str, int],
) -> dict[str, np.ndarray]:
    """The whole arrays of the values of which this rank has found a part."""
    return {
        name: pipeline.here.gathered(
            found[name], sharding, pipeline.program.types[name], "fetching", lengths
        )
        for name, sharding in shardings.items()
        if name in found
    }


def _runner(pipeline: Pipeline, key: Variant, ranks: Sequence[int]) -> Runner:
    here = pipeline.here
    if key not in here.runners:
        compiled = pipeline.variant(key)
        if compiled is not pipeline.compiled and not compiled.program.given:
            unpipelined.note(pipeline, compiled)  # the feed has shown other inputs to have rows
        groups, test_mode = open_rings(compiled, ranks), not key.trains
        lowering = Lowering.of(compiled.program, pipeline.imported, here.at, test_mode)
        backend = Backend(lowering, here.scope, groups, accelerator())
        here.runners[key] = Runner(compiled, here.at, backend)
    return here.runners[key]


def _checked_fetches(
    pipeline: Pipeline, fetch_list: Sequence[Any], scope: Scope, main: pir.Program
) -> list[str]:
    if scope.raw_address() != pipeline.here.started_scope("the main program").raw_address():
        raise TranspileError("Run the main program in the scope that the startup program ran in.")
    if main.global_block().num_ops() != pipeline.op_count:
        raise TranspileError(
            "Ops were added to the main program after minimize, and the pipeline would not "
            "run them. Build metrics and all else first, and call minimize last."
        )
    names = [pipeline.imported.name_of(value, "fetch_list") for value in fetch_list]
    for name in names:
        if pipeline.program.aliases.get(name) == ():
            raise TranspileError(
                f"`{name}` cannot be fetched: it was fused with the bias that the same line "
                "adds to it. Add the bias on a line of its own."
            )
    return names
