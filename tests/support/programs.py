"""Correct programs of many kinds, compiled without peers."""

import functools
from functools import partial

import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.static import data

from passes.compile import compile_job
from passes.ir import Type
from passes.layout import resolve_mesh
from passes.ops.experts import MATMUL
from tests.support import models as m
from tests.support.harness import Case, distribute, on_ladder
from tests.support.ir_checks import check_ir
from transpiler import fleet  # noqa: F401 (it must see the guards)
from transpiler.cluster import session
from transpiler.frontend import expert_ops
from transpiler.frontend.program import import_program


def compile_case(case):
    """It checks the IR after every pass."""
    paddle.enable_static()
    programs = paddle.static.program_guard(paddle.static.Program(), paddle.static.Program())
    with session.pretend(0, case.world_size), paddle.utils.unique_name.guard(), programs:
        built = case.build()
        values = built if isinstance(built, dict) else {"loss": built}
        optimizer, startup = case.optimizer(), paddle.static.default_startup_program()
        settings = distribute(case, optimizer, values.get("options", {}))._settings
        imported = import_program(optimizer, values["loss"], startup, settings)
    graph, settings = imported.graph, imported.settings.on_device(True, False)
    check_ir("import", graph)
    mesh = resolve_mesh(graph.marks, settings, case.world_size)
    with on_ladder(*case.ladder):
        return compile_job(graph, settings, mesh, observe=check_ir)


def skips():
    with m.on(0):
        first = m.dense(m.features())
        other = m.dense(first)
    with m.on(1):
        second = m.dense(first) * other
    with m.on(2):
        third = m.dense(second + first)
    with m.on(3):
        return m.classify(third + first * second)


def tied():
    layer, h = nn.Linear(m.WIDTH, m.WIDTH), m.features()
    for stage in range(3):
        with m.on(stage):
            h = paddle.tanh(m.dense(h) if stage == 1 else layer(h))
    return m.classify(h)


def noisy():
    with m.on(0):
        steps = paddle.create_parameter([1], "float32", attr=paddle.ParamAttr(trainable=False))
        paddle.increment(steps)
        h = F.dropout(nn.BatchNorm1D(m.WIDTH)(m.dense(m.features())), 0.2)
    with m.on(1):
        return m.classify(F.dropout(m.dense(h), 0.1))


def each_row():
    return m.classify(m.trunk(), reduction="none").reshape([-1, 1])


def sums_and_counts():
    with m.on(0):
        mask, h = data("mask", [-1, 1]), m.dense(m.features())
        early = (h.square() * mask).sum() / mask.sum()
    with m.on(1):
        h.abs().sum() / mask.mean()  # only fetched
        return m.classify(m.dense(h), ignore_index=0) + early


def count_from_the_model():
    each = each_row()
    return each.sum() / (each > 1.3).astype("float32").sum().clip(min=1)


def selected_rows():
    each = each_row()
    return paddle.masked_select(each, each > 1.0).mean()


def given_weight():
    mask = data("mask", [-1, 1])
    count = mask.sum()
    return {"loss": (each_row() * mask).sum() / count, "options": {"loss_weight": count}}


def all_pairs():
    with m.on(0):
        h = m.dense(m.features())
        early = h.mean(axis=0).square().sum()
    with m.on(1):
        h = m.dense(h)
        return paddle.matmul(h, h, transpose_y=True).tanh().mean() + early


