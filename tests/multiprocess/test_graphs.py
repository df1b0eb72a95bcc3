"""The graphs that people write learn what one process learns."""

from functools import partial

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from paddle.static import data

from tests.support import models as m
from tests.support.harness import Case, assert_matches, under
from tests.support.models import WIDTH, classify, dense, features, on

CASES = []


def case(data=m.vectors, **settings):
    def register(build):
        CASES.append(Case(build.__name__, build, data, **settings))
        return build

    return register


@case(optimizer=m.clipped_sgd)
def frozen_first_stage():
    with on(0):
        h = dense(features(), trainable=False)
    with on(1):
        return classify(h)


@case(optimizer=m.clipped_sgd, schedule="ZBV")
def stages_without_parameters():
    with on(0):
        h = features() * 2
    with on(1):
        logits = m.logits_of(dense(h))
    with on(2):
        logits = logits * 0.5
    with on(3):
        return F.cross_entropy(logits, m.labels())


@case()
def values_of_every_kind():
    with on(0):
        x = features()
        left, right, constant = dense(x), dense(x), dense(x).detach()
        positive, largest = x > 0, x.argmax(axis=1)
        gain = paddle.create_parameter([3], "float32", "gain").sum()
        rows = paddle.shape(x)[0]
    with on(1):
        h = dense(right) * gain + 2 * left + constant * positive.astype("float32")
        return classify((h + F.one_hot(largest, WIDTH)).reshape([rows, WIDTH]))


@case()
def labels_far_from_their_declaration():
    with on(0):
        y, h = m.labels(), dense(features())
        shifted = (y + 1) % m.CLASSES
    with on(1):
        logits = m.logits_of(h)
        return F.cross_entropy(logits, y) + F.cross_entropy(logits, shifted)


@case()
def loss_before_the_last_stage():
    with on(0):
        h = dense(features())
        loss = classify(h)
    with on(1):
        dense(h).mean()
    return loss


@case()
def loose_guards():
    first, second, x = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), features()
    nn.Linear(3, 3)  # never used
    with on(0):
        with on("all"):
            gate = F.sigmoid(dense(x))
        h = first(x) * gate
        with on(1):
            h = second(paddle.tanh(h)) * gate
    return classify(h)


@case()
def layers_built_under_guards():
    with on(0):
        first = nn.Linear(WIDTH, WIDTH)
    with on(1):
        second = nn.Linear(WIDTH, WIDTH)
    return classify(second(first(features())))


def branching():
    with on(0):
        h, layer = dense(features()), nn.Linear(WIDTH, WIDTH)
        switch = data("switch", [1]) > 0
        h = paddle.static.nn.cond(switch, lambda: paddle.tanh(layer(h)) * h, lambda: h.exp() - 1)
    with on(1):
        return classify(h)


def switched(rng, rows, step):
    return {**m.vectors(rng, rows, step), "switch": np.array([step % 2], "float32")}


def looping():
    with on(0):
        h, layer = dense(features()), nn.Linear(WIDTH, WIDTH)
        _, h = paddle.static.nn.while_loop(
            lambda i, total: i < 3,
            lambda i, total: (i + 1, paddle.tanh(total + layer(h))),
            [paddle.zeros([1], "int64"), paddle.zeros_like(h)],
        )
    with on(1):
        return classify(h)


for schedule, strategy in (("1F1B", {}), ("ZBH1", {"recompute": True})):
    settings = {"schedule": schedule, "strategy": strategy}
    CASES.append(Case(f"cond-{schedule}", branching, switched, whole=("switch",), **settings))
    CASES.append(Case(f"while-{schedule}", looping, m.vectors, **settings))


def sequences(rng, rows, step):
    x = rng.normal(size=(rows, (5, 9, 3)[step], WIDTH)).astype("float32")
    return {**m.vectors(rng, rows, step), "x": x}


@case(sequences)
def recurrent():
    with on(0):
        h, (last, _) = nn.LSTM(WIDTH, WIDTH, num_layers=2)(data("x", [-1, -1, WIDTH]))
    with on(1):
        h, _ = nn.GRU(WIDTH, WIDTH)(h)
        return classify(h.mean(axis=1) + last[-1])


@case(sequences)
def recurrent_cell():
    """Paddle builds this as a loop over tensor arrays."""
    with on(0):
        h, _ = nn.RNN(nn.GRUCell(WIDTH, WIDTH))(data("x", [-1, -1, WIDTH]))
    with on(1):
        return classify(h.mean(axis=1))


@case()
def gradient_penalty():
    x = features()
    x.stop_gradient = False
    with on(0):
        h = dense(x)
    with on(1):
        score = dense(h, 1)
    return paddle.static.gradients([score], [x])[0].square().mean() + score.mean()


@case()
def weight_penalty_over_all_stages():
    loss = m.chain(reduction="sum")
    return 0.1 * loss + 0.01 * sum(p.abs().sum() for p in loss.block.all_parameters())


@case(sequences)
def time_major_cut():
    with on(0):
        h = dense(data("x", [-1, -1, WIDTH])).transpose([1, 0, 2])
    with on(1):
        return classify(dense(h).sum(axis=0))


