"""Random graphs and ways to pipeline them. A recipe is plain data, so that ranks can read it."""

import json
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F
from hypothesis import strategies as st
from paddle import nn
from paddle.static import data

from tests.support import models as m
from tests.support.harness import Case, sgd, train


def branch(a, b, shared):
    return paddle.static.nn.cond(paddle.full([1], 1.0) > 0, lambda: a * b, lambda: a - b)


def loop(a, b, shared):
    def body(i, h):
        return i + 1, paddle.tanh(h * b + 0.5)

    return paddle.static.nn.while_loop(lambda i, h: i < 2, body, [paddle.zeros([1]), a + 0])[1]


def gain(a, b, shared):
    start = nn.initializer.Constant(0.3)
    return a * nn.Layer().create_parameter([3], default_initializer=start).sum()


# Each takes two earlier values, and a layer that the whole graph shares.
LAYERS = {
    "dense": lambda a, b, shared: m.dense(a),
    "frozen": lambda a, b, shared: m.dense(a, trainable=False),
    "tied": lambda a, b, shared: paddle.tanh(shared(a)),
    "add": lambda a, b, shared: a + b,
    "multiply": lambda a, b, shared: a * F.sigmoid(b),
    # Without the clone, plain Paddle may overwrite a value that is still read through `detach`.
    "detach": lambda a, b, shared: a + b.clone().detach(),
    "select": lambda a, b, shared: paddle.where(b > 0.05, a, 0.5 * b),
    "one-hot": lambda a, b, shared: a + F.one_hot(b.argmax(axis=1), m.WIDTH),
    "norm": lambda a, b, shared: nn.LayerNorm(m.WIDTH)(a),
    "halves": lambda a, b, shared: paddle.concat([a.split(2, 1)[1], b.split(2, 1)[0]], 1),
    "transposed": lambda a, b, shared: F.softmax(a.T, axis=0).T + b,
    "branch": branch,
    "gain": gain,
}
# These verify, but one process does not compute the same.
INEXACT_LAYERS = {
    "loop": loop,  # Paddle alone gets the gradient of some loops wrong
    "dropout": lambda a, b, shared: F.dropout(a, 0.2),
    "batch-norm": lambda a, b, shared: nn.BatchNorm1D(m.WIDTH)(a),
}
TERMS = {
    "mean": lambda h, y, mask: h.square().mean(),
    "sum": lambda h, y, mask: 0.01 * h.square().sum(),
    "classes": lambda h, y, mask: F.cross_entropy(m.logits_of(h), y),
    "ignoring": lambda h, y, mask: F.cross_entropy(m.logits_of(h), y, ignore_index=0),
    "masked": lambda h, y, mask: (h.square() * mask).sum() / (mask.sum() + 1),
    "selected": lambda h, y, mask: paddle.masked_select(m.dense(h, 1).square(), mask > 0).mean(),
}
# A count that the model decides cannot be one term among others.
LONE_TERMS = {
    "counted": lambda h, y, mask: h.square().sum() / ((h > 0.05).astype("float32").sum() + 1),
    "chosen": lambda h, y, mask: paddle.masked_select(h.square(), h > -0.2).mean(),
}
OPTIMIZERS = {
    "sgd": sgd,
    "clipped": m.clipped_sgd,
    "decayed": lambda: paddle.optimizer.Momentum(0.05, weight_decay=0.1),
    "adamw": m.adamw_recipe,
}
STRATEGIES = {
    "recompute": {"recompute": True},
    "sharding": {"sharding": True, "sharding_configs": {"stage": 1}},
    "stage-2": {"sharding": True, "sharding_configs": {"stage": 2}},
    "stage-3": {"sharding": True, "sharding_configs": {"stage": 3}},
    "offload": {"sharding": True, "sharding_configs": {"stage": 2, "optimize_offload": True}},
    "unfused": {"fuse_all_reduce_ops": False},
}
INEXACT_STRATEGIES = {
    "amp": {"amp": True, "amp_configs": {"use_pure_bf16": True}},
    "merge": {"gradient_merge": True, "gradient_merge_configs": {"k_steps": 3, "avg": True}},
    "local": {"localsgd": True, "localsgd_configs": {"k_steps": 2, "begin_step": 1}},
}
CHUNKS = {"1F1B": [1], "F-then-B": [1], "ZBH1": [1], "VPP": [2, 3], "ZBV": [2], "auto": [1, 2]}


