"""Code that a trace could get wrong either trains as in eager mode, by itself or as a region."""

import functools
import gc
import inspect
import itertools
import random
import time
import types

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from paddle.distributed.fleet.utils import recompute
from paddle.tensor.math import add_ as imported_add_

import transpiler
from tests.support.layers import Net, assert_trains_as_eager, built, vectors, weights_of

pytestmark = pytest.mark.filterwarnings("error::transpiler.TranspileWarning")
WORKS, REFUSED, SCALE, COUNT = [], [], None, 0
# What the first do cannot be undone after a trial. The others have no result to compare with.
ALWAYS_REFUSED, RANDOM = ("iterator", "iterator_of_a_list", "replaced_data"), ("clock", "seeding")


def works(function):
    WORKS.append(function)
    return function


def refused(words):
    """The line that it must name ends in `# here`."""
    return lambda function: REFUSED.append((function, words)) or function


def net_for(middle):
    net = Net(middle, calls=0, cache=None, history=[], rng=np.random.default_rng(0))
    net.constant, net.same_weight = paddle.arange(4.0), [net.b.weight]
    net.register_buffer("average", paddle.ones([4]))
    net.counter, net.b.weight.note = itertools.count(1), "mine"
    net.slotted, net.factors = Slotted(), iter([1] * 9)
    return net


class Slotted:
    __slots__ = ("calls",)

    def __init__(self):
        self.calls = 0


class Cube(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, x, factor):
        context.save_for_backward(x)
        context.factor, context.doubled = factor, x * 2
        return x * x * x

    @staticmethod
    def backward(context, gradient):  # not the derivative, on purpose
        return gradient * (context.saved_tensor()[0] * context.factor + context.doubled)


@works
def in_place_ops(net, h):
    k = alias = net.b(h) * 1
    k.add_(h)
    k[:, 0] = 0
    k[:, 1] = h[:, 2]
    k.scale_(0.5).unsqueeze_(1)
    F.relu_(k)
    total = paddle.zeros_like(h)
    total.add_(alias.squeeze(1))
    total[h > 0.5] = 2.0
    return total + paddle.empty_like(h).fill_(0.5) + paddle.ones_like(h).zero_()


@works
def stopped_gradients(net, h):
    with paddle.no_grad():
        k = net.b(h)
    peak = net.b.weight.abs().max().item()
    return net.b(h) * k * peak + h.data / (1 + peak) + net.b(h).detach()


@works
def changes_that_autodiff_does_not_see(net, h):
    k, other = net.b(h) + h, h + 1
    with paddle.no_grad():
        k.clip_(-0.3, 0.3)
    other.data = paddle.sign(h)
    return k * other


@works
def weight_frozen_for_one_use(net, h):
    net.b.weight.stop_gradient = True
    k = net.b(h)
    net.b.weight.stop_gradient = False
    return k * net.b(h)


@works
def gradient_without_a_graph(net, h):
    (slope,) = paddle.grad(net.b(h).square().sum(), h, retain_graph=True)
    return net.b(h) * slope


@works
def arrays_copies_and_views(net, h):
    ramp, copy = np.arange(4, dtype="float32"), paddle.to_tensor(h)
    with paddle.amp.auto_cast():
        k = ramp * net.b(h) + h * ramp
    return k.view([-1, 2, 2]).view_as(h) * copy


@works
def captured_tensors(net, h):
    weight = net.same_weight[0]
    penalty = sum((p * p).sum() for p in net.b.parameters()) + weight.T.abs().mean()
    return (SCALE * h @ (weight * 2)) * SCALE * net.constant * penalty * float(SCALE.numpy()[1])


