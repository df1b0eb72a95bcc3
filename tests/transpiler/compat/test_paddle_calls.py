"""Paddle's own saving and loading where one process holds the whole model."""

import numpy as np
import paddle
import pytest

from passes.errors import CheckpointError
from tests.support import models
from tests.support.checkpointing import after, assert_equal, case
from transpiler import TranspileWarning, fleet  # noqa: F401 (importing fleet installs the hooks)


def test_save_writes_all_weights_and_warns_of_the_optimizer(tmp_path):
    path = str(tmp_path / "model")
    with after(1, case()) as run:
        weights = run.weights()
        with pytest.warns(TranspileWarning, match="not the optimizer's state"):
            paddle.static.save(run.main, path)
        assert_equal(paddle.static.load_program_state(path), weights)
        run.step(1)
        paddle.static.load(run.main, f"{path}.pdparams", run.executor)
        assert_equal(run.weights(), weights)
    with after(0, case(lambda: models.chain(3))) as run:
        before = run.weights()
        with pytest.raises(CheckpointError, match="lacks `linear_3"):
            paddle.static.load(run.main, path)
        assert_equal(run.weights(), before)


def test_set_program_state_takes_a_part_and_reports_the_rest():
    ones = {"linear_0.b_0": np.ones(models.WIDTH, "float32")}
    with after(0, case()) as run:
        expected = run.weights() | ones
        with pytest.warns(TranspileWarning, match="nothing named `head`"):
            paddle.static.set_program_state(run.main, ones | {"head": np.ones(1)})
        assert_equal(run.weights(), expected)


@pytest.mark.filterwarnings("error::passes.errors.TranspileWarning")
def test_plain_programs_are_left_alone(tmp_path):
    path = str(tmp_path / "model")
    with after(1, case()), after(1, case(), rank=None) as plain:
        paddle.static.save(plain.main, path)
        saved = {name: np.array(tensor) for name, tensor in plain.main.state_dict().items()}
        assert "linear_0.w_0_moment1_0" in paddle.static.load_program_state(path)
        plain.step(1)
        paddle.static.load(plain.main, path)
        assert_equal({name: np.array(t) for name, t in plain.main.state_dict().items()}, saved)
        with pytest.raises(AssertionError, match="shape does not match"):
            paddle.static.set_program_state(plain.main, {"linear_0.w_0": np.ones(1)})