@st.composite
def recipes(draw, layouts, exact=False, tensor=1, context=1):
    """`layouts` draws (ranks, replicas). With `exact`, the result is that of one process."""
    ranks, replicas = draw(layouts)
    schedule = draw(st.sampled_from(list(CHUNKS)))
    chunks = draw(st.sampled_from(CHUNKS[schedule]))
    earlier = st.integers(0, 30)  # counts back through the values so far
    kinds = st.sampled_from([*LAYERS, *(() if exact else INEXACT_LAYERS)])
    layer = st.tuples(kinds, st.sampled_from(["own", "own", "none", "all"]), earlier, earlier)
    terms = st.lists(st.tuples(st.sampled_from(list(TERMS)), earlier), min_size=1, max_size=3)
    lone = st.tuples(st.tuples(st.sampled_from(list(LONE_TERMS)), earlier))
    switches = st.sampled_from([*STRATEGIES, *(() if exact else INEXACT_STRATEGIES)])
    rows = st.lists(st.integers(2, 9), min_size=replicas, max_size=replicas)
    strategies = draw(st.lists(switches, unique=True, max_size=3).filter(go_together))
    ladder = st.tuples(st.sampled_from([0, 0.5, 1.5, 3]), st.sampled_from([None, 0, 0.5, 1]))
    return {
        "ranks": ranks,
        "replicas": replicas,
        "tensor": tensor,
        "context": context,
        "has_tokens": context > 1 or (tensor > 1 and draw(st.booleans())),
        "schedule": schedule,
        "chunks": chunks,
        "micro_batches": draw(st.integers(1, 7)),
        "marked": draw(st.sampled_from([True, True, True, False])),
        "stages": [draw(st.lists(layer, max_size=3)) for _ in range(ranks * chunks)],
        "terms": draw(st.one_of(terms, terms, lone)),
        "optimizer": draw(st.sampled_from(list(OPTIMIZERS))),
        "strategies": strategies,
        "ladder": () if "recompute" in strategies else draw(st.just(()) | ladder),
        "rows": [draw(rows), draw(rows)],
    }


def go_together(strategies):
    return len({"local", "sharding", "stage-2", "stage-3", "offload"}.intersection(strategies)) < 2


def build(recipe):
    def guard(stage, kind="own"):
        return m.on({"own": stage, "none": None, "all": "all"}[kind] if recipe["marked"] else None)

    def fed(name, width, dtype="float32"):
        """The tokens of all rows come end to end, so that the same layers can take them."""
        if not recipe["has_tokens"]:
            return data(name, [-1, width], dtype)
        return data(name, [-1, -1, width], dtype).reshape([-1, width])

    y, mask, shared = fed("y", 1, "int64"), fed("mask", 1), nn.Linear(m.WIDTH, m.WIDTH)
    values = [(0, fed("x", m.WIDTH))]
    for stage, layers in enumerate(recipe["stages"]):
        for kind, mark, *picks in layers:
            a, b = (values[-1 - pick % len(values)][1] for pick in picks)
            with guard(stage, mark):
                values.append((stage, (LAYERS | INEXACT_LAYERS)[kind](a, b, shared)))
        with guard(stage):
            own = values[-1 - len(layers) :]
            values.append((stage, m.dense(sum((value for _, value in own[1:]), own[0][1]))))
    loss = None
    for kind, pick in recipe["terms"]:  # the first is on the last value, and others anywhere
        stage, value = values[-1 if loss is None else -1 - pick % len(values)]
        with guard(stage):
            term = (TERMS | LONE_TERMS)[kind](value, y, mask)
        loss = term if loss is None else loss + term
    return loss


def batch(rng, rows, step):
    feed = {**m.vectors(rng, rows, step), "mask": (rng.random((rows, 1)) < 0.6).astype("float32")}
    feed["y"][-1], feed["mask"][-1] = 1, 1  # no count is zero for the whole batch
    return feed


def batch_of_tokens(rng, rows, step):
    length = (5, 4)[step]
    feed = batch(rng, rows * length, step)
    return {name: array.reshape(rows, length, -1) for name, array in feed.items()}


def case_of(recipe):
    switches = [(STRATEGIES | INEXACT_STRATEGIES)[name] for name in recipe["strategies"]]
    offloads = "offload" in recipe["strategies"] or recipe["ladder"]
    return Case(
        json.dumps(recipe),
        partial(build, recipe),
        batch_of_tokens if recipe["has_tokens"] else batch,
        recipe["ranks"],
        recipe["replicas"],
        recipe["micro_batches"],
        recipe["schedule"],
        OPTIMIZERS[recipe["optimizer"]],
        {
            "pipeline_degree": recipe["ranks"],
            "chunks": recipe["chunks"],
            "hardware": "h100" if offloads else None,
        },
        {name: value for switch in switches for name, value in switch.items()},
        tuple(map(tuple, recipe["rows"])),
        tensor=recipe["tensor"],
        context=recipe["context"],
        ladder=tuple(recipe["ladder"]),
    )


def main(folder):
    from transpiler import fleet

    warnings.simplefilter("ignore")
    fleet.init(is_collective=True)
    rank = fleet.worker_index()
    for index, recipe in enumerate(json.loads((folder / "recipes.json").read_text())):
        print(json.dumps(recipe))
        np.savez(folder / f"{index}.{rank}.npz", **train(case_of(recipe), rank))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