@works
def sizes_as_numbers(net, h):
    rows, width = h.shape
    assert isinstance(rows, int) and isinstance(h, paddle.Tensor) and h.shape == [len(h), 4]
    assert np.isscalar(rows) and not paddle.is_tensor(rows)
    flat = abs(-rows) / rows * net.b(h).reshape([rows, 2, width // 2]) + paddle.ones((rows, 1, 1))
    return flat.reshape([h.size // 4, h.size(1)]) / np.prod(h.shape[1:])


@works
def branch_on_rows(net, h):
    return net.b(h) * (2 if h.shape[0] > 7 else 1) / float(h.shape[0])


@works
def py_layer_and_recompute(net, h):
    return Cube.apply(recompute(net.b, h), factor=3.0)


@works
def moving_buffers(net, h):
    before = net.average
    net.average = net.average * 0.5 + net.b.bias.detach()
    net.register_buffer("average", net.average + 0.1)
    return net.b(h) * net.average + before


@works
def buffer_changed_in_place(net, h):
    with paddle.no_grad():
        net.average.scale_(0.5).add_(net.b.bias)
    return net.b(h) * net.average


@works
def caches_and_modes(net, h):
    if net.cache is None:
        net.cache = paddle.eye(4) * 2
    net.last = h
    return net.b(net.last) @ net.cache * (1 if net.training else 3) * cached_ones()


@works
def questions_about_the_mode(net, h):
    assert paddle.in_dynamic_mode() and net.b.weight.name.startswith("linear_")
    assert getattr(net.b.weight, "note", None) == "mine"
    k = doubled(net.b(h))
    return paddle.static.nn.cond(net.b.weight.sum() > -100, lambda: k / 3, lambda: -k)


@works
def exact_numbers(net, h):
    words = paddle.arange(4) * 12345 + 7
    hashed, whole = (
        (words * 2654435761 + 97) % 61,
        paddle.floor((words * 41).astype("float32") / 41),
    )
    return net.b(h) * ((hashed - words).astype("float32") + whole) / 61


@works
def state_computed_from_other_state(net, h):
    with paddle.no_grad():
        net.average.add_(paddle.ones([4]) * net.training)
    return net.b(h) * paddle.exp(-0.5 * net.average)


@works
def result_written_to_out(net, h):
    signs = paddle.zeros_like(h)
    paddle.add(h.detach().sign(), net.constant, out=signs)
    return net.b(h) * signs


@works
def reparametrised_draw(net, h):
    return paddle.distribution.Normal(net.b(h), paddle.full_like(h, 1e-7)).rsample()


@paddle.jit.to_static(full_graph=True)
def doubled(x):
    return x * 2


@functools.cache
def cached_ones():
    return paddle.ones([4])


@refused("tensor's value")
def branch_on_data(net, h):
    return h if h.sum().item() > 0 else -h  # here


@refused("tensor's value")
def weight_in_numpy(net, h):
    return h * float(net.same_weight[0].numpy().max())  # here


@refused("tensor's value")
def branch_on_selected_size(net, h):
    return h if h[h > 0].shape[0] > 3 else -h  # here


@refused("tensor's value")
def value_as_an_array(net, h):
    return h * np.asarray(h).max()  # here


@refused("model.slotted.calls")
def counter_in_a_slot(net, h):
    net.slotted.calls += 1  # here
    return h


@refused("model.factors")
def iterator_of_a_list(net, h):
    return h * next(net.factors)  # here


@refused("initialiser")
def initialising(net, h):
    nn.initializer.Constant(1.0)(net.b.bias)  # here
    return net.b(h)


@refused("other memory")
def replaced_data(net, h):
    net.b.bias.data = net.b.bias * 0.5  # here
    return net.b(h)


@refused("`model.calls` changes")
def late_counter(net, h):
    net.calls += 1  # here
    return h * (2 if net.calls > 100 else 1)


@refused("`COUNT` changes")
def global_counter(net, h):
    global COUNT
    COUNT += 1  # here
    return h


@refused("model.history")
def growing_list(net, h):
    net.history.append(h)  # here
    return h


@refused("Python's `random`")
def rare_random_branch(net, h):
    skips = random.random() < 1e-9  # here
    return h if skips else net.b(h)


@refused("`np.random`")
def numpy_noise(net, h):
    return h + paddle.to_tensor(np.random.rand(4).astype("float32"))  # here


@refused("model.counter")
def iterator(net, h):
    return h * min(next(net.counter), 1)  # here


@refused("second call")
def clock(net, h):
    return h * (time.perf_counter() % 1)  # here


@refused("second call")
def carried_tensor(net, h):
    if net.cache is None:
        net.cache = net.b.bias.detach()
    return h + net.cache  # here


@refused("has no `grad`")
def question_about_gradients(net, h):
    return h * (2 if hasattr(h, "grad") else 1)  # here


@refused("Seed before")
def seeding(net, h):
    paddle.seed(3)  # here
    return h + paddle.rand([4])


@refused("gradient hook")
def activation_hook(net, h):
    h.register_hook(lambda gradient: gradient * 3)  # here
    return h


@refused("shares its memory")
def change_through_a_view(net, h):
    k = net.b(h)
    k[:, :2].add_(h[:, 2:])  # here
    return k


@refused("does not perform inplace")
def in_place_under_another_name(net, h):
    imported_add_(h := h * 2, h)  # here
    return h


@refused("number of rows")
def loop_over_rows(net, h):
    return paddle.stack([h[row] for row in range(h.shape[0])])  # here


@refused("free")
def iteration_over_rows(net, h):
    return paddle.stack([row * 2 for row in h])  # here


@refused("depends on the data")
def iteration_over_a_selection(net, h):
    return h + sum(each for each in paddle.nonzero(h[:, 0] < 2)[:, 0])  # here


@refused("passes through `out=`")
def gradient_through_out(net, h):
    return paddle.add(h, h, out=paddle.zeros_like(h))  # here


def divide_by_rows(x):
    return x / x.shape[0]


# As if it were one of Paddle's functions, which see -1 for a free size.
paddles_own = types.FunctionType(
    divide_by_rows.__code__.replace(co_filename=paddle.__file__), {"__name__": "paddle.new"}
)


@refused("take it for -1")
def paddle_misreads_a_size(net, h):
    return paddles_own(h)  # here


@pytest.fixture(autouse=True)
def eager_mode():
    global SCALE
    paddle.disable_static()
    SCALE = paddle.to_tensor([1.0, 0.5, 0.2, 0.1])


@pytest.mark.parametrize("middle", WORKS)
def test_it_trains_as_in_eager_mode(middle):
    assert_trains_as_eager(lambda: net_for(middle))


@pytest.mark.parametrize(("middle", "words"), REFUSED)
def test_without_regions_it_is_refused_at_its_line(middle, words):
    model, optimizer = built(lambda: net_for(middle))
    lines, first = inspect.getsourcelines(middle)
    line = first + next(index for index, text in enumerate(lines) if text.endswith("# here\n"))
    before = weights_of(model)
    options = {} if middle.__name__ in ALWAYS_REFUSED else {"eager": False}
    with pytest.raises(transpiler.TranspileError, match=words) as refusal:
        transpiler.parallelize(model, optimizer, vectors(0), accumulate_steps=2, **options)
    assert f"test_eager_code.py:{line}: " in str(refusal.value)
    assert (model.calls, model.cache, model.history, COUNT) == (0, None, [], 0)
    assert paddle.in_dynamic_mode() and weights_of(model).keys() == before.keys()


@pytest.mark.parametrize("middle", [m for m, _ in REFUSED if m.__name__ not in ALWAYS_REFUSED])
def test_as_a_region_it_trains_as_in_eager_mode(middle, monkeypatch):
    def make():
        np.random.seed(0)
        return net_for(middle)

    monkeypatch.setitem(globals(), "COUNT", 0)
    if middle.__name__ in RANDOM:
        trainer = transpiler.parallelize(*built(make), vectors(0), accumulate_steps=2)
        assert np.isfinite(trainer.step(vectors(0)))
    else:
        assert_trains_as_eager(make)


def test_a_hook_on_a_parameter_needs_a_region_until_it_is_removed():
    model, optimizer = built(Net)
    hook = model.b.weight.register_hook(lambda gradient: gradient.clip(-5, 5))
    with pytest.raises(transpiler.TranspileError, match=r"test_eager_code.py:\d+: `b.weight` has"):
        transpiler.parallelize(model, optimizer, vectors(0), eager=False)
    hook.remove()
    transpiler.parallelize(model, optimizer, vectors(0), eager=False)
    assert model.b.weight.grad is None


class Counting(Cube):
    calls = 0

    @staticmethod
    def backward(context, gradient):
        Counting.calls += 1
        return gradient * Counting.calls


def test_a_py_layers_backward_is_checked_too():
    model, optimizer = built(lambda: Net(lambda net, h: Counting.apply(h, 1.0)))
    with pytest.raises(
        transpiler.TranspileError, match=r"test_eager_code.py:\d+: `Counting.calls`"
    ):
        transpiler.parallelize(model, optimizer, vectors(0), eager=False)

    def make():
        Counting.calls = 0
        return Net(lambda net, h: Counting.apply(h, 1.0))

    assert_trains_as_eager(make)


COLLECTIONS = []


def test_what_the_garbage_collector_runs_is_not_the_models():
    gc.callbacks.append(note := lambda phase, info: COLLECTIONS.append(phase))
    try:
        transpiler.parallelize(*built(Net), vectors(0))
    finally:
        gc.callbacks.remove(note)
    assert COLLECTIONS


def test_hooks_and_weight_norm():
    def make():
        net = Net()
        nn.utils.weight_norm(net.b)
        net.a.register_forward_post_hook(lambda layer, inputs, result: result * 2)
        return net

    assert_trains_as_eager(make)


def test_a_gradient_penalty_stays_pipelined_and_can_be_evaluated():
    def loss(model, batch):
        x = batch[0].detach()
        x.stop_gradient = False
        (slope,) = paddle.grad(model(x).sum(), x, create_graph=True)
        return model(*batch) + (slope.square().sum(1) - 1).square().mean()

    trainer, _ = assert_trains_as_eager(Net, loss=loss, cuts=["b"])
    assert transpiler.layout(trainer).whole_batch == []


def test_a_loss_of_paddles_that_divides_by_the_rows():
    def loss(model, batch):
        logits = model.b(model.a(batch[0]))
        return F.kl_div(F.log_softmax(logits), F.softmax(batch[0]), "batchmean")

    assert_trains_as_eager(Net, loss=loss)
