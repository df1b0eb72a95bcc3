"""A list of optimizers. tests/multiprocess/test_corner_cases.py trains one on several ranks."""

import pytest
from paddle.optimizer import SGD

import transpiler
from tests.support import models
from tests.support.scripting import assert_close, batch, fresh_programs, pipelined, run, start
from transpiler import TranspileError


@pytest.mark.parametrize(
    ("shares", "message"),
    [
        ([], "empty"),
        ([slice(0, 3), slice(2, None)], "0 and 1 of the list both train `linear_"),
        ([slice(0, 3), None], "Optimizer 1 of the list, SGD, does not say which"),
    ],
)
def test_a_list_that_does_not_divide_the_parameters_is_refused(shares, message):
    with fresh_programs() as (main, _), pytest.raises(TranspileError, match=message):
        loss, parameters = models.chain(), main.global_block().all_parameters()
        optimizers = [SGD(0.1, own and parameters[own]) for own in shares]
        transpiler.PipelineOptimizer(optimizers).minimize(loss)


def test_the_parameters_given_to_minimize_narrow_the_list():
    with fresh_programs() as (main, _):
        loss, parameters = models.chain(), main.global_block().all_parameters()
        optimizers = [SGD(0.1, parameters[:2]), SGD(0.1, parameters[2:])]
        pipelined(optimizers).minimize(loss, parameters=parameters[2:4])
        start()
        before = transpiler.state_dict(main)
        run(main, batch())
        moved = {n for n, w in transpiler.state_dict(main).items() if (w != before[n]).any()}
        assert moved == {each.name for each in parameters[2:4]}


def test_a_checkpoint_has_each_optimizer_and_scheduler(tmp_path):
    def train(steps, resume=False):
        with fresh_programs() as (main, _):
            loss, optimizers = models.chain(), models.two_optimizers()
            pipelined(optimizers).minimize(loss)
            start()
            if resume:
                transpiler.load_checkpoint(tmp_path, main)
            for step in steps:
                run(main, batch(step))
                for optimizer in optimizers:
                    optimizer._learning_rate.step()
            transpiler.save_checkpoint(tmp_path, main)
            return transpiler.state_dict(main)

    unbroken = train(range(4))
    train(range(2))
    assert_close(train(range(2, 4), resume=True), unbroken)
