"""Models that need eager regions, or batches with sides. Each case trains and compares."""

import random

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

import transpiler
from tests.support.layers import Net, adamw, assert_trains_as_eager, vectors

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def check(make, batch=vectors, eager=None, whole_batch=None, **options):
    """`eager` and `whole_batch` are the sublayers that the layout is to list."""
    options |= options.pop("force", {})
    trainer, reference = assert_trains_as_eager(make, batch, **options)
    layout = transpiler.layout(trainer)
    for wanted, keys in ((eager, layout.eager), (whole_batch, layout.whole_batch)):
        assert wanted is None or {key.split(".")[0] for key in keys} == set(wanted), keys
    return trainer, reference


class Wrapped(nn.Layer):
    def __init__(self, code, **attributes):
        super().__init__()
        self.inner, self.code = nn.Linear(4, 4), code
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, h):
        return self.code(self, h)


def inside(code, middle=lambda net, h: net.b(h), **makers):
    return lambda: Net(middle, b=Wrapped(code, **{name: make() for name, make in makers.items()}))


def normal(rng, *shape):
    return rng.normal(size=shape).astype("float32")


def hidden(model, x):
    return model.b(paddle.tanh(model.a(x)))


def on_the_mean(w, h):
    return w.inner(h) if h.mean() > 0 else w.inner(h * h)


@case
def branch_on_the_mean(**options):
    check(inside(on_the_mean), eager="b", whole_batch="bc", **options)


@case
def loss_on_the_host(**options):
    def loss(model, batch):
        out = model.c(hidden(model, batch[0]))
        ranks = np.argsort(out.detach().numpy(), axis=0).astype("float32")
        return ((out - batch[1]).square() * paddle.to_tensor(ranks)).mean()

    check(Net, loss=loss, eager="", whole_batch="", **options)


@case
def listed_sublayer_stays_pipelined(**options):
    make = inside(lambda w, h: F.gelu(w.inner(h)))
    check(make, eager="b", whole_batch="", force={"eager": ["b"]}, **options)


@case
def listed_sublayer_that_mixes_rows(**options):
    make = inside(lambda w, h: w.inner(h - h.mean(0)))
    check(make, eager="b", whole_batch="bc", force={"eager": ["b"]}, **options)


@case
def check_of_each_row_stays_pipelined(**options):
    def code(w, h):
        if paddle.isnan(h).any():
            raise ValueError("NaN")
        return w.inner(h)

    check(inside(code), eager="b", whole_batch="", **options)


@case
def rare_branch_that_mixes_rows(**options):
    def batch(step):
        x, y = vectors(step)
        x[-1] = 50 * np.sign(x[-1]) if step == 2 else x[-1]
        return x, y

    def code(w, h):
        return w.inner(h / h.abs().max()) if (h.abs() > 10).any() else w.inner(h)

    def loss(model, batch):
        return F.mse_loss(model.c(model.b(model.norm(model.a(batch[0])))), batch[1])

    class Counted(nn.Layer):
        def __init__(self):
            super().__init__()
            self.register_buffer("steps", paddle.zeros([]))

        def forward(self, h):
            if self.training:
                self.steps = self.steps + 1
            return h

    def make():
        return Net(b=Wrapped(code), norm=Counted())

    trainer, _ = check(make, batch, loss=loss, eager="b", **options)
    assert "b.inner.weight" in transpiler.layout(trainer).whole_batch


@case
def size_that_the_data_decide(**options):
    def code(w, h):
        return w.inner(h)[:, : 1 + int(h.numpy().sum() * 1e3) % 4]

    check(inside(code, lambda net, h: h * net.b(h).mean(1, keepdim=True)), steps=4, **options)


@case
def result_that_changes_its_form(**options):
    def code(w, h):
        return w.inner(h) if h.numpy().shape[0] > 6 else None

    def middle(net, h):
        return h if (out := net.b(h)) is None else out

    check(inside(code, middle), **options)


@case
def weight_that_is_used_late(**options):
    def loss(model, batch):
        out = hidden(model, batch[0])
        if out.numpy().shape[0] < 6:
            out = model.c(paddle.matmul(out, model.a.weight))
        return (out - batch[1]).square().mean()

    check(Net, loss=loss, optimizer=adamw, steps=4, **options)


class Experts(nn.Layer):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(4, 12)
        self.experts = nn.LayerList(nn.Linear(4, 4) for _ in range(12))

    def forward(self, h):
        gates, chosen = F.softmax(self.router(h)).topk(1)
        out = paddle.zeros_like(h)
        for number in paddle.unique(chosen).tolist():
            rows = paddle.nonzero(chosen[:, 0] == number)[:, 0]
            out = out.index_add(rows, 0, self.experts[number](h[rows]) * gates[rows])
        return out


@case
def idle_experts_keep_still(**options):
    check(lambda: Net(b=Experts()), optimizer=adamw, eager="b", steps=4, **options)


@case
def statistics_inside_a_region(**options):
    def code(w, h):
        if w.training:
            w.seen = 0.5 * w.seen + float(h.numpy().mean())
        return w.norm(w.inner(h)) + w.seen

    def make():
        net = Net(b=Wrapped(code, norm=nn.BatchNorm1D(4)))
        net.b.register_buffer("seen", paddle.zeros([4]))
        return net

    check(make, tolerance=1e-3, **options)


