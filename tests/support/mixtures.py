"""Mixtures of experts, in the ways in which libraries write them, inside a language model."""

from functools import partial

import paddle
import paddle.nn.functional as F
from paddle import nn

from tests.support.blocks import WIDTH, Model

INNER = 6


class Listed(nn.LayerList):
    def __init__(self, count, bias=None):
        def expert():
            sizes = (WIDTH, INNER), (INNER, WIDTH)
            up, down = (nn.Linear(*each, bias_attr=bias) for each in sizes)
            return nn.Sequential(up, nn.Silu(), down)

        super().__init__(expert() for _ in range(count))

    def forward(self, number, x):
        return self[int(number)](x)


class Stacked(nn.Layer):
    def __init__(self, count):
        super().__init__()
        self.up = self.create_parameter([count, WIDTH, 2 * INNER])
        self.bias = self.create_parameter([count, 2 * INNER])
        self.down = self.create_parameter([count, WIDTH, INNER])

    def forward(self, number, x):
        gate, value = (x @ self.up[number] + self.bias[number]).chunk(2, -1)
        return paddle.matmul(F.silu(gate) * value, self.down[number], transpose_y=True)


def _add(mixture, out, number, at, h, gates):
    done = mixture.experts(number, h[at[:, 0]]) * gates.gather_nd(at).unsqueeze(1)
    return out.index_add(at[:, 0], 0, done.astype(out.dtype))


def skipping(mixture, h, gates, chosen, mask, capacity=None):
    out = paddle.zeros_like(h)
    for number in range(mixture.count):
        at = paddle.nonzero(mask[number])
        if at.shape[0] > 0:
            out = _add(mixture, out, number, at[:capacity] if capacity else at, h, gates)
    return out


def never_skipping(mixture, h, gates, chosen, mask):
    out = paddle.zeros_like(h)
    for number in range(mixture.count):
        out = _add(mixture, out, number, paddle.nonzero(mask[number]), h, gates)
    return out


def over_the_hit(mixture, h, gates, chosen, mask):
    out = paddle.zeros_like(h)
    for number in paddle.nonzero(mask.sum([1, 2]) > 0).flatten():
        out = _add(mixture, out, number, paddle.nonzero(mask[number]), h, gates)
    return out


def by_sorting(mixture, h, gates, chosen, mask):
    order, top = chosen.flatten().argsort(), chosen.shape[1]
    parts = h[order // top].split(mask.sum([1, 2]).astype("int64").tolist())
    done = paddle.concat([mixture.experts(n, part) for n, part in enumerate(parts) if len(part)])
    return (done[order.argsort()].reshape([-1, top, WIDTH]) * gates.unsqueeze(-1)).sum(1)


def scaled_by_the_busy(mixture, h, gates, chosen, mask):
    """The question is about an expert's tokens, but its answer does more than skip work."""
    out = paddle.zeros_like(h)
    for number in range(mixture.count):
        if (at := paddle.nonzero(mask[number])).shape[0] > 0:
            out = _add(mixture, out, number, at, h, gates) * 0.9
    return out


def only_for_several(mixture, h, gates, chosen, mask):
    out = paddle.zeros_like(h)
    for number in range(mixture.count):
        if (at := paddle.nonzero(mask[number])).shape[0] > 9:
            out = _add(mixture, out, number, at, h, gates)
    return out


def asking_about_the_next(mixture, h, gates, chosen, mask):
    out = paddle.zeros_like(h)
    for number in range(mixture.count):
        if mask[(number + 1) % mixture.count].sum() > 0:
            out = _add(mixture, out, number, paddle.nonzero(mask[number]), h, gates)
    return out


class Injected(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, x, loss):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient, paddle.ones([])


class Mixture(nn.Layer):
    """`idle` experts get no tokens until `wake`. `statistics` are of all the tokens of a batch."""

    def __init__(self, loop=skipping, experts=Listed, count=4, top=2, idle=(), statistics=()):
        super().__init__()
        self.loop, self.count, self.top, self.statistics = loop, count, top, statistics
        self.router, self.experts = nn.Linear(WIDTH, count), experts(count)
        self.register_buffer("bias", paddle.to_tensor([-9.0 * (n in idle) for n in range(count)]))

    def wake(self):
        self.bias.set_value(paddle.zeros([self.count]))

    def forward(self, x, losses):
        logits = self.router(h := x.reshape([-1, WIDTH]))
        scores = F.softmax(logits.astype("float32"))
        chosen = (scores + self.bias).topk(self.top)[1]
        gates, mask = scores.take_along_axis(chosen, 1), F.one_hot(chosen, self.count)
        load = mask.sum(1).mean(0)
        if "balance" in self.statistics:
            losses.append((load * scores.mean(0)).sum())
        if "z" in self.statistics:
            losses.append(paddle.logsumexp(logits, -1).square().mean() / 10)
        if "injected" in self.statistics:
            gates = Injected.apply(gates, (load * scores.mean(0)).sum())
        if "bias" in self.statistics and self.training:
            self.bias.set_value(self.bias + 0.1 * (load.mean() - load.detach()))
        return self.loop(self, h, gates, chosen, mask.transpose([2, 0, 1])).reshape(x.shape)


class MixtureModel(Model):
    def __init__(self, blocks=2, **mixture):
        super().__init__(blocks)
        for block in self.blocks:
            del block.up, block.down
            block.mixture = Mixture(**mixture)

    def forward(self, tokens, labels=None):
        x, losses = self.table(tokens), []
        for block in self.blocks:
            x = x + block.attention(block.norms[0](x))
            x = x + block.mixture(block.norms[1](x), losses)
        logits = self.norm(x) @ self.table.weight.T
        if labels is None:
            return logits
        return sum(losses, F.cross_entropy(logits.flatten(0, 1), labels.flatten()))


LOOPS = {
    f"{loop.__name__}-{experts.__name__.lower()}": partial(MixtureModel, loop=loop, experts=experts)
    for loop in (skipping, never_skipping, over_the_hit, by_sorting)
    for experts in (Listed, Stacked)
}
# What an expert does here depends on other rows, or on other experts.
LOOKALIKES = {
    "capacity": partial(MixtureModel, loop=partial(skipping, capacity=9)),
    **{
        loop.__name__: partial(MixtureModel, loop=loop, idle=[1])
        for loop in (scaled_by_the_busy, only_for_several, asking_about_the_next)
    },
}
