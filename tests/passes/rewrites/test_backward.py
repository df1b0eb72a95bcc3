"""The passes that reshape the backward pass."""

from dataclasses import replace

from passes.analysis.dataflow import random_streams
from passes.ir import Scaling, Type
from passes.rewrites.backward.accumulate import Accumulate
from passes.rewrites.backward.recompute import Recompute
from passes.rewrites.backward.split_backward import SplitBackward
from passes.rewrites.cpu.bias_gradients import BiasGradients
from passes.rewrites.cpu.fuse_linear import FuseLinear
from passes.rewrites.loss.scale_loss import ScaleLoss
from passes.rewrites.placement.seed_random import SeedRandom
from tests.support.text_ir import lines, program, show


def test_the_seed_is_the_weight_over_micro_batches_and_replicas():
    before = program(
        "BW[0] seed = full_like(loss)",
        types={"seed": Type("float32")},
        loss_gradient="seed",
        scaling=Scaling("@loss_weight"),
    )
    (op,) = ScaleLoss(micro_batches=4, replicas=2)(before).ops
    assert (op.type, op.inputs, op.attrs) == ("scale", ("@loss_weight",), {"scale": 0.125})


def test_the_parts_of_a_tied_gradient_are_added_where_they_arise():
    before = """
        BW[1] late = g_grad(w)
        BW[0] early = f_grad(w)
        BW[0] dw = add_n(late, early)
        update w = sgd_(w, dw)
    """
    after = """
        BW[1] late = g_grad(w)
        BW[1] w@GRAD@MERGED = accumulate(w@GRAD@MERGED, late)
        BW[0] early = f_grad(w)
        BW[0] w@GRAD@MERGED = accumulate(w@GRAD@MERGED, early)
        update w = sgd_(w, w@GRAD@MERGED)
    """
    assert show(Accumulate()(program(before, "w", gradients={"w": "dw"})).ops) == lines(after)


def test_recompute_goes_back_to_the_nearest_checkpoint_and_replays_dropout():
    before = """
        F[0] a = dropout(x)
        F[0] b = g(a)
        F[0] c = h(b)
        BW[0] db = h_grad(c, dc) {forward=2}
        BW[0] da = g_grad(a, db) {forward=1}
    """
    after = """
        BW[0] c@AGAIN = h(b)
        BW[0] db = h_grad(c@AGAIN, dc)
        BW[0] seed(stream=0, shared=False)
        BW[0] a@AGAIN = dropout(x)
        BW[0] da = g_grad(a@AGAIN, db)
    """
    graph = program(before)
    ops = SeedRandom(random_streams(graph))(Recompute(True, {"b"})(graph)).ops
    assert show(op for op in ops if op.section == "BW") == lines(after)
    first, second = (op.attrs for op in ops if op.type == "seed")
    assert first == second


def test_only_weight_gradients_wait_and_layer_norm_stays_whole():
    before = """
        F[0] a = embedding(x, table)
        F[0] b = layer_norm(a, gain)
        F[0] c = matmul(b, w)
        BW[0] db, dw = matmul_grad(b, w, dc) {forward=2}
        BW[0] W = accumulate(W, dw)
        BW[0] da, dgain = layer_norm_grad(a, gain, db) {forward=1}
        BW[0] G = accumulate(G, dgain)
        BW[0] dtable = embedding_grad(x, da) {forward=0}
        BW[0] T = accumulate(T, dtable)
    """
    after = """
        B[0] db, _ = matmul_grad(b, w, dc)
        W[0] _, dw = matmul_grad(b, w, dc)
        W[0] W = accumulate(W, dw)
        B[0] da, dgain = layer_norm_grad(a, gain, db)
        W[0] G = accumulate(G, dgain)
        W[0] dtable = embedding_grad(x, da)
        W[0] T = accumulate(T, dtable)
    """
    assert show(SplitBackward()(program(before, "table gain w")).ops[3:]) == lines(after)


LINEAR = """
    F[0] p = matmul(x, w)
    F[0] y = add(p, b)
    BW[0] dp, db = add_grad(p, b, dy) {forward=1}
    BW[0] dw = matmul_grad(x, w, dp) {forward=0}
"""
VECTORS = dict.fromkeys(("b", "db"), Type("float32", (4,)))


def test_a_linear_layer_becomes_one_op_and_its_gradient_passes_through():
    after = """
        F[0] y = linear(x, w, b)
        BW[0] db = bias_gradient(dy)
        BW[0] dw = matmul_grad(x, w, dy)
    """
    before = program(LINEAR, types=VECTORS)
    one_line = before.with_ops(replace(op, source="model.py:1") for op in before.ops)
    assert show(FuseLinear()(BiasGradients()(one_line)).ops) == lines(after)


def test_a_product_on_a_line_of_its_own_can_still_be_fetched():
    simplified = BiasGradients()(program(LINEAR, types=VECTORS))
    assert FuseLinear()(simplified).ops == simplified.ops
