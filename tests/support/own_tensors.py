"""What a script does to its Layer beside a trainer. Each check takes a folder and a layout."""

import copy
import sys
import warnings
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import nn
from safetensors.numpy import save_file

import transpiler
from tests.support import layers
from tests.support.layers import Net, assert_same_weights, built, eager_step, vectors, weights_of

CHECKS = []
LAYOUTS = {
    "stages": {"cuts": ["b"]},
    "replicas": {},
    "tensors": {"tensor_degree": 2},
    "sharded stages": {"cuts": ["b"], "sharding": True},
    "sharded tensors": {"tensor_degree": 2, "sharding": True},
}


def check(function):
    CHECKS.append(function)
    return function


def wide(middle=lambda net, h: net.b(h), **attributes):
    """With matrices that tensor ranks split."""
    mlp = nn.Sequential(nn.Linear(4, 512), nn.Tanh(), nn.Linear(512, 4))
    return Net(lambda net, h: net.mlp(middle(net, h)), mlp=mlp, **attributes)


def adam(model):
    return paddle.optimizer.AdamW(0.02, epsilon=1e-3, parameters=model.parameters())


def step(trainer, number):
    replica, _, replicas = transpiler.layout(trainer)
    return trainer.step(
        layers.each(vectors(number), lambda a: np.array_split(a, replicas)[replica])
    )


class Pair:
    """A trainer, and a twin of its model that plain Paddle trains."""

    def __init__(self, layout, make=wide, optimizer=adam):
        self.twin, self.its_optimizer = built(make, optimizer)
        self.model, self.optimizer = built(make, optimizer)
        self.trainer = transpiler.parallelize(
            self.model, self.optimizer, vectors(0), accumulate_steps=2, **layout
        )
        self.both = (self.model, self.optimizer), (self.twin, self.its_optimizer)

    def step(self, number):
        step(self.trainer, number)
        eager_step(self.twin, self.its_optimizer, vectors(number))

    def assert_alike(self):
        assert_same_weights(transpiler.state_dict(self.trainer), weights_of(self.twin), 1e-3)


@check
def the_layer_saves_what_was_trained(folder, **layout):
    pair, path = Pair(layout), str(folder / f"{transpiler.world().rank}.pdparams")
    pair.step(0), pair.step(1)
    with pair.trainer.gathered():
        paddle.save(pair.model.state_dict(), path)
        loss = float(layers.eager_loss(pair.model, vectors(2)))
        moments = [each.numpy() for each in pair.optimizer.state_dict().values()]
    assert_same_weights(paddle.load(path, return_numpy=True), weights_of(pair.twin), 1e-3)
    assert loss == pytest.approx(pair.trainer.evaluate(vectors(2)), 1e-4)
    wanted = [each.numpy() for each in pair.its_optimizer.state_dict().values()]
    assert sum(np.abs(each).sum() for each in moments) == pytest.approx(
        sum(np.abs(each).sum() for each in wanted), 1e-3
    )
    pair.step(2)
    pair.assert_alike()


@check
def what_a_rank_lacks_takes_no_memory_and_cannot_be_read(folder, **layout):
    pair, path = Pair(layout), folder / f"kept{transpiler.world().rank}.pdparams"
    pair.step(0)
    held = transpiler.layout(pair.trainer).parameters
    for (key, own), twins in zip(pair.model.named_parameters(), pair.twin.parameters()):
        if held.get(key) == tuple(own.shape):
            np.testing.assert_allclose(own.numpy(), twins.numpy(), 1e-3, 1e-4)
            continue
        assert not own._is_initialized()
        path.write_text("older")
        for read in (own.numpy, own.sum, lambda: paddle.save(pair.model.state_dict(), str(path))):
            with pytest.raises(transpiler.TranspileError, match=r"gathered\(\)"):
                read()
        assert path.read_text() == "older"


@check
def the_scripts_writes_are_trained_on(folder, **layout):
    def make():
        net = wide(lambda net, h: net.b(h) * net.gain)
        net.register_buffer("gain", paddle.ones([4]))
        return net

    pair, other = Pair(layout, make), weights_of(make())
    other = transpiler.world().broadcast(other)
    writes = [
        lambda model: model.mlp[0].weight.set_value(other["mlp.0.weight"]),
        lambda model: model.gain.scale_(0.5),
        lambda model: model.c.bias.zero_(),
        lambda model: model.set_state_dict(other),
    ]
    for number, write in enumerate(writes):
        pair.step(number)
        with paddle.no_grad():
            write(pair.model), write(pair.twin)
    pair.step(0)
    pair.assert_alike()


@check
def an_adapter_is_merged_inside_gathered(folder, **layout):
    def make():
        middle = lambda net, h: net.b(h) + (0 if net.is_merged else h @ net.low @ net.high)  # noqa: E731
        net = wide(middle, is_merged=False)
        net.low, net.high = net.create_parameter([4, 2]), net.create_parameter([2, 4])
        net.b.weight.stop_gradient = True
        return net

    def merge(model):
        model.b.weight.set_value(model.b.weight + model.low @ model.high)
        model.is_merged = True

    pair = Pair(layout, make)
    pair.step(0)
    with pair.trainer.gathered():
        merge(pair.model), merge(pair.twin)
    wanted = float(layers.eager_loss(pair.twin, vectors(1)))
    assert pair.trainer.evaluate(vectors(1)) == pytest.approx(wanted, 1e-3)
    pair.step(1)
    pair.assert_alike()


