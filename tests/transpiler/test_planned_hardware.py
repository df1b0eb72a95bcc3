"""Paddle's graphs as the planner prices them for an accelerator."""

from dataclasses import replace

import paddle
import pytest
from paddle import nn
from paddle.nn import functional as F
from paddle.static import data

from passes.ir import ATTENTION, FORWARD
from passes.mesh import Mesh
from passes.ops.registry import types_with
from passes.planner.choose import Planner
from passes.planner.kernels import data_read, kernels_of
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


def attentions(loss):
    graph = kernels_of(imported(loss).graph, ON_H100, 1).graph
    made = {*graph.feeds, *graph.state}
    for op in graph.ops:
        assert made.issuperset(op.inputs), op
        made.update(op.outputs)
    return [op for op in graph.ops if op.type.startswith("flash_attn")], graph.types


def test_each_call_of_fused_attention_is_one_kernel():
    q, k, v, mask = weight(2, 8, 4, 16), weight(2, 6, 2, 16), weight(2, 6, 2, 16), weight(8, 6)
    first = F.scaled_dot_product_attention(q, k, v, mask, dropout_p=0.1, enable_gqa=True)
    second = F.scaled_dot_product_attention(first, first, first, is_causal=True)
    (masked, causal, _, gradient), types = attentions(second.mean())
    shapes = [tuple(value.shape) for value in (q, k, v, mask)]
    assert [types[name].shape for name in masked.inputs] == shapes
    assert sorted(types[name].shape for name in gradient.outputs) == sorted(shapes)
    assert causal.inputs == masked.outputs * 3
    assert (masked.attrs, causal.attrs) == ({"causal": False}, {"causal": True})


def test_attention_that_no_device_fuses_keeps_its_ops():
    assert not attentions(nn.MultiHeadAttention(16, 2)(weight(2, 8, 16)).mean())[0]


def test_no_cut_falls_inside_a_fused_kernel():
    x = benchmark.block(nn.Linear(8, 128)(data("x", [-1, 2048, 8])), 128)
    graph = imported(x.mean()).graph
    for degree in range(2, 7):
        planner = Planner(graph, replace(ON_H100, pipeline_degree=degree), Mesh(pipeline=degree))
        placed = planner.placed(planner.choose().cuts)
        assert len({op.stage for op in placed.ops if op.part_of == ATTENTION}) == 1


def test_the_gradients_that_need_only_shapes_are_those_that_paddle_says():
    x, y, index = weight(4, 6), weight(4, 6), data("index", [2], "int64")
    results = [
        *(x + y, x - y, x + x, x * y, x.reshape([24]), x.flatten(), x.unsqueeze(0).squeeze(0)),
        *(x.sum(0), x[1:], x[::2], x.expand([2, 4, 6]), x.tile([2, 1]), x.tanh()),
        *(paddle.concat([x, y]), paddle.stack([x, y]), paddle.where(x > y, x, y)),
        *(x.gather(index), x.gather_nd(index), x.index_select(index), F.embedding(index, x)),
        F.pad(x, [1, 1, 1, 1]),
    ]
    found = imported(paddle.add_n([each.mean() for each in results]))
    graph, lowering = found.graph, Lowering(found.originals, found.graph.types)
    assert types_with(gradient_needs_only_shapes=True) <= {op.type for op in graph.ops}
    pairs = [pair for pair in zip(graph.ops, data_read(graph)) if pair[0].role != FORWARD]
    assert [op.type for op, read in pairs if set(read) != lowering.data_read_by([op])] == []


def test_a_search_for_one_hosts_cores_tries_tensor_ranks():
    with fresh_programs() as (_, startup):
        loss = benchmark.block(paddle.static.data("x", [-1, 16, 256]), 256).mean()
        imported = import_program(sgd(), loss, startup, Settings())
    search = LayoutSearch(imported.graph, imported.settings, 2, 8)
    assert {each.tensor_degree for each in search.candidates} == {1, 2}
