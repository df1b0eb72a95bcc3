"""Plain Paddle building blocks and data for the tests."""

import contextlib

import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.static import data

WIDTH, CLASSES, VOCABULARY, LENGTH = 8, 4, 20, 6


def on(stage):
    return contextlib.nullcontext() if stage is None else paddle.static.device_guard(f"gpu:{stage}")


def features():
    return data("x", [-1, WIDTH])


def labels():
    return data("y", [-1, 1], "int64")


def dense(x, width=WIDTH, **attributes):
    attrs = {key: paddle.ParamAttr(**attributes) for key in ("weight_attr", "bias_attr")}
    return paddle.tanh(nn.Linear(x.shape[-1], width, **attrs)(x))


def trunk(stages=2):
    """One layer on each stage."""
    h = features()
    for stage in range(stages):
        with on(stage):
            h = dense(h)
    return h


def logits_of(h):
    return nn.Linear(h.shape[-1], CLASSES)(h)


def classify(h, **settings):
    return F.cross_entropy(logits_of(h), labels(), **settings)


def chain(stages=2, **settings):
    return classify(trunk(stages), **settings)


def vectors(rng, rows, step):
    x = rng.normal(size=(rows, WIDTH)).astype("float32")
    return {"x": x, "y": rng.integers(CLASSES, size=(rows, 1))}


def tokens(rng, rows, step, length=LENGTH):
    text = rng.integers(VOCABULARY, size=(rows, length + 1))
    return {"x": text[:, :-1], "y": text[:, 1:]}


def block(x, heads=2, dropout=0.0):
    width = x.shape[-1]
    qkv = nn.Linear(width, 3 * width)(nn.LayerNorm(width)(x)).split(3, axis=-1)
    q, k, v = (t.reshape([0, 0, heads, width // heads]).transpose([0, 2, 1, 3]) for t in qkv)
    scores = F.softmax(paddle.matmul(q, k, transpose_y=True) * (width // heads) ** -0.5)
    mixed = paddle.matmul(scores, v).transpose([0, 2, 1, 3]).reshape([0, 0, width])
    x = x + F.dropout(nn.Linear(width, width)(mixed), dropout)
    hidden = F.gelu(nn.Linear(width, 4 * width)(nn.LayerNorm(width)(x)))
    return x + F.dropout(nn.Linear(4 * width, width)(hidden), dropout)


def language_model(stages=2, layers=None, tied=False, length=LENGTH, dropout=0.0, **settings):
    """With stages=None it carries no marks."""
    layers = layers or stages or 2

    def guard(layer):
        return on(None if stages is None else layer * stages // layers)

    with guard(0):
        table = nn.Embedding(VOCABULARY, WIDTH)
        h = table(data("x", [-1, length], "int64"))
    for layer in range(layers):
        with guard(layer):
            h = block(h, dropout=dropout)
    with guard(layers - 1):
        head = paddle.matmul(h, table.weight, transpose_y=True) if tied else None
        logits = head if tied else nn.Linear(WIDTH, VOCABULARY)(h)
        return F.cross_entropy(logits, data("y", [-1, length], "int64"), **settings)


def clipped_sgd():
    return paddle.optimizer.SGD(0.5, grad_clip=nn.ClipGradByGlobalNorm(0.05))


def adamw_recipe():
    return paddle.optimizer.AdamW(
        paddle.optimizer.lr.StepDecay(0.01, step_size=1, gamma=0.5),
        epsilon=1e-3,
        weight_decay=0.1,
        grad_clip=nn.ClipGradByGlobalNorm(0.05),
    )


def two_optimizers(parameters=None):
    """One for the matrices and one for the biases, each with its own scheduler and clipping."""
    parameters = parameters or paddle.static.default_main_program().global_block().all_parameters()
    matrices, biases = ([p for p in parameters if len(p.shape) == rank] for rank in (2, 1))
    rates = [paddle.optimizer.lr.ExponentialDecay(*each) for each in ((0.2, 0.5), (0.02, 0.9))]
    clips = [nn.ClipGradByGlobalNorm(norm) for norm in (0.3, 0.05)]
    return [
        paddle.optimizer.Momentum(rates[0], parameters=matrices, grad_clip=clips[0]),
        paddle.optimizer.Adam(rates[1], epsilon=1e-2, parameters=biases, grad_clip=clips[1]),
    ]