@case
def counter_and_generators(**options):
    def code(w, h):
        w.calls += 1
        return w.inner(h) * (w.calls + w.rng.random() + random.random())

    def make():
        random.seed(0)
        return inside(code, calls=int, rng=lambda: np.random.default_rng(0))()

    trainer, reference = check(make, eager="b", **options)
    assert trainer._programs.model.b.calls == reference.b.calls == 4


@case
def generator_of_two_sublayers(**options):
    def noisy(w, h):
        return w.inner(h) * (0.5 + np.random.rand())

    def make():
        np.random.seed(0)
        return Net(a=Wrapped(noisy), b=Wrapped(noisy))

    check(make, **options)


@case
def counter_that_only_counts(**options):
    def loss(model, batch):
        model.calls += 1
        return model(*batch)

    trainer, _ = check(lambda: Net(calls=0), loss=loss, eager="", whole_batch="", **options)
    assert trainer._programs.model.calls == 4


@case
def counter_that_is_read_earlier(**options):
    def loss(model, batch):
        value = model(batch[0] * (2 if model.calls > 1 else 1), batch[1])
        model.calls += 1
        return value

    check(lambda: Net(calls=0), loss=loss, **options)


@case
def features_from_hooks(**options):
    def make():
        net = Net(features=[])
        net.a.register_forward_post_hook(lambda _, __, out: net.features.append(out))
        return net

    def loss(model, batch):
        model.features.clear()
        own = []
        hook = model.b.register_forward_post_hook(lambda _, __, out: own.append(out))
        value = model(*batch)
        hook.remove()
        return value + float(value) * sum(each.square().mean() for each in (*model.features, *own))

    check(make, loss=loss, **options)


@case
def side_loss_that_a_region_keeps(**options):
    def code(w, h):
        w.side = h.square().mean() * float(h.numpy().max())
        return w.inner(h)

    check(inside(code), loss=lambda model, batch: model(*batch) + model.b.side, **options)


@case
def hook_on_a_value_with_two_uses(**options):
    def code(w, h):
        if not h.stop_gradient:
            h.register_hook(lambda gradient: gradient / gradient.norm())
        return w.inner(h)

    check(inside(code, lambda net, h: h + net.b(h)), **options)


@case
def hook_on_a_weight_with_two_uses(**options):
    def make():
        net = Net(lambda net, h: net.b(net.b(h).tanh()))
        net.b.weight.register_hook(lambda gradient: gradient / gradient.norm())
        return net

    check(make, **options)


def scaled_by_the_host(h):
    return h / float(np.std(h.numpy()))


@case
def helper_function_is_a_region_by_itself(**options):
    check(lambda: Net(lambda net, h: net.b(scaled_by_the_host(h))), eager="", **options)


@case
def argument_changed_in_place(**options):
    def code(w, h):
        h[:, 0] = float(h.numpy().max())
        return w.inner(h)

    check(inside(code, lambda net, h: net.b(k := h * 2) + k), **options)


@case
def derivatives(**options):
    def loss(model, batch):
        x = batch[0].detach()
        x.stop_gradient = False
        u = model.c(paddle.tanh(model.a((paddle.full([], 3.0) * x).sin() + x)))
        for _ in range(2):
            (u,) = paddle.grad(u, x, create_graph=True)
        return (u - 1).square().mean()

    check(Net, loss=loss, tolerance=1e-3, **options)


@case
def penalty_through_a_constant(**options):
    def loss(model, batch):
        x = batch[0].detach()
        x.stop_gradient = False
        u = (paddle.arange(4.0) * model.a(x)).sin() * x
        return paddle.grad(u, x, create_graph=True)[0].square().mean()

    check(Net, loss=loss, tolerance=1e-3, **options)


def with_lengths(step):
    x, _ = vectors(step)
    return x, np.minimum(np.arange(len(x))[::-1] + 1, 1 + step % 4)


@case
def longest_row(**options):
    def loss(model, batch):
        longest = int(batch[1].max())
        kept = (paddle.arange(longest) < batch[1][:, None]).astype("float32")
        return (hidden(model, batch[0])[:, :longest] * kept).square().mean()

    check(Net, with_lengths, loss=loss, steps=5, eager="", whole_batch="", **options)


@case
def branch_on_the_mask(**options):
    def loss(model, batch):
        out = hidden(model, batch[0])
        return (out if (batch[1] > 1).all() else out + 1).square().mean()

    def batch(step):
        x, _ = vectors(step)
        return x, np.where(np.arange(len(x)) == len(x) - 1, 1 + step % 2, 3)

    check(Net, batch, loss=loss, eager="", whole_batch="", force={"eager": False}, **options)


@case
def two_sets_of_points(**options):
    def batch(step):
        return vectors(step)[0], normal(np.random.default_rng(step), (3, 8, 4)[step % 3], 4)

    def loss(model, batch):
        return (
            hidden(model, batch[0]).square().mean()
            + (hidden(model, batch[1]) - 1).square().sum() / 9
        )

    check(Net, batch, loss=loss, eager="", whole_batch="", **options)


@case
def boxes_for_each_row(**options):
    def batch(step):
        x, rng = vectors(step)[0], np.random.default_rng(step)
        return x, [{"boxes": normal(rng, (row + step) % 3, 4)} for row in range(len(x))]

    def loss(model, batch):
        out, total = hidden(model, batch[0]), 0
        for row, own in enumerate(batch[1]):
            if len(boxes := own["boxes"].numpy()):
                total += (out[row] - paddle.to_tensor(boxes[0])).square().sum()
        return total / len(out)

    check(Net, batch, loss=loss, eager="", whole_batch="", **options)
