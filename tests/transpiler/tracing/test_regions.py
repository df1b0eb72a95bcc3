"""Eager regions and own steps in one process. tests/multiprocess has them on real ranks."""

import traceback

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

import transpiler
from tests.support import layers, own_steps
from tests.support.layers import Net, assert_trains_as_eager, built, vectors, weights_of
from tests.support.regions import CASES, Wrapped, check, inside, on_the_mean

pytestmark = pytest.mark.filterwarnings("error::transpiler.TranspileWarning")

SCALED = {"use_pure_bf16": True, "init_loss_scaling": 128.0, "use_dynamic_loss_scaling": True}


@pytest.fixture(autouse=True)
def eager_mode():
    paddle.disable_static()


@pytest.mark.parametrize("name", CASES)
def test_it_trains_as_in_eager_mode(name):
    CASES[name]()


@pytest.mark.parametrize(
    "options",
    [
        {"recompute": True},
        {"schedule_mode": "ZBH1"},
        {"schedule_mode": "F-then-B", "accumulate_steps": 4},
        {"amp": True, "amp_configs": {"use_pure_bf16": True}, "tolerance": 0.1},
        {"amp": True, "amp_configs": SCALED, "tolerance": 0.1},
    ],
)
@pytest.mark.parametrize(
    "name", ["listed_sublayer_stays_pipelined", "hook_on_a_weight_with_two_uses"]
)
def test_with_each_strategy(name, options):
    CASES[name](**options)


