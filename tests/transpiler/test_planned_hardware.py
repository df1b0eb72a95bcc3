"""Paddle's graphs as the planner prices them for an accelerator."""

import paddle
import pytest
from paddle import nn
from paddle.nn import functional as F
from paddle.static import data

from passes.analysis.dataflow import data_read
from passes.ir import FORWARD
from passes.ops.registry import types_with
from passes.planner.kernels import kernels_of
from passes.planner.layouts import LayoutSearch
from passes.settings import Settings
from tests.support.scripting import fresh_programs, sgd
from tools import hardware_benchmark as benchmark
from transpiler.frontend.program import import_program
from transpiler.lowering.lowering import Lowering

ON_H100 = Settings().on_device(False, True)


@pytest.fixture(autouse=True)
def programs():
    with fresh_programs():
        yield


def imported(loss):
    return import_program(sgd(), loss, paddle.static.default_startup_program(), Settings())


def weight(*shape):
    return paddle.create_parameter(shape, "float32").exp()


@pytest.mark.parametrize("row", benchmark.MEASURED["transformer"], ids=lambda row: row["width"])
def test_a_block_and_a_head_cost_what_they_do_on_an_h100(row):
    for part, (seconds, kept) in benchmark.transformer(**row).items():
        assert seconds == pytest.approx(row[part]["forward"] + row[part]["backward"], rel=0.2)
        assert kept == pytest.approx(row[part]["kept_bytes"], rel=0.1)


@pytest.mark.parametrize(("tokens", "scores"), [(128, 2 * 128 * 128), (1024, 0)])
def test_only_short_attention_on_a_cpu_keeps_its_scores(tokens, scores):
    def kept_bytes(settings):
        kernels = kernels_of(graph, settings, 1)
        (gradient,) = (
            op for op in kernels.graph.ops if op.type.startswith(("flash", "att")) and op.forward
        )
        return sum(kernels.sizes[name] for name in set(gradient.inputs))

    x = weight(1, tokens, 2, 16)
    graph = imported(F.scaled_dot_product_attention(x, x, x, is_causal=True).mean()).graph
    assert kept_bytes(Settings()) - kept_bytes(ON_H100) == scores * 4


def test_attention_that_no_device_fuses_keeps_its_ops():
    graph = imported(nn.MultiHeadAttention(16, 2)(weight(2, 8, 16)).mean()).graph
    assert "softmax" in {op.type for op in kernels_of(graph, ON_H100, 1).graph.ops}


def test_the_gradients_that_need_only_shapes_are_those_that_paddle_says():
    x, y, index = weight(4, 6), weight(4, 6), data("index", [2], "int64")
    constant = data("constant", [4, 6])
    results = [
        *(x + y, x - y, x + x, x * y, x.reshape([24]), x.flatten(), x.unsqueeze(0).squeeze(0)),
        *(x.sum(0), x[1:], x[::2], x.expand([2, 4, 6]), x.tile([2, 1]), x.tanh()),
        *(paddle.concat([x, y]), paddle.stack([x, y]), paddle.where(x > y, x, y)),
        *(x.gather(index), x.gather_nd(index), x.index_select(index), F.embedding(index, x)),
        *(F.pad(x, [1, 1, 1, 1]), x.exp() * constant, constant * x.exp(), x.exp() @ constant.T),
    ]
    found = imported(paddle.add_n([each.mean() for each in results]))
    graph, lowering = found.graph, Lowering(found.originals, found.graph.types)
    assert types_with(gradient_needs_only_shapes=True) <= {op.type for op in graph.ops}
    pairs = [
        pair for pair in zip(graph.ops, data_read(graph, on_cpu=True)) if pair[0].role != FORWARD
    ]
    assert [op.type for op, read in pairs if set(read) != lowering.data_read_by([op])] == []


def test_a_search_for_one_hosts_cores_tries_tensor_ranks():
    with fresh_programs() as (_, startup):
        loss = benchmark.block(paddle.static.data("x", [-1, 16, 256]), 256).mean()
        imported = import_program(sgd(), loss, startup, Settings())
    search = LayoutSearch(imported.graph, imported.settings, 2, 8)
    assert {each.tensor_degree for each in search.candidates} == {1, 2}
