"""Optimizers with a `step` of their own, written as users write them."""

import numpy as np
import paddle
from paddle import nn

import transpiler
from tests.support import layers
from tests.support.layers import Net, built, vectors


class Lion(paddle.optimizer.Optimizer):
    """Its state is in a dict, and it counts its steps in Python."""

    def __init__(self, rate, parameters, grad_clip=None):
        super().__init__(rate, parameters, grad_clip=grad_clip)
        self.state, self.steps = {}, 0

    @paddle.no_grad()
    def step(self):
        self.steps += 1
        pairs = [(p, p.grad) for p in self._parameter_list if p.grad is not None]
        for p, gradient in self._grad_clip(pairs) if self._grad_clip else pairs:
            own = self.state.setdefault(id(p), {"average": paddle.zeros_like(p)})
            direction = paddle.tanh(10 * (0.9 * own["average"] + 0.1 * gradient))
            p.set_value(p * 0.99 - self.get_lr() / self.steps**0.5 * direction)
            own["average"] = 0.8 * own["average"] + 0.2 * gradient


class Muon(paddle.optimizer.Optimizer):
    """It needs whole matrices, and keeps accumulators."""

    @paddle.no_grad()
    def step(self):
        for p in (each for each in self._parameter_list if each.grad is not None):
            momentum = self._add_accumulator("momentum", p)
            momentum.scale_(0.9).add_(p.grad)
            x = momentum / (momentum.norm() + 1e-3)
            p.subtract_(self.get_lr() * (1.5 * x - 0.5 * x @ x.T @ x if p.ndim == 2 else x))


class Normalised(paddle.optimizer.Optimizer):
    """Each parameter's update depends on all gradients."""

    @paddle.no_grad()
    def step(self):
        own = [p for p in self._parameter_list if p.grad is not None]
        self.total = getattr(self, "total", 0.0) + sum(float(p.grad.square().sum()) for p in own)
        for p in own:
            p.subtract_(p.grad * (self.get_lr() / self.total**0.5))


def scheduled():
    return paddle.optimizer.lr.PiecewiseDecay([1], [0.1, 0.05])


OPTIMIZERS = {
    "lion": lambda model: Lion(scheduled(), model.parameters(), nn.ClipGradByGlobalNorm(0.1)),
    "muon": lambda model: Muon(0.1, model.parameters()),
    "normalised": lambda model: Normalised(0.1, model.parameters()),
    "look_ahead": lambda model: paddle.incubate.LookAhead(layers.adamw(model), 0.5, 2),
    "asgd": lambda model: paddle.optimizer.ASGD(0.1, 2, model.parameters()),
    "listed_twice": lambda model: paddle.optimizer.SGD(0.1, model.parameters() * 2),
}


def assert_resumes(name, folder, before, after):
    """Two steps under one layout and two under another are four of eager training."""
    reference, its_optimizer = built(Net, OPTIMIZERS[name])
    for step in range(4):
        layers.eager_step(reference, its_optimizer, vectors(step))
    for steps, options in ((range(2), before), (range(2, 4), after)):
        model, optimizer = built(Net, OPTIMIZERS[name])
        trainer = transpiler.parallelize(model, optimizer, vectors(0), **options)
        replica, _, replicas = transpiler.layout(trainer)
        transpiler.load_checkpoint(folder, trainer, missing_ok=True)
        for step in steps:
            trainer.step(layers.share_of(vectors(step), replica, replicas))
        transpiler.save_checkpoint(folder, trainer)
    layers.assert_same_weights(transpiler.state_dict(trainer), layers.weights_of(reference))
    with trainer.gathered():
        found, wanted = (
            sorted(
                float(np.sum(x.numpy()))
                for own in each._accumulators.values()
                for x in own.values()
            )
            for each in (optimizer, its_optimizer)
        )
    np.testing.assert_allclose(found, wanted, 1e-3, 1e-6)
