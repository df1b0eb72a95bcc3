"""Saving and resuming in a world of one. tests/multiprocess has several ranks."""

import numpy as np
import paddle
import pytest
from paddle.optimizer import lr

import transpiler
from passes.errors import CheckpointError
from tests.support import models
from tests.support.checkpointing import (
    adamw,
    after,
    assert_close,
    assert_equal,
    case,
    noisy,
    scope_of,
)
from transpiler import TranspileWarning, load_checkpoint, save_checkpoint
from transpiler.checkpoint import writing

pytestmark = pytest.mark.filterwarnings("ignore:Some ops mix", "ignore:When training")

AMP = {
    "amp": True,
    "amp_configs": {"use_pure_bf16": True, "init_loss_scaling": 64.0, "incr_every_n_steps": 2},
}
MERGE = {"gradient_merge": True, "gradient_merge_configs": {"k_steps": 2}}


def finish(run, start):
    losses = [run.step(step)["loss"] for step in range(start, 6)]
    return {"losses": np.array(losses), **run.weights()}


def interrupted(first, second, folder, at=3):
    """The ends of a run that goes on after saving, and of one that resumes from there."""
    with after(at, first) as run:
        save_checkpoint(folder, run.main)
        straight = finish(run, at)
    with after(0, second) as run:
        paddle.seed(999)
        assert load_checkpoint(folder, run.main).step == at
        return straight, finish(run, at)


@pytest.mark.parametrize("strategy", [{}, AMP | MERGE], ids=["plain", "amp-and-merge"])
def test_resumed_run_is_bit_identical(strategy, tmp_path):
    same = case(noisy, strategy=strategy)
    assert_equal(*interrupted(same, same, tmp_path))


@pytest.mark.parametrize("name", "Momentum Adam Adamax Adagrad Adadelta RMSProp Lamb NAdam".split())
def test_optimizer_state_is_that_of_plain_paddle(name, tmp_path):
    same = case(optimizer=lambda: getattr(paddle.optimizer, name)(0.01))
    _, resumed = interrupted(same, same, tmp_path)
    with after(3, same, rank=None) as plain:
        assert_close(resumed, finish(plain, 3))


def test_a_second_optimizer_in_the_process_has_other_names(tmp_path):
    def second():
        for stem in ("learning_rate", "linear_0.w_0_moment1", "linear_1.b_0_beta2_pow_acc"):
            paddle.utils.unique_name.generate(stem)
        return adamw()

    assert_equal(*interrupted(case(), case(optimizer=second), tmp_path))


def test_a_running_program_rolls_back(tmp_path):
    with after(2, case(noisy)) as run:
        save_checkpoint(tmp_path, run.main)
        first = finish(run, 2)
        load_checkpoint(tmp_path, run.main)
        assert_equal(finish(run, 2), first)


def test_state_larger_than_a_file_is_divided(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "FILE_BYTES", 300)
    assert_equal(*interrupted(case(), case(), tmp_path))
    assert len(list(tmp_path.rglob("*.safetensors"))) > 5


@pytest.mark.parametrize(
    "make",
    [
        lambda: lr.ReduceOnPlateau(0.1, patience=1, cooldown=1),
        lambda: lr.CosineAnnealingWarmRestarts(0.1, T_0=2, T_mult=2),
        lambda: lr.LinearWarmup(lr.CosineAnnealingDecay(0.1, 20), 2, 0.0, 0.1),
        lambda: lr.LambdaDecay(0.1, lambda epoch: 0.9**epoch),
    ],
    ids=["plateau", "restarts", "nested", "lambda"],
)
def test_scheduler_goes_on_where_it_was(make, tmp_path):
    def rates(scheduler, steps):
        for step in steps:
            is_fed = isinstance(scheduler, lr.ReduceOnPlateau)
            scheduler.step(*[np.array([1 + step / 7], "float32")] * is_fed)
            yield scheduler()

    same = case(optimizer=lambda: paddle.optimizer.SGD(make()))
    with after(0, same) as run:
        before = list(rates(run.scheduler, range(4)))
        save_checkpoint(tmp_path, run.main)
    with after(0, same) as run:
        load_checkpoint(tmp_path, run.main)
        assert [*before, *rates(run.scheduler, range(4, 12))] == list(rates(make(), range(12)))