def normalised():
    with m.on(0):
        h = nn.BatchNorm1D(m.WIDTH)(m.dense(m.features()))
        h = F.dropout(h.reshape([paddle.shape(h)[0], 2, m.WIDTH // 2]), 0.1).flatten(1)
    with m.on(1):
        return m.classify(m.dense(h - h.mean(axis=0)).cumsum(axis=0))


def of_the_feed():
    with m.on(0):
        x = m.features()
        h = m.dense(x - x.mean(axis=0))
    with m.on(1):
        return m.dense(h).square().sum() / (paddle.shape(x)[0] - 1).astype("float32")


def distributed():
    with m.on(0):
        layer = nn.Linear(m.WIDTH, m.WIDTH)
        layer.weight.is_distributed = True
        h = layer(m.features())
    with m.on(1):
        return m.classify(h)


def wide():
    """Large enough for the faster kernels."""
    with m.on(0):
        h = nn.LayerNorm(1024)(m.dense(m.features(), 1024))
        h = h * nn.Layer().create_parameter([1024])
    with m.on(1):
        return m.classify(h)


def split_words():
    """A tied table, an MLP with dropout inside, and a product whose result is gathered."""
    with m.on(0):
        table = nn.Embedding(m.VOCABULARY + 1, m.WIDTH)
        h = table(data("x", [-1, m.LENGTH], "int64"))
        h = h + m.dense(F.dropout(m.dense(h, 16), 0.1))
    with m.on(1):
        logits = paddle.matmul(F.softmax(m.dense(h)), table.weight, transpose_y=True)
        return F.cross_entropy(logits, data("y", [-1, m.LENGTH], "int64"))


def attending():
    """Tokens are traded for heads, and gathered for an op that needs them all."""
    with m.on(0):
        h = nn.Embedding(m.VOCABULARY, m.WIDTH)(data("x", [-1, 8], "int64"))
        q = nn.Linear(m.WIDTH, 16)(F.dropout(h, 0.1)).reshape([0, 0, 4, 4])
        h = h + m.dense(F.scaled_dot_product_attention(q, q * 2, q * 3, is_causal=True).flatten(2))
    with m.on(1):
        return F.cross_entropy(m.dense(h.cumsum(1), m.VOCABULARY), data("y", [-1, 8], "int64"))


def two_ways():
    """A weight that is split by columns is also added to one that is split by rows."""
    first, second = (nn.Linear(m.WIDTH, m.WIDTH) for _ in range(2))
    h = second(paddle.tanh(first(m.features())))
    return {"loss": m.classify(h), "sum": first.weight + second.weight}


def narrow():
    """A weight that is stored in 16 bits."""
    with m.on(0):
        weight = nn.Layer().create_parameter([m.WIDTH], dtype="bfloat16", is_bias=True)
        h = m.dense(m.features()) + weight.astype("float32")
    with m.on(1):
        return m.classify(h)


def routed(h, stacked):
    """As a trace has it once it has fused four experts."""
    gates, chosen = F.softmax(nn.Linear(m.WIDTH, 4)(h)).topk(2)
    places = paddle.nonzero(F.one_hot(chosen, 4).transpose([2, 0, 1]))
    experts, rows, type = places[:, 0], places[:, 1], Type("float32", (-1, m.WIDTH))
    x = paddle.index_select(h, rows)
    for _ in range(2):
        shapes = [[4, m.WIDTH, m.WIDTH]] if stacked else [[m.WIDTH, m.WIDTH]] * 4
        given = x, experts, *map(nn.Layer().create_parameter, shapes)
        x = expert_ops.build(MATMUL, given, type, stacked=stacked, transposed=False).tanh()
    return h.index_add(rows, 0, x * gates.gather_nd(places[:, 1:]).unsqueeze(1))


def mixtures(stages=1):
    with m.on(0):
        h = routed(m.dense(m.features()), stacked=False)
    with m.on(stages - 1):
        return m.classify(routed(h, stacked=True), ignore_index=0)


def _case(name, build, ranks=2, replicas=2, **settings):
    return Case(name, build, m.vectors, ranks, replicas, micro_batches=3, **settings)


AMP = {"amp": True, "amp_configs": {"use_pure_bf16": True}}
PURE = {"amp": True, "amp_configs": {"use_pure_bf16": True, "use_pure_fp16": True}}
MERGE = {"gradient_merge": True, "gradient_merge_configs": {"k_steps": 2, "avg": True}}
LOCAL = {"localsgd": True, "localsgd_configs": {"k_steps": 2, "begin_step": 1}}
SHARDED = {"sharding": True, "sharding_configs": {"stage": 1}}
SCATTERED, SPREAD = ({"sharding": True, "sharding_configs": {"stage": n}} for n in (2, 3))
GROUPS = {"sharding": True, "sharding_configs": {"stage": 3, "sharding_degree": 2}}
OFFLOAD = {"sharding": True, "sharding_configs": {"optimize_offload": True}}
AHEAD, DEALT = {"hardware": "h100"}, {"expert_degree": 2}
CASES = {
    case.name: case
    for case in [
        _case("two-by-two", m.chain),
        _case("one-process", m.chain, 1, 1),
        _case("f-then-b", partial(m.chain, 3), 3, 1, schedule="F-then-B"),
        _case("unfused", m.chain, strategy={"fuse_all_reduce_ops": False}),
        _case("skips", skips, 4, 1),
        _case("interleaved", skips, 2, 1, schedule="VPP", options={"chunks": 2}),
        _case("zero-bubble-v", skips, schedule="ZBV"),
        _case("tied-and-clipped", tied, 3, optimizer=m.clipped_sgd),
        _case("distributed-parameter", distributed, optimizer=m.clipped_sgd),
        _case(
            "recomputed-noise", noisy, strategy={"recompute": True}, options={"whole_batch": False}
        ),
        _case("sums-and-counts", sums_and_counts),
        _case("count-from-the-model", count_from_the_model),
        _case("selected-rows", selected_rows),
        _case("given-weight", given_weight),
        _case("given-sum", partial(m.chain, reduction="sum"), options={"loss_reduction": "sum"}),
        _case("whole-batch", all_pairs, options={"whole_batch": True}),
        _case("batch-norm", normalised),
        _case("rows-of-the-feed", of_the_feed),
        _case("loss-scaling", m.chain, strategy=AMP),
        _case("gradient-merge", m.chain, strategy=MERGE),
        _case("local-sgd", m.chain, strategy=LOCAL),
        _case("sharded", m.chain, optimizer=m.adamw_recipe, strategy=SHARDED),
        _case("sharded-lamb", m.chain, optimizer=lambda: paddle.optimizer.Lamb(), strategy=SHARDED),
        _case("faster-kernels", wide, optimizer=m.adamw_recipe, strategy=SHARDED),
        _case("pure", m.chain, strategy=PURE),
        _case("stage-2", count_from_the_model, strategy=SCATTERED),
        _case(
            "stage-3-ahead", tied, 3, optimizer=m.clipped_sgd, strategy=SPREAD | AMP, options=AHEAD
        ),
        _case("stage-3-in-groups", m.chain, 1, 4, optimizer=m.adamw_recipe, strategy=GROUPS),
        _case("context", attending, 2, 1, context=2),
        _case("context-and-sequence", attending, 2, 1, context=2, tensor=2, strategy=SHARDED),
        _case(
            "offloaded",
            attending,
            2,
            1,
            tensor=2,
            schedule="ZBH1",
            ladder=(1.5, 1.0),
            options=AHEAD,
        ),
        _case(
            "offloaded-state",
            m.chain,
            optimizer=m.adamw_recipe,
            strategy=OFFLOAD | MERGE,
            options=AHEAD | {"fuse_grad_size_in_MB": 0},
        ),
        _case("experts", mixtures, 1, optimizer=m.clipped_sgd, options=DEALT),
        _case("experts-in-groups", partial(mixtures, 2), 2, 4, strategy=SHARDED, options=DEALT),
        _case("masters", narrow, optimizer=m.adamw_recipe),
        _case("together", tied, 3, optimizer=m.adamw_recipe, strategy=AMP | MERGE | SHARDED),
        _case("split-words", split_words, 2, 1, tensor=2, optimizer=m.clipped_sgd),
        _case("split-two-ways", two_ways, 1, 1, tensor=2),
        _case(
            "split-together", m.chain, tensor=2, optimizer=m.adamw_recipe, strategy=AMP | SHARDED
        ),
    ]
}


@functools.cache
def compiled(name):
    return compile_case(CASES[name])
