"""Replicas that split the optimizer's state learn what one process learns."""

from functools import partial

import numpy as np
import paddle
import pytest
from paddle import nn, optimizer

from tests.support import models as m
from tests.support.harness import Case, assert_matches, under
from transpiler import PipelineOptimizer
from transpiler.bindings import tensors
from transpiler.runtime.pipeline import Pipeline


def one_large_table(stages=1):
    """Nearly all weights are in one tied table, whose rows do not divide evenly."""
    with m.on(0):
        table = nn.Embedding(101, m.WIDTH)
        h = m.dense(table(paddle.static.data("x", [-1, m.LENGTH], "int64")))
    with m.on(stages - 1):
        logits = paddle.matmul(m.dense(h), table.weight, transpose_y=True)
        return nn.functional.cross_entropy(logits, paddle.static.data("y", [-1, m.LENGTH], "int64"))


def odd_shapes():
    """Vectors with fewer elements than replicas, and a stack that is cut on its last dim."""
    table = nn.Embedding(m.VOCABULARY, 3)
    h = nn.LayerNorm(3)(table(paddle.static.data("x", [-1, m.LENGTH], "int64")))
    stack = nn.Layer().create_parameter([2, 3, 4 * m.VOCABULARY])
    logits = paddle.matmul(h, stack[0] * stack[1] + stack[0]) * nn.Layer().create_parameter([1])
    return nn.functional.cross_entropy(logits, paddle.static.data("y", [-1, m.LENGTH], "int64"))


def beside_another_pipeline():
    with paddle.static.program_guard(paddle.static.Program()):
        PipelineOptimizer(optimizer.Adam(), sharding=True).minimize(m.chain(1))
    return one_large_table()


def optimizer_state(run):
    """What is really in the scope. A part is filed under its name, its dim and its start."""
    pipeline, scope = Pipeline.find(run.main), paddle.static.global_scope()
    if pipeline is None:
        ops = run.main.global_block().ops
        names = [op.attrs()["name"] for op in ops if op.name() == "pd_op.data"]
        held = {name: tensors.find(scope, name) for name in names}
        return {f"state/{name}": np.array(t) for name, t in held.items() if t is not None}
    state = {}
    for name in pipeline.program.state:
        assert pipeline.here.holds(name) == (tensors.find(scope, name) is not None), name
    for name, shard in pipeline.program.shards_on("data").items():
        ((start, stop),) = shard.ranges(pipeline.here.at.data)
        if name in pipeline.program.state and pipeline.here.holds(name) and start < stop:
            state[f"state/{name}/{shard.dim}/{start}"] = np.array(tensors.find(scope, name))
    return state


sharded = partial(Case, data=m.tokens, strategy={"sharding": True}, after=optimizer_state)
ELEMENTWISE = {
    "momentum": lambda: optimizer.Momentum(
        0.1, weight_decay=paddle.regularizer.L1Decay(0.01), grad_clip=nn.ClipGradByNorm(0.1)
    ),
    "amsgrad": lambda: optimizer.Adam(0.01, epsilon=1e-3, amsgrad=True),
    "adamax": lambda: optimizer.Adamax(0.01, epsilon=1e-3),
    "adagrad": lambda: optimizer.Adagrad(0.01, epsilon=1e-3, initial_accumulator_value=0.1),
    "adadelta": lambda: optimizer.Adadelta(1.0),
    "rmsprop": lambda: optimizer.RMSProp(0.01, epsilon=1e-3, momentum=0.9, centered=True),
    "nadam": lambda: optimizer.NAdam(0.01, epsilon=1e-3),
    "radam": lambda: optimizer.RAdam(0.1, epsilon=1e-3),
    "rprop": lambda: optimizer.Rprop(0.01),
}
WHOLE = {
    "lamb": lambda: optimizer.Lamb(0.01, epsilon=1e-3),
    "asgd": lambda: optimizer.ASGD(0.1, batch_num=2),
    "sgd": m.clipped_sgd,
}
DIVIDED = [
    sharded("tied", partial(one_large_table, 2), replicas=2, optimizer=m.adamw_recipe),
    sharded("four-replicas", one_large_table, ranks=1, replicas=4, optimizer=m.adamw_recipe),
    sharded("empty-parts", odd_shapes, ranks=1, replicas=4, optimizer=m.adamw_recipe),
    sharded("one-startup", beside_another_pipeline, ranks=1, replicas=2, optimizer=m.adamw_recipe),
    *(
        sharded(name, one_large_table, ranks=1, replicas=2, optimizer=make)
        for name, make in ELEMENTWISE.items()
    ),
]
CASES = [
    *DIVIDED,
    *(sharded(n, one_large_table, ranks=1, replicas=2, optimizer=f) for n, f in WHOLE.items()),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_weights_and_state_match_one_process(case, trained):
    results = trained(case)
    expected = under("state", assert_matches(case, results))
    parts = {key: part for result in results for key, part in under("state", result).items()}
    assert bool(parts) == (case.name != "sgd")
    for key, part in parts.items():
        name, *place = key.split("/")
        dim, start = map(int, place)
        wanted = expected[name].take(range(start, start + part.shape[dim]), dim)
        np.testing.assert_allclose(part, wanted, rtol=1e-3, atol=1e-6, err_msg=key)


@pytest.mark.parametrize("case", DIVIDED, ids=str)
def test_a_rank_holds_its_share_of_the_state(case, trained):
    sizes = [sum(a.nbytes for a in under("state", result).values()) for result in trained(case)]
    by_replica = np.reshape(sizes, (case.replicas, case.ranks))
    np.testing.assert_allclose(by_replica / by_replica.sum(axis=0), 1 / case.replicas, rtol=0.1)
