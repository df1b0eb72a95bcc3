"""Signals, interruptions and bad batches, in a world of one."""

import itertools
import signal

import numpy as np
import paddle
import pytest

import transpiler
from passes.errors import CheckpointError
from tests.support import models
from tests.support.checkpointing import after, assert_equal, case, noisy, scope_of
from transpiler import TranspileWarning, load_checkpoint, save_checkpoint
from transpiler.checkpoint import folder as files
from transpiler.runtime.interpreter import Interpreter

pytestmark = pytest.mark.filterwarnings("ignore:Some ops mix", "ignore:When training")

AMP = {"amp": True, "amp_configs": {"use_pure_bf16": True}}
MERGE = {"gradient_merge": True, "gradient_merge_configs": {"k_steps": 2}}


def bad_step(run, value=np.inf):
    feed = run.case.feed(0)
    feed["x"][0, 0] = value
    return run.executor.run(run.main, feed, [run.values["loss"]])[0]


def test_a_signal_handler_cannot_cut_in(tmp_path, monkeypatch):
    refusals = []

    def handler(*_):
        for call in (save_checkpoint, load_checkpoint, lambda _, main: transpiler.state_dict(main)):
            with pytest.raises(CheckpointError, match="stop_requested") as refusal:
                call(tmp_path, run.main)
            refusals.append(str(refusal.value))

    previous = signal.signal(signal.SIGUSR2, handler)
    with after(1, case()) as run, monkeypatch.context() as patch:
        for owner, name in [(transpiler.accelerator(), "after_section"), (files, "flush")]:
            patch.setattr(owner, name, lambda *_: signal.raise_signal(signal.SIGUSR2))
        run.step(1)
        run.executor.run(transpiler.for_test(run.main), run.case.feed(0), [run.values["loss"]])
        save_checkpoint(tmp_path, run.main)
        assert load_checkpoint(tmp_path, run.main).step == 2
    signal.signal(signal.SIGUSR2, previous)
    for call in ("a training step", "an evaluation", "save_checkpoint"):
        assert any(f"in the middle of {call}" in refusal for refusal in refusals)


@pytest.mark.parametrize(
    "of", [case(), case(strategy=MERGE), case(noisy)], ids=["plain", "merge", "batch-norm"]
)
def test_after_ctrl_c_a_save_is_of_a_whole_step_or_is_refused(of, tmp_path, monkeypatch):
    plain, outcomes = Interpreter.run, set()

    def run_section(*arguments):
        plain(*arguments)
        if next(sections) == last:
            raise KeyboardInterrupt

    with after(1, of) as run:
        save_checkpoint(tmp_path, run.main)
        monkeypatch.setattr(Interpreter, "run", run_section)
        for last in itertools.count():  # noqa: B007
            load_checkpoint(tmp_path, run.main)
            before, sections = scope_of(), itertools.count()
            try:
                run.step(1)
                break
            except KeyboardInterrupt:
                now = scope_of()
            try:
                save_checkpoint(tmp_path / "after", run.main)
            except CheckpointError as error:
                assert "cut short" in str(error)
                outcomes.add("refused")
            else:
                now["learning_rate_0"] = before["learning_rate_0"]  # the scheduler sets it anew
                assert_equal(now, before)
                assert load_checkpoint(tmp_path / "after", run.main).step == 1
                outcomes.add("saved")
        save_checkpoint(tmp_path, run.main)
    assert outcomes == {"saved", "refused"}


@pytest.mark.parametrize("strategy", [{}, MERGE], ids=["plain", "merge"])
def test_a_bad_batch_does_not_replace_a_good_checkpoint(strategy, tmp_path):
    with after(2, case(strategy=strategy)) as run:
        save_checkpoint(tmp_path / "good", run.main)
        listed, weights = sorted(tmp_path.rglob("*")), run.weights()
        assert np.isfinite(bad_step(run))
        with pytest.raises(CheckpointError, match=r"made `linear_0\.w_0.* NaN or infinite"):
            save_checkpoint(tmp_path / "good", run.main)
        assert sorted(tmp_path.rglob("*")) == listed
        with pytest.warns(TranspileWarning, match=r"made `linear_0\.w_0.* NaN"):
            save_checkpoint(tmp_path / "to examine", run.main)
        assert load_checkpoint(tmp_path / "good", run.main).step == 2
        assert_equal(run.weights(), weights)


@pytest.mark.filterwarnings("error::transpiler.TranspileWarning")
def test_infinities_that_the_model_began_with_are_saved(tmp_path):
    def masked():
        logits = models.logits_of(models.trunk())
        start = paddle.nn.initializer.Assign(np.float32([0, 0, 0, -np.inf]))
        bias = paddle.create_parameter([4], "float32", "mask", default_initializer=start)
        return (paddle.nn.functional.softmax(logits + bias) * models.labels().astype("float32"))[
            :, 0
        ].mean()

    with after(0, case(masked, optimizer=lambda: paddle.optimizer.SGD(0.1))) as run:
        for step in range(2):
            run.step(step)
            save_checkpoint(tmp_path, run.main)
        assert load_checkpoint(tmp_path, run.main).step == 2
        assert run.weights()["mask"][3] == -np.inf and run.weights()["mask"][0] != 0


def test_a_skipped_step_changes_only_the_loss_scale():
    def state():
        return {k: v for k, v in scope_of().items() if not k.startswith(("@", "learning_rate"))}

    with after(1, case(noisy, strategy=AMP)) as run:
        before = state()
        bad_step(run, np.nan)
        assert transpiler.last_step(run.main).skipped
        assert_equal(state(), before)
        run.step(1)
        assert (state()["batch_norm1d_0.w_1"] != before["batch_norm1d_0.w_1"]).all()


def test_an_overflow_inside_a_window_spoils_nothing_and_can_be_saved(tmp_path):
    with after(2, case(noisy, strategy=AMP | MERGE)) as run:
        save_checkpoint(tmp_path, run.main)
        before = run.weights()
        bad_step(run, np.nan)
        save_checkpoint(tmp_path, run.main)
        run.step(3)
        assert transpiler.last_step(run.main).skipped
        assert_equal(run.weights(), before)
