"""Layers whose backward functions are not linear. As a script, it trains them on a job's ranks."""

import sys
import warnings
from functools import partial

import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.autograd import PyLayer

import transpiler
from tests.support.layers import Net, assert_trains_as_eager


def injecting(weight=lambda side, *more: paddle.ones_like(side)):
    """A function of `(x, side, *more)` that passes x on, and has `side` minimised too."""

    class Inject(PyLayer):
        @staticmethod
        def forward(context, x, side, *more):
            context.save_for_backward(side, *more)
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            side, *more = context.saved_tensor()
            return gradient, weight(side, *more), *[None] * len(more)

    return lambda *operands: Inject.apply(*operands)


def changing(change):
    """A function that passes x on, and the gradient through `change(gradient, x)`."""

    class Change(PyLayer):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            return change(gradient, *context.saved_tensor())

    return lambda x: Change.apply(x)


def with_bias(gradient_of_bias):
    class AddBias(PyLayer):
        @staticmethod
        def forward(context, x, bias):
            return x + bias

        @staticmethod
        def backward(context, gradient):
            return gradient, gradient_of_bias(gradient)

    return lambda n, h: AddBias.apply(h @ n.b.weight, n.b.bias)


def z_loss(n, h):
    return 0.3 * n.router(h).logsumexp(-1).square()


def balance(n, h):
    gates = F.softmax(n.router(h))
    return 3 * (F.one_hot(gates.argmax(-1), 3).mean(0) * gates.mean(0)).sum()


def side(of, weight=None):
    inject = injecting(weight) if weight else injecting()
    return lambda n, h: inject(n.b(h), of(n, h))


def on_rows(change):
    return lambda n, h: changing(change)(n.b(h))


def on_weight(change):
    return lambda n, h: h @ changing(change)(n.b.weight) + n.b.bias


def clipped(gradient, x):
    return gradient.clip(-0.02, 0.02)


def mean_side(n, h):
    return z_loss(n, h).mean()


def twice(n, h):
    h = injecting()(n.b(h), mean_side(n, h))
    return injecting()(changing(clipped)(h), balance(n, h))


PIPELINED = {
    "mean": side(mean_side, lambda _: paddle.ones([])),
    "sum": side(lambda n, h: 0.1 * z_loss(n, h).sum()),
    "balance": side(balance),
    "for each expert": side(lambda n, h: F.softmax(n.router(h)).square().mean(0)),
    "for each row": side(z_loss, lambda s: paddle.ones_like(s) / s.shape[0]),
    "weighted by a tensor": lambda n, h: injecting(lambda s, k: k * paddle.ones_like(s))(
        n.b(h), mean_side(n, h), n.strength
    ),
    "weighted by itself": side(mean_side, lambda s: 2 * s),
    "of a weight": side(lambda n, h: n.router.weight.square().sum()),
    "that the loss never meets": lambda n, h: (injecting()(h, mean_side(n, h)), n.b(h))[1],
    "twice": twice,
    "a term for each row": on_rows(lambda g, x: g + 0.05 * x.sign()),
    "clipped rows": on_rows(clipped),
    "normalised rows": on_rows(lambda g, x: 0.1 * F.normalize(g)),
    "a masked weight": on_weight(lambda g, w: paddle.where(w > 0, g, paddle.zeros_like(g))),
    "a bias": with_bias(lambda g: g.sum(0)),
    "a bias, from clipped rows": with_bias(lambda g: clipped(g, None).sum(0)),
}
ON_ALL_ROWS = {
    "a clipped weight": on_weight(clipped),
    "a decayed weight": on_weight(lambda g, w: g + 0.1 * w),
    "a clipped bias": with_bias(lambda g: clipped(g.sum(0), None)),
    "a bias, from the mean": with_bias(lambda g: g.mean(0)),
    "clipped by the norm": on_rows(lambda g, x: 0.1 * g / g.square().sum().sqrt()),
    "centred": on_rows(lambda g, x: g - g.mean(0)),
    "a term over the rows' number": on_rows(lambda g, x: g + 0.3 * x.sign() / x.shape[0]),
    "a term of all rows": on_rows(lambda g, x: g + 0.1 * x.mean(0)),
}


def model(middle):
    net = Net(middle, router=nn.Linear(4, 3))
    net.register_buffer("strength", paddle.full([], 0.7))
    return net


def errors(net, batch):
    return (net(batch[0]) - batch[1]).square()


def masked(net, batch):
    mask = (batch[1] > -0.5).astype("float32")
    return (errors(net, batch) * mask).sum() / mask.sum()


def counted_by_the_model(net, batch):
    each = errors(net, batch)
    return each.sum() / (each > 0.1).astype("float32").sum()


def assert_exact(middle, **options):
    """Returns the keys of the parameters that are not pipelined."""
    options = {"accumulate_steps": 3, "cuts": ["c"], **options}
    trainer, _ = assert_trains_as_eager(partial(model, middle), **options)
    return transpiler.layout(trainer).whole_batch


def scaled(**configs):
    """A loss scale that grows at each step, with no op in 16 bits."""
    configs = {"use_pure_bf16": True, "incr_every_n_steps": 1, **configs}
    return {"amp": True, "amp_configs": {"custom_black_list": ["matmul", "linear"], **configs}}


def wide(n, h):
    h = injecting()(h + n.down(changing(clipped)(F.gelu(n.up(h)))), mean_side(n, h))
    return changing(clipped)(n.b(h))


def on_replicas():
    for options in ({"loss": masked, **scaled()}, {"schedule_mode": "ZBH1", "recompute": True}):
        assert assert_exact(twice, **options) == []
    assert assert_exact(PIPELINED["sum"], loss=counted_by_the_model) == []
    assert "b.weight" in assert_exact(ON_ALL_ROWS["a clipped weight"], **scaled())


def on_tensor_ranks():
    def make():
        return Net(wide, router=nn.Linear(4, 3), up=nn.Linear(4, 512), down=nn.Linear(512, 4))

    warnings.filterwarnings("ignore", "tensor_degree=")
    trainer, _ = assert_trains_as_eager(make, tensor_degree=2, cuts=["c"], **scaled())
    place = transpiler.layout(trainer)
    assert place.whole_batch == []
    assert (4, 256) in place.parameters.values() or place.stages == [1]


if __name__ == "__main__":
    warnings.simplefilter("error", transpiler.TranspileWarning)
    for name in sys.argv[1:]:
        globals()[name]()
