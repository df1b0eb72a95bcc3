"""Draws a Layer, an optimizer, a layout and a script from a seed, and trains both ways."""

import random
import sys
import warnings

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

import transpiler
from tests.support import layers


class Reversed(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, x, strength):
        context.strength = strength
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -context.strength * gradient


class Injecting(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, x, side):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient, paddle.full([], 0.1)


class Clipping(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient.clip(-0.03, 0.03)


def counted(block, h):
    if block.training:
        with paddle.no_grad():
            block.count.add_(paddle.ones([1]))
            block.heat.set_value(paddle.exp(-0.3 * block.count))
    return h * (1 + block.heat)


def averaged(block, h):
    result = h - block.average
    if block.training:
        block.average = 0.6 * block.average + 0.4 * h.detach().mean(0)
    return result


def in_place(block, h):
    k = h + 0.1
    k[:, 0] = h[:, 1] * block.factor
    return k.scale_(0.7).add_(h)


def grown(block, h):
    if block.table is None:
        block.table = paddle.linspace(0.5, block.factor, 4)
    return h * block.table


BODIES = [
    counted,
    averaged,
    in_place,
    grown,
    lambda block, h: Reversed.apply(h, block.factor),
    lambda block, h: Injecting.apply(h, block.other(h).square().mean()),
    lambda block, h: Clipping.apply(h),
    lambda block, h: block.norm(h),
    lambda block, h: h + block.other(h) if block.is_on else h,
    lambda block, h: h * block.factor / 41 + h @ block.linear.weight.detach(),
]


class Block(nn.Layer):
    def __init__(self, body):
        super().__init__()
        self.linear, self.other, self.norm = nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1D(4)
        self.register_buffer("count", paddle.zeros([1]), persistable=False)
        self.register_buffer("heat", paddle.ones([1]))
        self.register_buffer("average", paddle.zeros([4]))
        self.body, self.factor, self.is_on, self.table = body, 0.7, True, None

    def forward(self, h):
        return self.body(self, paddle.tanh(self.linear(h)))


class Drawn(nn.Layer):
    def __init__(self, bodies):
        super().__init__()
        self.blocks, self.head = nn.Sequential(*map(Block, bodies)), nn.Linear(4, 1)

    def forward(self, x, y):
        return F.mse_loss(self.head(self.blocks(x)), y)


def freeze(block, optimizer):
    block.linear.weight.stop_gradient = not block.linear.weight.stop_gradient


CHANGES = [
    freeze,
    lambda block, optimizer: setattr(block, "factor", block.factor + 0.4),
    lambda block, optimizer: setattr(block, "is_on", not block.is_on),
    lambda block, optimizer: block.eval() if block.training else block.train(),
    lambda block, optimizer: block.linear.bias.set_value(np.full(4, 0.2, "float32")),
    lambda block, optimizer: block.count.zero_(),
    lambda block, optimizer: block.average.scale_(2.0),
    lambda block, optimizer: optimizer.set_lr(optimizer.get_lr() / 2),
    lambda block, optimizer: optimizer.clear_grad(False),
]
OPTIMIZERS = [
    layers.sgd,
    lambda model: paddle.optimizer.Momentum(0.05, parameters=model.parameters(), weight_decay=0.1),
    lambda model: paddle.optimizer.AdamW(0.02, epsilon=1e-2, parameters=model.parameters()),
]


def check(seed):
    rng = random.Random(seed)
    bodies = rng.choices(BODIES, k=3)
    script = [[(rng.choice(CHANGES), rng.randrange(3)) for _ in range(2)] for _ in range(4)]

    def between(model, optimizer, step):
        for change, index in script[step]:
            change(model.blocks[index], optimizer)

    layers.assert_trains_as_eager(
        lambda: Drawn(bodies),
        optimizer=rng.choice(OPTIMIZERS),
        between=between,
        steps=len(script),
        tolerance=1e-3,
        cuts=[rng.choice(["blocks.1", "blocks.2"])],
        accumulate_steps=rng.choice([1, 2, 3]),
        schedule_mode=rng.choice(["1F1B", "ZBH1"]),
        recompute=rng.random() < 0.3,
    )


if __name__ == "__main__":
    warnings.simplefilter("error", transpiler.TranspileWarning)
    for each in range(*map(int, sys.argv[1:])):
        print("seed", each)
        check(each)
