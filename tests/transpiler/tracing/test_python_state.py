"""Whatever Python value a trace has read, a change of it between steps takes effect."""

import contextvars
import os
import types

import numpy as np
import paddle
import pytest

import transpiler
from tests.support import layers
from tests.support.layers import LanguageModel, Net, assert_trains_as_eager, built, vectors
from transpiler.tracing.python_state import PythonState

pytestmark = pytest.mark.filterwarnings("error::transpiler.TranspileWarning")
FACTOR = contextvars.ContextVar("factor")


@pytest.fixture(autouse=True)
def eager_mode():
    paddle.disable_static()


def nested(depth):
    return types.SimpleNamespace(**{"inner": nested(depth - 1)} if depth else {"factor": 1.0})


def innermost(settings):
    return innermost(settings.inner) if hasattr(settings, "inner") else settings


def package():
    outer, outer.inner = types.ModuleType("outer"), types.ModuleType("outer.inner")
    return outer


# What to keep on the Layer, how the model reads a factor from it, and how the script sets that.
PLACES = {
    "far away": (
        lambda: nested(9),
        lambda kept: innermost(kept).factor,
        lambda kept, new: setattr(innermost(kept), "factor", new),
    ),
    "a submodule": (
        package,
        lambda kept: kept.inner.factor,
        lambda kept, new: setattr(kept.inner, "factor", new),
    ),
    "a long list": (
        lambda: [1.0] * 10_000,
        lambda kept: kept[9000],
        lambda kept, new: kept.__setitem__(9000, new),
    ),
    "a large array": (
        lambda: np.ones(400_000),
        lambda kept: float(kept[9000]),
        lambda kept, new: kept.__setitem__(9000, new),
    ),
    "a large tensor": (
        lambda: [paddle.ones([400_000])],
        lambda kept: float(kept[0].numpy()[9000]),
        lambda kept, new: kept[0].set_value(paddle.full([400_000], new)),
    ),
    "an attribute of a tensor": (
        lambda: paddle.nn.Linear(1, 1),
        lambda kept: kept.weight.factor,
        lambda kept, new: setattr(kept.weight, "factor", new),
    ),
    "a context variable": (lambda: None, lambda _: FACTOR.get(), lambda _, new: FACTOR.set(new)),
    "the environment": (
        lambda: None,
        lambda _: float(os.getenv("FACTOR")),
        lambda _, new: os.environ.update(FACTOR=str(new)),
    ),
    "a file": (
        lambda: None,
        lambda _: float(np.load("factor.npy")),
        lambda _, new: np.save("factor.npy", new),
    ),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_change_is_seen_in(place, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path), monkeypatch.setenv("FACTOR", "")
    make, read, write = PLACES[place]

    def model():
        net = Net(lambda net, h: net.b(h) * read(net.kept), kept=make())
        write(net.kept, 1.0)
        return net

    between = lambda net, optimizer, step: write(net.kept, 2.0 + step)  # noqa: E731
    assert_trains_as_eager(model, between=between, steps=2, pipeline_degree=1)


def test_an_item_that_moves_to_the_next_list_is_seen():
    def model():
        return Net(lambda net, h: net.b(h) * sum(net.active), active=[1], waiting=[2, 3])

    between = lambda net, optimizer, step: net.active.append(net.waiting.pop(0))  # noqa: E731
    assert_trains_as_eager(model, between=between, steps=2)


def test_data_that_is_only_counted_is_not_read_at_each_step():
    rows, images = [[0]] * 10_000, np.zeros(400_000)
    count = lambda: len(rows) + images.shape[0]  # noqa: E731
    state = PythonState({"count": count})
    with state.discovering():
        count()
    rows[5], images[5] = [1], 1
    assert state.change_that_matters() is None
    rows.append([])
    assert state.change_that_matters() == "rows"


def test_what_only_a_backward_function_reads_is_seen():
    settings = types.SimpleNamespace(strength=1.0)

    class Reversed(paddle.autograd.PyLayer):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, gradient: -settings.strength * gradient)

    def model():
        settings.strength = 1.0
        return Net(lambda net, h: net.b(Reversed.apply(h)))

    assert_trains_as_eager(model, between=lambda *_: setattr(settings, "strength", 3.0))


@pytest.mark.parametrize("keeps_a_table", [False, True])
def test_what_a_step_changes_once_stays_changed(keeps_a_table):
    """As rotary angles do whose base grows with the longest text so far."""

    def loss(model, batch):
        if (length := batch["tokens"].shape[1]) > model.longest:
            model.longest = length
            model.angles = paddle.arange(12.0) / length if keeps_a_table else None
        angles = model.angles if keeps_a_table else paddle.arange(12.0) / model.longest
        return (model.table(batch["tokens"]) * angles[:length, None].sin()).square().mean()

    def make():
        model = LanguageModel(0)
        model.longest = 0
        return model

    batch = lambda step: layers.tokens(step, length=(6, 9, 4, 7)[step])  # noqa: E731
    trainer, _ = assert_trains_as_eager(make, batch, loss=loss, steps=4, pipeline_degree=1)
    assert trainer._programs.model.longest == 9


def test_the_rows_of_an_earlier_batch_need_a_region():
    def middle(net, h):
        net.most = max(net.most, h.shape[0])
        return net.b(h) / net.most

    with pytest.raises(transpiler.TranspileError, match=r"`model.most` keeps one batch's size"):
        transpiler.parallelize(*built(lambda: Net(middle, most=0)), vectors(0), eager=False)
    assert_trains_as_eager(lambda: Net(middle, most=0), lambda step: vectors(step, (4, 8, 6)[step]))