@check
def two_trainers_train_one_layer(folder, **layout):
    pair = Pair(layout, optimizer=layers.sgd)
    others = [adam(each) for each in (pair.model, pair.twin)]
    second = transpiler.parallelize(pair.model, others[0], vectors(0))
    for number in range(2):
        pair.step(number)
        step(second, number), eager_step(pair.twin, others[1], vectors(number))
    pair.assert_alike()


@check
def weights_are_thawed_skipped_and_added(folder, **layout):
    def make():
        net = wide(lambda net, h: net.b(h) + (net.d(h) if net.uses else 0), d=nn.Linear(4, 4))
        net.uses, net.a.weight.stop_gradient = False, True
        return net

    pair = Pair(layout, make)
    changes = [
        lambda model, optimizer: setattr(model.a.weight, "stop_gradient", False),
        lambda model, optimizer: setattr(model, "uses", True),
        lambda model, optimizer: setattr(model, "uses", False),  # AdamW goes on moving it
        lambda model, optimizer: optimizer.clear_grad(False),
    ]
    for number, change in enumerate(changes):
        pair.step(number)
        for each in pair.both:
            change(*each)
    pair.step(0)
    pair.assert_alike()


@check
def a_resumed_run_has_the_rate_and_the_gradients_that_were_left(folder, **layout):
    def make():
        middle = lambda net, h: net.b(h) + (net.d(h) if net.uses else 0)  # noqa: E731
        return wide(middle, d=nn.Linear(4, 4), uses=True)

    first = Pair(layout, make)
    first.step(0)
    for _, optimizer in first.both:
        optimizer.set_lr(0.005)
    transpiler.save_checkpoint(folder / "resumed", first.trainer)
    model, optimizer = built(make, adam)
    model.uses = first.twin.uses = False
    trainer = transpiler.parallelize(model, optimizer, vectors(0), **layout)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The learning rate is now")
        transpiler.load_checkpoint(folder / "resumed", trainer)
    assert optimizer.get_lr() == 0.005
    step(trainer, 1), eager_step(first.twin, first.its_optimizer, vectors(1))
    assert_same_weights(transpiler.state_dict(trainer), weights_of(first.twin), 1e-3)


@check
def an_optimizer_may_be_given_a_state_later(folder, **layout):
    pair = Pair(layout)
    pair.step(0)
    with pair.trainer.gathered():
        saved = [copy.deepcopy(optimizer.state_dict()) for _, optimizer in pair.both]
    pair.step(1)
    for (_, optimizer), state in zip(pair.both, saved):
        optimizer.set_state_dict(state)
    pair.step(2)
    pair.assert_alike()


@check
def a_tensor_that_was_detached_follows_its_weight(folder, **layout):
    def make():
        net = wide(lambda net, h: net.b(h) + h @ net.seen)
        net.seen = net.a.weight.detach()
        return net

    pair = Pair(layout, make)
    pair.step(0), pair.step(1)
    pair.assert_alike()
    model = wide(lambda net, h: net.b(h) + net.row)
    model.row = model.a.weight.detach()[0]
    with pytest.raises(transpiler.TranspileError, match="share their memory"):
        transpiler.parallelize(model, adam(model), vectors(0), **layout)


@check
def a_lazy_reference_is_loaded_or_warned_of(folder, **layout):
    def start():
        with paddle.LazyGuard():
            reference = nn.Linear(4, 1)
        reference.weight.stop_gradient = reference.bias.stop_gradient = True
        loss = lambda model, batch: (model(batch[0]) - reference(batch[0])).square().mean()  # noqa: E731
        return reference, transpiler.parallelize(*built(wide), vectors(0), loss=loss, **layout)

    world, path = transpiler.world(), folder / "reference.safetensors"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step(start()[1], 0)
    assert any(world.all_gather(any("never loaded" in str(each.message) for each in caught)))
    if world.is_primary:
        save_file({"weight": np.zeros((4, 1), "float32"), "bias": np.ones(1, "float32")}, path)
    world.barrier()
    reference, trainer = start()
    transpiler.load_weights(trainer, path, layer=reference)
    wanted = (built(wide)[0](paddle.to_tensor(vectors(0)[0])) - 1).square().mean()
    assert trainer.evaluate(vectors(0)) == pytest.approx(float(wanted), 1e-4)
    step(trainer, 0)


@check
def ranks_that_write_different_values_are_told(folder, **layout):
    pair, world = Pair({}), transpiler.world()
    pair.model.c.bias.set_value(np.full(1, world.rank + 1, "float32"))
    if world.size > 1:
        with pytest.raises(transpiler.TranspileError, match=r"`c.bias` to different values"):
            step(pair.trainer, 0)
    assert transpiler.state_dict(pair.trainer)["c.bias"] == 1


if __name__ == "__main__":
    warnings.simplefilter("error", transpiler.TranspileWarning)
    warnings.filterwarnings("ignore", "tensor_degree=")
    transpiler.world().barrier()
    paddle.set_device("cpu")  # for the eager twins; the ranks keep their devices
    for each in CHECKS:
        print(each.__name__)
        each(Path(sys.argv[1]), **LAYOUTS[sys.argv[2]])
