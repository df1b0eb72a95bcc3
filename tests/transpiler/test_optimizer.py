"""What `minimize` and `Executor.run` promise and refuse, through the public API."""

import inspect

import numpy as np
import paddle
import pytest

from tests.support.models import chain, classify, dense, features, on
from tests.support.scripting import (
    assert_close,
    assert_trained_on,
    batch,
    fresh_programs,
    pipelined,
    plainly_trained,
    run,
    sgd,
    start,
    strategy_with,
    weights_of,
)
from transpiler import PipelineOptimizer, TranspileError, state_dict
from transpiler.cluster import session


@pytest.fixture(autouse=True)
def main():
    with fresh_programs() as (main, _):
        yield main


@pytest.fixture(params=["fleet", "keywords"])
def wrap(request):
    if request.param == "fleet":
        return pipelined
    return lambda optimizer: PipelineOptimizer(optimizer, accumulate_steps=2)


def adam():
    return paddle.optimizer.Adam(0.01, epsilon=1e-3)


def across(first, second):
    with on(first):
        hidden = dense(features())
    with on(second):
        return classify(hidden)


def test_a_world_that_is_no_multiple_of_the_pipeline():
    loss = chain(2)
    refused = pytest.raises(TranspileError, match=r"world size, 3, is not a multiple of the 2")
    with session.pretend(0, 3), refused:
        pipelined().minimize(loss)


def test_a_gap_in_the_stages():
    with pytest.raises(TranspileError, match=r"gap .*\[0, 2\].* stage 1"):
        pipelined().minimize(across(0, 2))


def test_a_value_that_flows_back_names_both_lines():
    with on(1):
        hidden, made = paddle.sin(dense(features())), inspect.currentframe().f_lineno
    with on(0):
        hidden, used = paddle.cos(hidden), inspect.currentframe().f_lineno
    lines = (
        rf"test_optimizer.py:{used}: stage 0 uses .* stage 1 computes .*test_optimizer.py:{made}"
    )
    with pytest.raises(TranspileError, match=lines):
        pipelined().minimize(classify(hidden))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"pipeline_configs": {"schedule_mode": "2F2B"}}, "2F2B.*1F1B"),
        ({"pipeline_configs": {"accumulate_steps": 0}}, "accumulate_steps is 0.*at least 1"),
        ({"pipeline_configs": {"accumulate_steps": -2}}, "accumulate_steps is -2"),
        ({"dgc": True}, "strategy.dgc"),
    ],
)
def test_a_bad_strategy(fields, message):
    with pytest.raises(TranspileError, match=message):
        pipelined(strategy=strategy_with(**fields))


def test_dynamic_mode(wrap):
    with paddle.base.dygraph.guard():
        layer = paddle.nn.Linear(2, 2)
        optimizer = wrap(paddle.optimizer.SGD(0.1, layer.parameters()))
        with pytest.raises(TranspileError, match=r"dynamic mode.*enable_static"):
            optimizer.minimize(layer(paddle.ones([1, 2])).mean())


def test_a_second_minimize(wrap, main):
    loss, optimizer = chain(), wrap(sgd())
    optimizer.minimize(loss)
    for again in (optimizer, wrap(sgd())):
        with pytest.raises(TranspileError, match="already called"):
            again.minimize(loss)
    start()
    run(main, batch())
    assert_trained_on(main, [batch()])


def test_optimizer_calls_that_would_not_reach_the_pipeline():
    optimizer = pipelined()
    optimizer.minimize(chain())
    assert optimizer.get_lr() == 0.1
    for name in ("backward", "apply_gradients", "get_loss_scaling"):
        with pytest.raises(TranspileError, match=r"minimize|transpiler\."):
            getattr(optimizer, name)()


def test_minimize_after_paddles_own():
    loss = chain()
    sgd().minimize(loss)
    with pytest.raises(TranspileError, match="already called"):
        pipelined().minimize(loss)


def test_paddles_own_minimize_afterwards(main):
    loss = chain()
    pipelined().minimize(loss)
    sgd().minimize(loss)
    start()
    with pytest.raises(TranspileError, match="after minimize"):
        run(main, batch())


@pytest.mark.parametrize("stages", [(0, 2), (1, 0)], ids=["gap", "backward"])
def test_a_refused_minimize_changes_nothing(main, stages):
    loss, optimizer, startup = across(*stages), adam(), paddle.static.default_startup_program()
    before = str(main), str(startup), dict(vars(main)), dict(vars(startup))
    with pytest.raises(TranspileError):
        pipelined(optimizer).minimize(loss)
    assert (str(main), str(startup), vars(main), vars(startup)) == before
    optimizer.minimize(loss)
    start()
    run(main, batch())
    assert_close(weights_of(main), plainly_trained([batch()], lambda: across(*stages), adam))


def test_a_refused_minimize_can_be_tried_again(main):
    loss, optimizer = chain(), pipelined(adam())
    with pytest.raises(TranspileError, match="'absent'"):
        optimizer.minimize(loss, parameter_list=["absent"])
    optimizer.minimize(loss)
    start()
    run(main, batch())
    assert_trained_on(main, [batch()], optimizer=adam)


