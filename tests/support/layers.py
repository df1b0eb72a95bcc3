"""Small eager Layers, and their training by plain eager Paddle as the reference."""

import contextlib

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

import transpiler


class Net(nn.Layer):
    """Three Linears. `middle(net, h)` is the code under test, and `attributes` add to the Layer."""

    def __init__(self, middle=lambda net, h: net.b(h), **attributes):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1)
        self.middle = middle
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x, y=None):
        out = self.c(self.middle(self, paddle.tanh(self.a(x))))
        return out if y is None else F.mse_loss(out, y)


class Block(nn.Layer):
    def __init__(self, width):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x, mask):
        rows, length, width = x.shape
        heads = self.qkv(self.norm(x)).reshape([rows, length, 3, 2, width // 2])
        q, k, v = heads.transpose([2, 0, 3, 1, 4]).unbind()
        seen = F.softmax(paddle.matmul(q, k, transpose_y=True) / width**0.5 + mask) @ v
        return x + self.out(seen.transpose([0, 2, 1, 3]).reshape([rows, length, width]))


class LanguageModel(nn.Layer):
    """Written as libraries do: sizes come from `x.shape`, and the head is tied."""

    def __init__(self, blocks=2, width=8, vocabulary=16):
        super().__init__()
        self.table = nn.Embedding(vocabulary, width)
        self.blocks = nn.LayerList([Block(width) for _ in range(blocks)])

    def forward(self, tokens, labels=None):
        x, mask = self.table(tokens), 0.0
        if (length := tokens.shape[1]) > 1:
            mask = paddle.triu(paddle.full([length, length], -1e9), 1)
        for block in self.blocks:
            x = block(x, mask)
        logits = paddle.matmul(x, self.table.weight, transpose_y=True)
        return {"logits": logits} if labels is None else (F.cross_entropy(logits, labels), logits)


@contextlib.contextmanager
def default_dtype(dtype):
    paddle.set_default_dtype(dtype)
    try:
        yield
    finally:
        paddle.set_default_dtype("float32")


def vectors(step, rows=None):
    rng, rows = np.random.default_rng(step), rows or (8, 8, 5)[step % 3]
    return rng.normal(size=(rows, 4)).astype("float32"), rng.normal(size=(rows, 1)).astype(
        "float32"
    )


def tokens(step, rows=None, length=None):
    shape = rows or (8, 8, 6)[step % 3], (length or (6, 9, 1)[step % 3]) + 1
    text = np.random.default_rng(step).integers(16, size=shape)
    return {"tokens": text[:, :-1].copy(), "labels": text[:, 1:].copy()}


def sgd(model):
    return paddle.optimizer.SGD(0.1, parameters=model.parameters())


def adam(model):
    clip = nn.ClipGradByGlobalNorm(0.1)
    return paddle.optimizer.Adam(0.02, epsilon=1e-3, parameters=model.parameters(), grad_clip=clip)


def lamb(model):
    return paddle.optimizer.Lamb(0.02, epsilon=1e-3, parameters=model.parameters())


def adamw(model):
    decayed = {p.name for p in model.parameters() if p.ndim > 1}
    return paddle.optimizer.AdamW(
        paddle.optimizer.lr.PiecewiseDecay([1], [0.02, 0.005]),
        epsilon=1e-3,
        parameters=model.parameters(),
        weight_decay=0.5,
        apply_decay_param_fun=decayed.__contains__,
        grad_clip=nn.ClipGradByGlobalNorm(0.1),
    )


def each(batch, change):
    if isinstance(batch, dict):
        return {key: each(item, change) for key, item in batch.items()}
    if isinstance(batch, list | tuple):
        return type(batch)(each(item, change) for item in batch)
    return change(batch)


def share_of(batch, replica, replicas):
    """A list within a batch has an item for each row."""

    def part(item):
        if isinstance(item, list):
            return [item[row] for row in np.array_split(range(len(item)), replicas)[replica]]
        return np.array_split(item, replicas)[replica]

    if isinstance(batch, dict):
        return {key: part(item) for key, item in batch.items()}
    return tuple(map(part, batch))


def eager_result(model, batch):
    batch = each(batch, paddle.to_tensor)
    return model(**batch) if isinstance(batch, dict) else model(*batch)


def eager_loss(model, batch, loss=None):
    if loss:
        return loss(model, each(batch, paddle.to_tensor))
    result = eager_result(model, batch)
    return result[0] if isinstance(result, tuple) else result


def eager_step(model, optimizer, batch, loss=None):
    value = eager_loss(model, batch, loss)
    value.backward()
    optimizer.step()
    optimizer.clear_grad()
    return float(value)


def weights_of(model):
    return {key: tensor.numpy() for key, tensor in model.state_dict().items()}


def assert_same_weights(found, expected, tolerance=1e-4):
    assert found.keys() == expected.keys()
    for key, array in expected.items():
        np.testing.assert_allclose(found[key], array, tolerance, tolerance / 20, err_msg=key)


def built(make, optimizer=sgd):
    paddle.seed(7)
    model = make()
    return model, optimizer(model)


def assert_trains_as_eager(
    make, batch=vectors, optimizer=sgd, between=None, steps=3, tolerance=1e-4, **options
):
    """`between(model, optimizer, step)` is what the script does after each step."""

    def run(model, optimizer, step):
        losses = []
        for number in range(steps):
            losses.append(step(batch(number)))
            if isinstance(optimizer._learning_rate, paddle.optimizer.lr.LRScheduler):
                optimizer._learning_rate.step()
            if between:
                between(model, optimizer, number)
        return losses

    reference, its_optimizer = built(make, optimizer)
    loss = options.get("loss")
    wanted = run(reference, its_optimizer, lambda b: eager_step(reference, its_optimizer, b, loss))
    weights = weights_of(reference)
    reference.eval()
    evaluated = float(eager_loss(reference, batch(1), loss))

    model, own_optimizer = built(make, optimizer)
    options = {
        "accumulate_steps": 2,
        **({} if "cuts" in options else {"pipeline_degree": 2}),
        **options,
    }
    trainer = transpiler.parallelize(model, own_optimizer, batch(0), **options)
    replica, _, replicas = transpiler.layout(trainer)
    losses = run(
        model,
        own_optimizer,
        lambda b: trainer.step(share_of(b, replica, replicas)),
    )
    if replicas == 1:
        np.testing.assert_allclose(losses, wanted, tolerance)
    assert_same_weights(transpiler.state_dict(trainer), weights, tolerance)
    np.testing.assert_allclose(trainer.evaluate(batch(1)), evaluated, tolerance)
    return trainer, reference