def test_sizes_stay_known():
    def middle(net, h):
        image = h.reshape([-1, 1, 2, 2])
        again = F.interpolate(F.avg_pool2d(image, 2), paddle.shape(image)[2:])
        wide = again.tile(paddle.shape(h)[1:] // 4)
        assert wide.shape[1:] == [1, 2, 2] and paddle.shape(h)[1] == 4
        pairs = paddle.matmul(image, paddle.ones([1, 1, 2, 2]))
        sums = paddle.cumsum(paddle.ones_like(h)).reshape(h.shape) > 0
        return net.b((wide + pairs).reshape([pairs.shape[0], -1])) * sums.astype("float32")

    assert_trains_as_eager(lambda: Net(middle), eager=False)


@pytest.mark.parametrize(
    "mask",
    [
        lambda zeros, top: paddle.put_along_axis(zeros, top, 1, axis=1, broadcast=False),
        lambda zeros, top: paddle.put_along_axis(zeros, top, 1.0, axis=1),
        lambda zeros, top: paddle.put_along_axis(zeros, paddle.to_tensor([[0, 2]]), 1.0, axis=1),
        lambda zeros, top: paddle.scatter(zeros, dim=1, index=top, value=1.0),
    ],
)
def test_paddles_own_code_broadcasts_to_the_true_rows(mask):
    check(inside(lambda w, h: w.inner(h) * mask(paddle.zeros_like(h), h.topk(2)[1])))


def test_grouped_keys_whose_heads_a_reshape_leaves_open():
    def middle(net, h):
        q, k = (each(h).reshape([h.shape[0], 3, -1, 8]) for each in (net.q, net.k))
        return net.b(F.scaled_dot_product_attention(q, k, k).flatten(1)[:, ::24])

    assert_trains_as_eager(lambda: Net(middle, q=nn.Linear(4, 96), k=nn.Linear(4, 48)), eager=False)


def test_a_scratch_dict_needs_no_region():
    def middle(net, h):
        net.memo["h"] = net.b(h)
        out, net.memo = net.memo["h"], {}
        return out

    assert_trains_as_eager(lambda: Net(middle, memo={}), eager=False)


@pytest.mark.parametrize("eager", [False, True])
def test_a_trace_leaves_paddles_mark_of_a_first_call_as_eager_mode_does(eager):
    def middle(net, h):
        h = net.b(h) * (3.0 if net.a._built else 1.0)
        return net.d(h) if eager else h

    assert_trains_as_eager(lambda: Net(middle, d=Wrapped(on_the_mean)), eager=eager)


def test_flat_positions():
    def batch(step):
        return vectors(step)[0], np.array([3, 17, 9])

    check(Net, batch, loss=lambda m, b: m.a(b[0]).flatten().gather(b[1]).square().mean(), eager="")


def test_the_noise_of_a_traced_part_is_the_noise_that_the_region_sees():
    def loss(model, batch):
        noise = paddle.randn(batch[0].shape)
        found = model.b(model.a(noise))
        same = paddle.matmul(F.linear(noise, *model.a.parameters()), model.b.weight) + model.b.bias
        return (found - same).abs().sum() * (1 + abs(float(found.sum())))

    trainer = transpiler.parallelize(*built(Net), vectors(0), loss=loss, accumulate_steps=2)
    assert trainer.step(vectors(0)) < 1e-3


def test_an_error_has_the_users_traceback_and_changes_nothing():
    def code(w, h):
        w.calls += 1
        if len(h.numpy()) == 5:
            raise KeyError("five rows")
        return w.norm(w.inner(h))

    model, optimizer = built(inside(code, calls=int, norm=lambda: nn.BatchNorm1D(4)))
    trainer = transpiler.parallelize(model, optimizer, vectors(0), accumulate_steps=2)
    before = weights_of(model)
    with pytest.raises(KeyError, match="five rows") as raised:
        trainer.step(vectors(2))
    assert traceback.extract_tb(raised.tb)[-1].name == "code"
    layers.assert_same_weights(weights_of(model), before, 0)
    trainer.step(vectors(0))
    assert model.b.calls == 1 and model.b.inner.weight.grad is None


def test_predict_gives_what_a_region_returns():
    class Detector(Net):
        def forward(self, x, y=None):
            scores = super().forward(x).numpy()[:, 0]
            return {"kept": np.flatnonzero(scores > np.median(scores)), "most": float(scores.max())}

    model, _ = built(Detector)
    trainer = transpiler.parallelize(
        model, None, vectors(0)[:1], pipeline_degree=2, accumulate_steps=2
    )
    for step in range(3):
        found, wanted = (
            trainer.predict(vectors(step)[:1]),
            model(paddle.to_tensor(vectors(step)[0])),
        )
        assert found["kept"].tolist() == wanted["kept"].tolist()
        assert found["most"] == pytest.approx(wanted["most"])


def test_a_lazy_model_has_regions_too():
    with paddle.LazyGuard():
        model = Net(b=Wrapped(on_the_mean))
    trainer = transpiler.parallelize(model, layers.sgd(model), vectors(0), accumulate_steps=2)
    reference, optimizer = built(inside(on_the_mean))
    reference.set_state_dict(transpiler.state_dict(trainer))
    assert trainer.step(vectors(0)) == pytest.approx(
        layers.eager_step(reference, optimizer, vectors(0))
    )


def test_a_regions_state_takes_no_new_trace():
    def code(w, h):
        w.calls += 1
        return w.inner(h) * w.calls

    trainer = transpiler.parallelize(*built(inside(code, calls=int)), vectors(0))
    for step in range(3):
        trainer.step(vectors(step))
    assert trainer._programs._counts["step"] == 1


def test_gradient_merge_counts_each_step_once():
    make, merge = inside(on_the_mean), {"gradient_merge_configs": {"k_steps": 2}}
    (model, optimizer), (twin, its_optimizer) = (
        built(make, own_steps.OPTIMIZERS["muon"]) for _ in "ab"
    )
    trainer = transpiler.parallelize(model, optimizer, vectors(0), gradient_merge=True, **merge)
    for step in range(4):
        trainer.step(vectors(step))
        (layers.eager_loss(twin, vectors(step)) / 2).backward()
        if step % 2:
            its_optimizer.step(), its_optimizer.clear_grad()
    layers.assert_same_weights(weights_of(model), weights_of(twin))


@pytest.mark.parametrize("name", own_steps.OPTIMIZERS)
def test_an_optimizer_with_its_own_step(name, tmp_path):
    assert_trains_as_eager(Net, optimizer=own_steps.OPTIMIZERS[name])
    own_steps.assert_resumes(name, tmp_path / "saved", {}, {"accumulate_steps": 2})