def test_a_refused_feed_changes_nothing(main):
    pipelined(adam()).minimize(chain())
    with pytest.raises(TranspileError, match="startup program"):
        run(main, batch())
    start()
    run(main, batch(0))
    x, y = batch().values()
    for feed, message in [
        (None, "no `x`"),
        ({"x": x}, "no `y`"),
        ({"x": x[:, :5], "y": y}, r"`x` .*\[-1, 8\].*\[4, 5\]"),
        ({"x": x, "y": y[:, 0]}, r"`y` .*\[-1, 1\].*\[4\]"),
        ({"x": x, "y": y[:3]}, "`x` has 4 rows and `y` has 3"),
        ({"x": x[:0], "y": y[:0]}, "no rows"),
        ({"x": x.astype("float64"), "y": y}, "float32.*float64"),
        ({"x": [[1.0], [1.0, 2.0]], "y": y}, "`x` is not an array"),
        ("x", "Give a dict"),
    ]:
        with pytest.raises(TranspileError, match=message):
            run(main, feed)
    run(main, batch(1))
    assert_trained_on(main, [batch(0), batch(1)], optimizer=adam)


def test_minimize_returns_the_updates_and_gradients_that_can_be_fetched(wrap):
    def outcome(optimizer):
        with fresh_programs() as (main, _):
            ops, pairs = optimizer.minimize(chain())
            start()
            gradients = run(main, batch(), [gradient for _, gradient in pairs])
            own = main.global_block().all_parameters()
            assert all(any(p.is_same(each) for each in own) for p, _ in pairs)
            return len(ops), dict(zip((p.name for p, _ in pairs), gradients))

    (count, gradients), (plain_count, expected) = outcome(wrap(sgd())), outcome(sgd())
    assert count == plain_count == 6
    assert_close(gradients, expected)


@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize("argument", ["parameter_list", "no_grad_set"])
def test_only_the_chosen_parameters_learn(wrap, main, argument, by_name):
    loss = chain()
    chosen = main.global_block().all_parameters()[1:4]
    given = [p.name for p in chosen] if by_name else chosen
    _, pairs = wrap(sgd()).minimize(loss, **{argument: given})
    start()
    before = weights_of(main)
    run(main, batch())
    names = {p.name for p in chosen}
    learning = names if argument == "parameter_list" else before.keys() - names
    assert {p.name for p, _ in pairs} == learning
    moved = plainly_trained([batch()])
    assert_close(weights_of(main), {n: (moved if n in learning else before)[n] for n in before})


def test_programs_that_are_not_the_default_ones(wrap, main):
    own_main, own_startup = paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(own_main, own_startup):
        loss = chain()
    wrap(adam()).minimize(loss, startup_program=own_startup)
    assert main.num_ops() == paddle.static.default_startup_program().num_ops() == 0
    run(own_startup)
    run(own_main, batch())
    assert_trained_on(own_main, [batch()], optimizer=adam)


def test_a_startup_program_that_does_not_make_the_weights():
    other = paddle.static.Program()
    with paddle.static.program_guard(other, paddle.static.Program()):
        loss = chain()
    with pytest.raises(TranspileError, match="startup"):
        pipelined().minimize(loss)
        start()
        run(other, batch())


@pytest.mark.parametrize("shared", [False, True], ids=["own startups", "one startup"])
def test_two_pipelines_in_one_process(shared):
    def trained(wrap, read):
        with fresh_programs() as (_, startup):
            mains = [paddle.static.Program(), paddle.static.Program()]
            startups = [startup, startup if shared else paddle.static.Program()]
            for main, own_startup, stages in zip(mains, startups, (2, 3)):
                with paddle.static.program_guard(main, own_startup):
                    wrap(adam()).minimize(chain(stages))
            for program in dict.fromkeys(startups):
                run(program)
            for step in range(4):
                run(mains[step % 2], batch(step))
            return read(mains[0]) | read(mains[1])

    assert_close(trained(pipelined, state_dict), trained(lambda plain: plain, weights_of))


def test_running_the_startup_program_again_starts_afresh(main):
    pipelined(adam()).minimize(chain())
    for _ in range(2):
        paddle.seed(7)
        start()
        run(main, batch())
    assert_trained_on(main, [batch()], optimizer=adam)


def test_other_programs_run_save_and_load_beside_a_pipeline(main, tmp_path):
    pipelined().minimize(chain())
    start()
    other, startup = paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(other, startup):
        x = features()
        with on(3), on("all"):
            layer = paddle.nn.Linear(8, 2)
        with on(1):
            out = layer(x)
        sgd().minimize(out.sum())
    run(startup)
    feed, executor = {"x": batch()["x"]}, paddle.static.Executor(paddle.CPUPlace())
    weight = weights_of(other)[layer.weight.name]
    paddle.static.save(other, str(tmp_path / "all"))
    paddle.static.save_inference_model(str(tmp_path / "net"), [x], [out], executor, program=other)
    np.testing.assert_allclose(run(other, feed, [out])[0], feed["x"] @ weight, 1e-5)
    step = 0.1 * feed["x"].sum(0)[:, None]
    np.testing.assert_allclose(weights_of(other)[layer.weight.name], weight - step, 1e-5)
    paddle.static.load(other, str(tmp_path / "all"), executor)
    np.testing.assert_array_equal(weights_of(other)[layer.weight.name], weight)
    with paddle.static.scope_guard(paddle.static.Scope()):
        loaded, _, outputs = paddle.static.load_inference_model(str(tmp_path / "net"), executor)
        np.testing.assert_allclose(run(loaded, feed, outputs)[0], feed["x"] @ weight, 1e-5)
    run(main, batch())
    assert_trained_on(main, [batch()])
