"""One job of four ranks, in which sends block. After each refusal, training must go on.

Each check that passes on a rank prints "passed NAME".
"""

import functools
import os
import warnings

import numpy as np
import paddle
import pytest

from passes.errors import FeedError, PeerError
from tests.support.models import WIDTH, adamw_recipe, chain, classify, dense, features, on
from tests.support.scripting import (
    assert_close,
    assert_trained_on,
    batch,
    fresh_programs,
    pipelined,
    run,
    sgd,
    start,
    strategy_with,
    weights_of,
)
from transpiler import TranspileError, TranspileWarning, fleet, for_test, state_dict

STAGES = {"F-then-B": 4, "1F1B": 4, "ZBH1": 4, "VPP": 8, "ZBV": 8, "auto": 8}


def share(feed):
    """This replica's half, in pipelines of two ranks."""
    return {name: np.array_split(array, 2)[fleet.rank() // 2] for name, array in feed.items()}


def started():
    loss = chain()
    pipelined().minimize(loss)
    start()
    return loss


def still_trains(main):
    run(main, share(batch(rows=8)))
    assert_trained_on(main, [batch(rows=8)])


def fleet_calls(main):
    rank = int(os.environ["PADDLE_TRAINER_ID"])
    assert fleet.worker_index() == paddle.distributed.get_rank() == rank
    assert os.getenv("FLAGS_selected_gpus") == str(rank)  # noqa: SIM112
    assert len(set(fleet.worker_endpoints())) == 4 and fleet.node_num() == 1
    for mode, expected in {"sum": [6, -6], "max": [3, 0], "min": [0, -3]}.items():
        assert fleet.util.all_reduce([rank, -rank], mode).tolist() == expected
    assert fleet.all_reduce(np.float32(rank), "mean") == 1.5
    assert fleet.util.all_gather(rank) == [0, 1, 2, 3]
    assert fleet.metrics.acc(np.array([rank]), np.array([4])) == 6 / 16
    fleet.util.barrier()
    started()
    with pytest.warns(TranspileWarning, match="pipeline_degree=2"):
        assert fleet.util.get_file_shard(list("abcd")) == ["abcd"[rank]]


def different_models(main):
    pipelined().minimize(chain() * (2.0 if fleet.rank() == 3 else 3.0))
    with pytest.raises(PeerError, match="Ranks 0 and 3 are running different programs"):
        start()


def different_settings(main):
    """Each of these would have the ranks drift apart, or wait for each other."""
    is_odd = fleet.rank() == 2
    for optimizer, fields in [
        (sgd, {"pipeline_configs": {"accumulate_steps": 3}}),
        (sgd, {"pipeline": False}),
        (sgd, {"fuse_all_reduce_ops": False}),
        (adamw_recipe, {}),
        (lambda: paddle.optimizer.SGD(0.2), {}),
    ]:
        with fresh_programs():
            odd = (optimizer(), strategy_with(**fields)) if is_odd else ()
            pipelined(*odd).minimize(chain())
            with pytest.raises(PeerError, match="Ranks 0 and 2 are running different programs"):
                start()


def different_feeds(main):
    started()
    x, y = batch().values()
    for feed, message in [
        ({"x": x[:3], "y": y[:3]}, r"Ranks 2 and 3 .* `x` with different shapes"),
        ({"x": x[::-1], "y": y}, r"Ranks 2 and 3 .* `x` with different values"),
        ({"y": y[:3]}, r"Ranks 2 and 3 .* `y` with different shapes"),
        ({"x": x}, "Rank 3: The feed has no `y`"),
    ]:
        with pytest.raises(FeedError, match=message):
            run(main, feed if fleet.rank() == 3 else batch())
    with pytest.raises(FeedError, match="`x` has 4 rows and `y` has 3"):
        run(main, {"y": y[:3]} if fleet.rank() % 2 else {"x": x})
    still_trains(main)


def different_learning_rates(main):
    scheduler = paddle.optimizer.lr.StepDecay(0.2, step_size=1, gamma=0.5)
    pipelined(paddle.optimizer.SGD(scheduler)).minimize(chain())
    start()
    if fleet.is_first_worker():
        scheduler.step()
    with pytest.raises(TranspileError, match=r"rate is 0.1 on rank 0 and 0.2 on rank 1"):
        run(main, batch())
    if not fleet.is_first_worker():
        scheduler.step()
    still_trains(main)


def unused_inputs(main):
    """The two middle ranks have no feed at all."""
    loss = chain(4)
    pipelined().minimize(loss)
    start()
    feeds = [batch(0, rows=5), batch(1, rows=1)]
    for feed in feeds:
        own = {0: {"x": feed["x"]}, 3: {"y": feed["y"]}}.get(fleet.rank())
        (tested,) = run(for_test(main), own, [loss])
        np.testing.assert_allclose(run(main, own, [loss])[0], tested, 1e-5)
    assert_trained_on(main, feeds, lambda: chain(4))


def training_against_evaluation(main):
    loss = chain(4)
    pipelined().minimize(loss)
    start()
    with pytest.raises(PeerError, match=r"rank 1 \(stage 1\): an evaluation"):
        run(for_test(main) if fleet.rank() == 1 else main, batch(), [loss])
    run(main, batch())
    assert_trained_on(main, [batch()], lambda: chain(4))


def two_pipelines(main):
    """They share a startup program, and one rank tries them in the other order."""

    def built(wrap):
        mains = [paddle.static.Program(), paddle.static.Program()]
        for program in mains:
            with paddle.static.program_guard(program, paddle.static.default_startup_program()):
                wrap(paddle.optimizer.Momentum(0.1)).minimize(chain())
        start()
        return mains

    mains, feeds = built(pipelined), [batch(step, rows=8) for step in range(4)]
    for program in mains[:: -1 if fleet.rank() == 1 else 1]:
        with pytest.raises(PeerError, match="Ranks 0 and 1 are running different programs"):
            run(program, batch())
    for step, feed in enumerate(feeds):
        run(mains[step % 2], share(feed))
    weights = state_dict(mains[0]) | state_dict(mains[1])
    found = (paddle.static.global_scope().find_var(name) for name in weights)
    held = sum(each is not None and each.get_tensor()._is_initialized() for each in found)
    assert held == (8 if fleet.rank() % 2 else 4)
    with fresh_programs():
        mains = built(lambda plain: plain)
        for step, feed in enumerate(feeds):
            run(mains[step % 2], feed)
        assert_close(weights, weights_of(mains[0]) | weights_of(mains[1]))


def a_plain_program_on_the_same_startup(main):
    """It is built first, and every rank runs it for itself."""
    other = paddle.static.Program()
    with paddle.static.program_guard(other, paddle.static.default_startup_program()):
        total = paddle.nn.Linear(WIDTH, 1, paddle.nn.initializer.Constant(2.0))(features()).sum()
    loss = started()
    run(main, batch(), [loss])
    assert run(other, {"x": np.ones((1, WIDTH), "float32")}, [total])[0] == 2 * WIDTH
    assert state_dict(main).keys() == {p.name for p in main.global_block().all_parameters()}


def early_clone(main):
    loss = chain()
    clone = main.clone()
    pipelined().minimize(loss)
    start()
    with pytest.raises(TranspileError, match=r"another rank holds.*for_test"):
        run(clone, batch())
    still_trains(main)


def skipping_chain(stages):
    """The last stage also gets the first one's output, and shares its layer."""
    with on(0):
        tied = paddle.nn.Linear(WIDTH, WIDTH)
        first = hidden = tied(features())
    for stage in range(1, stages):
        with on(stage):
            hidden = dense(hidden)
    with on(stages - 1):
        return classify(tied(hidden) + first)


def blocking_sends(main, schedule):
    build = functools.partial(skipping_chain, STAGES[schedule])
    configs = {"accumulate_steps": 6, "schedule_mode": schedule}
    chunks = STAGES[schedule] // 4
    pipelined(strategy=strategy_with(pipeline_configs=configs), chunks=chunks).minimize(build())
    start()
    feeds = [batch(0, rows=7), batch(1, rows=3)]
    for feed in feeds:
        run(main, feed)
    assert_trained_on(main, feeds, build)


def training_against_a_replicas_evaluation(main):
    """The two calls meet on different ranks, so nothing can follow this."""
    loss = started()
    with pytest.raises(PeerError, match=r"doing different things.*rank 3 .*: an evaluation"):
        run(for_test(main) if fleet.rank() == 3 else main, batch(), [loss])


CHECKS = {
    **{
        check.__name__: check
        for check in (
            fleet_calls,
            different_models,
            different_settings,
            different_feeds,
            different_learning_rates,
            unused_inputs,
            training_against_evaluation,
            two_pipelines,
            a_plain_program_on_the_same_startup,
            early_clone,
        )
    },
    **{f"blocking_{mode}": functools.partial(blocking_sends, schedule=mode) for mode in STAGES},
    "crossed_calls": training_against_a_replicas_evaluation,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    fleet.init(is_collective=True)
    for name, check in CHECKS.items():
        with fresh_programs() as (main_program, _):
            check(main_program)
        print("passed", name)