@case(sequences)
def axes_moved_by_einsum():
    with on(0):
        h = data("x", [-1, -1, WIDTH])
        h = paddle.einsum("btd,de->tbe", h, paddle.create_parameter([WIDTH, WIDTH], "float32", "w"))
    with on(1):
        over_time = paddle.einsum("...d,...d->...", h, dense(h)).sum(axis=0)
        return over_time.square().mean() * 0.01 + paddle.einsum("tbd,tbd->t", h, h).mean() * 0.01


@case(sequences)
def transformer_layers():
    with on(0):
        h = nn.TransformerEncoderLayer(WIDTH, 2, 16, dropout=0.0)(data("x", [-1, -1, WIDTH]))
    with on(1):
        return classify(nn.TransformerEncoderLayer(WIDTH, 2, 16, dropout=0.0)(h)[:, 0])


def images(rng, rows, step):
    return {**m.vectors(rng, rows, step), "x": rng.normal(size=(rows, 2, 6, 6)).astype("float32")}


def convolutional(norm):
    with on(0):
        h = F.max_pool2d(F.relu(norm()(nn.Conv2D(2, 4, 3)(data("x", [-1, 2, 6, 6])))), 2)
    with on(1):
        return classify(norm()(nn.Conv2D(4, 4, 3, padding=1)(h)).flatten(1))


def batch_norm():
    return nn.BatchNorm2D(4)


CASES += [
    Case(
        "group-norm", partial(convolutional, partial(nn.GroupNorm, 2, 4)), images, 2, 1, 4, "ZBH1"
    ),
    Case("batch-norm", partial(convolutional, batch_norm), images, micro_batches=1),
    Case(
        "batch-norm-recomputed",
        partial(convolutional, batch_norm),
        images,
        micro_batches=1,
        strategy={"recompute": True},
    ),
]


@case()
def assignment_in_place():
    with on(0):
        # In this form plain Paddle's gradient is right. frontend/test_traps.py has the others.
        h = dense(features()) + 1
        kept = h * 2
        h = paddle.static.setitem(h, (slice(None), 0), paddle.full([], 0.5))
        parts = paddle.unbind(h.reshape([-1, 2, WIDTH // 2]), axis=1)
    with on(1):
        return classify(paddle.concat([parts[1], parts[1]], axis=-1) + kept)


@case()
def step_counter():
    counter = paddle.create_parameter(
        [1], "float32", attr=paddle.ParamAttr("count", nn.initializer.Constant(0), trainable=False)
    )
    with on("all"):
        warmth = paddle.increment(counter) * 0.3
    with on(0):
        h = dense(features()) * warmth
    with on(1):
        return classify(h * warmth)


@case(m.tokens)
def sparse_embedding():
    with on(0):
        h = nn.Embedding(m.VOCABULARY, WIDTH, sparse=True)(data("x", [-1, m.LENGTH], "int64"))
    with on(1):
        return F.cross_entropy(dense(h, m.VOCABULARY), data("y", [-1, m.LENGTH], "int64"))


@case()
def shared_layer():
    layer, h = nn.Linear(WIDTH, WIDTH), features()
    for stage in (0, 0, 1, 1):
        with on(stage):
            h = paddle.tanh(layer(h))
    return classify(h)


@case(optimizer=lambda: paddle.optimizer.Momentum(0.1, weight_decay=0.05))
def rates_and_regularisers():
    with on(0):
        h = dense(features(), learning_rate=0.3, regularizer=paddle.regularizer.L1Decay(0.01))
    with on(1):
        return classify(dense(h, learning_rate=2.0))


@case(optimizer=m.clipped_sgd)
def one_layer_unclipped():
    with on(0):
        h = dense(features(), need_clip=False)
    with on(1):
        return classify(dense(h))


def doubles(rng, rows, step):
    feed = m.vectors(rng, rows, step)
    return {**feed, "x": feed["x"].astype("float64")}


@case(doubles)
def double_precision():
    h = data("x", [-1, WIDTH], "float64")
    for stage in range(2):
        with on(stage):
            h = paddle.tanh(h @ paddle.create_parameter([WIDTH, WIDTH], "float64", f"w{stage}"))
    return F.cross_entropy(h, m.labels())


CASES += [
    Case("growing", partial(m.language_model, length=-1), lambda g, n, s: m.tokens(g, n, s, 3 + s)),
    Case("recomputed", m.language_model, m.tokens, strategy={"recompute": True}),
]

_OPTIMIZERS = "SGD Momentum Adam AdamW Adamax Adagrad Adadelta RMSProp Lamb NAdam RAdam ASGD Rprop"
for name in _OPTIMIZERS.split():
    for clip in (nn.ClipGradByGlobalNorm(0.3), nn.ClipGradByNorm(0.1)):
        make = partial(getattr(paddle.optimizer, name), learning_rate=0.02, grad_clip=clip)
        CASES.append(Case(f"{name}-{type(clip).__name__}", m.chain, m.vectors, optimizer=make))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_matches_one_process(case, trained):
    results = trained(case)
    reference = assert_matches(case, results, 1e-9 if case.name == "double_precision" else 1e-3)
    for result in results:
        for name, weight in under("before", result).items():
            np.testing.assert_array_equal(weight, reference[f"before/{name}"])
