"""Calls of attention as one op. The simulated device runs those that get its flash kernel."""

from dataclasses import replace

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from paddle.static import data

import transpiler
from passes.ir import Type
from passes.rewrites.graph.fuse_attention import FuseAttention
from passes.settings import Settings
from tests.support.harness import Case, assert_matches, started, train
from tests.support.programs import compile_case
from tests.support.scripting import fresh_programs, sgd
from tests.support.text_ir import program
from transpiler.frontend.program import import_program

attend = F.scaled_dot_product_attention
WITH_FLASH = FuseAttention("float16", flash_version=2, on_cpu=False)


def learnt_mask():
    return nn.Layer().create_parameter([4, 4])


def padding(x):
    return (x.detach()[:, :, 0, 0] > -1).astype("float32")[:, None, None] * 5


# From two values of [rows, tokens, 4, 8], whose numbers of tokens are unknown, and a known one.
FLASH = {
    "to itself": lambda x, y, known: attend(x, x * 2, x, is_causal=True),
    "to another": lambda x, y, known: attend(x, y, y.sin(), scale=0.9),
    "grouped": lambda x, y, known: attend(x, y[:, :, :2], y[:, :, 2:], enable_gqa=True),
    "one key": lambda x, y, known: attend(x, x[:, :, :1], x[:, :, 3:], None, 0.0, True),
    "padded": lambda x, y, known: attend(x, y, y, padding(y)),
    "frozen keys": lambda x, y, known: attend(x, y.detach(), y),
    "inferred heads": lambda x, y, known: attend(*[x.reshape([0, 0, -1, 16])] * 3),
    "twice": lambda x, y, known: attend(*[attend(known, known, known)] * 3),
}
PLAIN = {
    "causal, to another": lambda x, y, known: attend(x, y, y, is_causal=True),
    "causal, to fewer": lambda x, y, known: attend(known, *[known[:, :2]] * 2, is_causal=True),
    "an odd head": lambda x, y, known: attend(*[known[..., :6]] * 3),
    "narrow values": lambda x, y, known: attend(x, y, y[..., :2]),
}
LEFT = {
    "a mask that learns": lambda x, y, known: attend(known, known, known, learnt_mask()),
    "keys for all rows": lambda x, y, known: attend(x, *[learnt_mask().tile([1, 2, 1, 2])] * 2),
}
CALLS = FLASH | PLAIN | LEFT
TOKENS = {"x": 5, "y": 3, "known": 4}


def model(call):
    sizes = {"x": -1, "y": -1, "known": 4}
    values = (nn.Linear(8, 8)(data(name, [-1, tokens, 4, 8])) for name, tokens in sizes.items())
    return call(*values).square().mean()


def feed(rng, rows, step):
    return {name: rng.normal(size=(rows, n, 4, 8)).astype("f") for name, n in TOKENS.items()}


def case_of(call, **more):
    return Case("attention", lambda: model(call), feed, ranks=1, micro_batches=2, **more)


@pytest.mark.parametrize("name", CALLS)
def test_learns_what_paddles_own_ops_learn(name):
    case = case_of(CALLS[name])
    assert_matches(case, [train(case, 0)], 1e-4)
    types = {op.type for op in compile_case(case).program.ops}
    assert ("attention" in types, "softmax" in types) == (name not in LEFT, name in LEFT)


@pytest.mark.parametrize("groups", [4, 2, 1])
def test_long_causal_attention_in_blocks_of_queries(groups):
    def long(x, y, known):
        rows = known.tile([1, 33, 1, 1])[:, 1:] * paddle.arange(131.0).sin().reshape([131, 1, 1])
        return attend(rows, rows.cos()[:, :, :groups], rows[:, :, -groups:, :6], None, 0.0, True)

    case = case_of(long)
    assert_matches(case, [train(case, 0)], 1e-4)
    (op,) = (op for op in compile_case(case).program.ops if op.type == "attention")
    assert op.attrs["causal"] and not op.attrs["keeps_scores"]


@pytest.mark.parametrize("name", FLASH | PLAIN)
def test_flash_takes_only_the_calls_whose_result_it_keeps(name):
    with fresh_programs() as (_, startup):
        imported = import_program(sgd(), model(CALLS[name]), startup, Settings())
    fused = WITH_FLASH(imported.history["import"]())
    kernels = {op.attrs.get("flash") for op in fused.ops if op.type.startswith("attention")}
    assert kernels == {"float16" if name in FLASH else None}


def test_cudas_float32_kernel_gives_way_only_to_flash():
    call = (
        "memory_efficient_attention(q, q, q, causal=True, dropout_p=0.5, is_test=False, scale=-1)"
    )
    graph = program(f"- y, sums, seed = {call} {{slots=('query', 'key', 'value')}}")
    graph = replace(
        graph, feeds=("q",), types={n: Type("float32", (2, 4, 2, 8)) for n in graph.types}
    )
    assert FuseAttention(on_cpu=False)(graph) == graph
    (op,) = WITH_FLASH(graph).ops
    assert (op.type, op.attrs["causal"], op.attrs["dropout"]) == ("attention", True, 0.5)


@pytest.mark.parametrize("groups", [4, 2])
def test_the_gradient_follows_the_dropout_mask_that_the_forward_pass_drew(groups):
    """With values of one, the loss is linear in their factor, and so gives its own gradient."""

    def build():
        x, factor = data("x", [-1, 5, 4, 8]), nn.Layer().create_parameter([1], is_bias=True)
        keys = x[:, :, :groups]
        values = paddle.ones_like(keys) * (factor + 1)
        return attend(x, keys, values, dropout_p=0.5, enable_gqa=True).mean()

    case = Case("dropout", build, lambda *given: {"x": feed(*given)["x"]}, ranks=1, rows=(8,))
    with started(case, 0) as run:
        (tested,) = run.executor.run(
            transpiler.for_test(run.main), case.feed(0), [run.values["loss"]]
        )
        loss = run.step(0)["loss"]
        (weight,) = run.weights().values()
    assert tested == pytest.approx(1) and loss != pytest.approx(1)
    np.testing.assert_allclose(weight, -0.1 * loss, rtol=1e-5)
