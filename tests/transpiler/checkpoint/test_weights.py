"""state_dict, set_state_dict and last_step in a world of one."""

import numpy as np
import paddle
import pytest
from paddle import nn

import transpiler
from passes.errors import CheckpointError
from tests.support import models
from tests.support.checkpointing import after, assert_close, assert_equal, case, scope_of
from transpiler import TranspileError, TranspileWarning, last_step, set_state_dict, state_dict


class Tied(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.second(paddle.tanh(self.first(x)))


def with_layer(make, call=lambda layer, x: layer(x)):
    layers = []

    def build():
        layers.append(make())
        return models.classify(call(layers[-1], models.features()))

    return case(build), layers


def test_training_goes_on_from_given_weights():
    sgd = case(optimizer=lambda: paddle.optimizer.SGD(0.1))
    with after(2, sgd, rank=None) as plain:
        given = plain.weights()
        plain.step(2)
        expected = plain.weights()
    with after(1, sgd) as run:
        assert set_state_dict(run.main, {k: v.astype("float64") for k, v in given.items()}) == []
        copies = state_dict(run.main)
        run.step(2)
        assert_equal(copies, given)
        assert_close(state_dict(run.main), expected)


def test_keys_of_a_layer_come_from_and_go_to_dynamic_paddle():
    with paddle.base.dygraph.guard():
        eager = Tied().state_dict()
        expected = {key: tensor.numpy() for key, tensor in eager.items()}
    tied, layers = with_layer(Tied)
    with after(0, tied) as run:
        set_state_dict(run.main, eager, layer=layers[0])
        assert_equal(state_dict(run.main, layer=layers[0]), expected)
        with pytest.raises(CheckpointError, match="one tied weight"):
            set_state_dict(run.main, expected | {"second.weight": np.ones((8, 8))}, layers[0])
        del expected["first.weight"]
        expected["second.weight"] = np.ones((8, 8))
        set_state_dict(run.main, expected, layers[0])
        assert (run.weights()["linear_0.w_0"] == 1).all()


def test_lstm_with_its_empty_placeholder(tmp_path):
    lstm, layers = with_layer(lambda: nn.LSTM(8, 8), lambda f, x: f(x.unsqueeze(1))[0][:, 0])
    with after(1, lstm) as run:
        weights = state_dict(run.main, layers[0])
        transpiler.save_checkpoint(tmp_path, run.main)
        set_state_dict(run.main, {k: v * 0 for k, v in weights.items() if v.size}, layers[0])
        assert not state_dict(run.main, layers[0])["weight_ih_l0"].any()
        transpiler.load_checkpoint(tmp_path, run.main)
        assert_equal(state_dict(run.main, layers[0]), weights)


def test_bad_weights_are_refused_and_extra_ones_reported():
    with after(0, case()) as run:
        before, last = scope_of(), "linear_2.b_0"
        zeros = {name: value * 0 for name, value in state_dict(run.main).items()}
        for weights, message in [
            ({k: v for k, v in zeros.items() if k != last}, f"missing `{last}`"),
            (zeros | {last: np.zeros(5)}, r"shape \[5\], but the model needs \[4\]"),
            (zeros | {last: "text"}, "holds no numbers"),
            (zeros | {last: run.values["loss"]}, "holds no numbers"),
            (zeros | {last: np.zeros(4, complex)}, "complex128"),
            ("model.pdparams", "Give a dict"),
        ]:
            with pytest.raises(CheckpointError, match=message):
                set_state_dict(run.main, weights)
        with pytest.raises(CheckpointError, match=r"Give a paddle.nn.Layer"):
            state_dict(run.main, layer="model")
        assert_equal(scope_of(), before)
        with pytest.warns(TranspileWarning, match="no weights named `head`"):
            assert set_state_dict(run.main, zeros | {"head": 1}) == ["head"]
        assert_equal(run.weights(), zeros)


def test_new_16_bit_weights_replace_the_optimizers_master_copy(tmp_path):
    def build():
        ones = paddle.ParamAttr("scale", nn.initializer.Constant(1))
        scale = paddle.static.create_parameter([models.WIDTH], "bfloat16", attr=ones)
        return models.classify(models.features() * scale.astype("float32"))

    halves = case(build, optimizer=lambda: paddle.optimizer.SGD(1e-3, multi_precision=True))
    with after(0, halves) as run:
        set_state_dict(run.main, state_dict(run.main) | {"scale": np.full(models.WIDTH, 3.0)})
        assert (scope_of()["scale_fp32_master_0"] == 3).all()
        transpiler.save_checkpoint(tmp_path, run.main)
        saved = scope_of()
    with after(0, halves) as run:
        transpiler.load_checkpoint(tmp_path, run.main)
        assert_equal(scope_of(), saved)
        assert (state_dict(run.main)["scale"] == 0x4040).all()


@pytest.mark.parametrize(
    "settings",
    [
        {"grad_clip": nn.ClipGradByGlobalNorm(0.01)},
        {"grad_clip": nn.ClipGradByNorm(0.01)},
        {"weight_decay": paddle.regularizer.L2Decay(0.5)},
        {"weight_decay": paddle.regularizer.L1Decay(0.5)},
    ],
)
def test_gradient_norm_is_before_clipping_and_decay(settings):
    with after(0, case(optimizer=lambda: paddle.optimizer.SGD(1.0)), rank=None) as plain:
        before = plain.weights()
        plain.step(0)
        norm = np.sqrt(sum(((before[k] - v) ** 2).sum() for k, v in plain.weights().items()))
    with after(0, case(optimizer=lambda: paddle.optimizer.SGD(1.0, **settings))) as run:
        with pytest.raises(TranspileError, match="Run the main program first"):
            last_step(run.main)
        run.step(0)
        report = last_step(run.main)
        assert dict(transpiler.layout(run.main)) == {"replica": 0, "stages": [0, 1], "replicas": 1}
    assert report.grad_norm == report["grad_norm"] == pytest.approx(norm, 1e-5)
    assert (report.loss_scale, report.skipped) == (1, False)
    assert report.busy_seconds > 0 and report.idle_seconds > 0


def test_an_overflow_is_reported_with_the_new_scale():
    configs = {"use_pure_bf16": True, "init_loss_scaling": 64.0, "decr_every_n_nan_or_inf": 1}
    with after(1, case()) as run:
        norm = last_step(run.main).grad_norm
    with after(1, case(strategy={"amp": True, "amp_configs": configs})) as run:
        assert tuple(last_step(run.main))[:3] == (pytest.approx(norm, 0.02), 64, False)
        feed = run.case.feed(1)
        run.executor.run(run.main, feed=feed | {"x": feed["x"] * np.nan})
        report = last_step(run.main)
        assert report.skipped and report.loss_scale == pytest.approx(64 * 0.8)