def test_draws_outside_training_go_on_too(tmp_path):
    def build():
        return {"loss": models.chain(), "noise": paddle.rand([3])}

    def draws(run):
        (noise,) = run.executor.run(
            transpiler.for_test(run.main), run.case.feed(0), [run.values["noise"]]
        )
        with paddle.base.dygraph.guard():
            return {"evaluation": noise, "eager": paddle.rand([3]).numpy()}

    with after(1, case(build)) as run:
        earlier = draws(run)
        save_checkpoint(tmp_path, run.main)
        expected = draws(run)
    assert all((earlier[name] != expected[name]).all() for name in expected)
    with after(0, case(build)) as run:
        load_checkpoint(tmp_path, run.main)
        assert_equal(draws(run), expected)


@pytest.mark.parametrize("first, second", [(AMP, {}), ({}, AMP)], ids=["from-amp", "to-amp"])
def test_half_a_window_of_gradients_survives_a_change_of_loss_scale(first, second, tmp_path):
    cases = (case(optimizer=fast_sgd, strategy=MERGE | each) for each in (first, second))
    assert_close(*interrupted(*cases, tmp_path), tolerance=0.01)


def fast_sgd():
    return paddle.optimizer.SGD(0.5)  # Adam would hide a gradient of the wrong size


def test_gradient_merge_may_be_turned_off_between_updates(tmp_path, recwarn):
    with after(2, case(strategy=MERGE)) as run:
        save_checkpoint(tmp_path / "between", run.main)
        weights = run.weights()
        run.step(2)
        save_checkpoint(tmp_path / "within", run.main)
    with after(0, case()) as run:
        load_checkpoint(tmp_path / "between", run.main)
        assert not [each for each in recwarn if each.category is TranspileWarning]
        assert_equal(run.weights(), weights)
        with pytest.warns(TranspileWarning, match="an update every 2 steps"):
            load_checkpoint(tmp_path / "within", run.main)


def test_a_changed_constant_rate_is_reported(tmp_path):
    with after(1, case(optimizer=lambda: paddle.optimizer.SGD(0.1))) as run:
        save_checkpoint(tmp_path, run.main)
    with (
        after(0, case(optimizer=fast_sgd)) as run,
        pytest.warns(TranspileWarning, match=r"checkpoint's 0\.1, in place of this program's 0\.5"),
    ):
        load_checkpoint(tmp_path, run.main)


def test_result_has_step_and_extra_in_every_form(tmp_path):
    extra = {"epoch": 2, "note": 'naïve "text"\n', "seen": [1.5, None, True]}
    with after(2, case()) as run:
        assert tuple(load_checkpoint(tmp_path / "a", run.main, missing_ok=True)) == (0, None)
        with pytest.raises(CheckpointError, match=r"no checkpoint.*missing_ok"):
            load_checkpoint(tmp_path / "a", run.main)
        save_checkpoint(str(tmp_path / "a" / "b"), run.main, extra)
        resumed = load_checkpoint(tmp_path / "a" / "b", run.main)
    assert (resumed.step, resumed.extra) == (resumed["step"], resumed[1]) == (2, extra)
    assert dict(resumed) == {"step": 2, "extra": extra}


@pytest.mark.parametrize(
    "other, message",
    [
        (case(lambda: models.chain(3)), "another model: .*it lacks `linear_3.b_0`"),
        (case(lambda: models.chain(1)), "another model: .*has no `linear_2.b_0`"),
        (
            case(lambda: models.classify(models.dense(models.trunk(1), 5))),
            r"`linear_1.b_0` is float32\[8\], not float32\[5\]",
        ),
        (case(optimizer=fast_sgd), "another optimizer"),
        (case(optimizer=lambda: paddle.optimizer.AdamW(0.1)), "LinearWarmup around StepDecay"),
    ],
)
def test_checkpoint_of_something_else_is_refused(other, message, tmp_path):
    with after(1, case()) as run:
        save_checkpoint(tmp_path, run.main)
    with after(0, other) as run:
        before = scope_of()
        with pytest.raises(CheckpointError, match=message):
            load_checkpoint(tmp_path, run.main)
        assert_equal(scope_of(), before)


def test_bad_arguments_are_refused_before_anything_is_written(tmp_path):
    with after(0, case()) as run:
        for extra in ({1, 2}, {"a": np.float32(1)}, [float("nan")], {"a": {1: 2}}, b"x"):
            with pytest.raises(CheckpointError, match="`extra` is not JSON"):
                save_checkpoint(tmp_path / "new", run.main, extra)
        for call in (save_checkpoint, load_checkpoint):
            with pytest.raises(CheckpointError, match="Expected the path"):
                call(run.main, tmp_path)
            with pytest.raises(CheckpointError, match="needs a main program"):
                call(tmp_path / "new", paddle.static.Program())
    assert not list(tmp_path.iterdir())
