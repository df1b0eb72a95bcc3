"""Level O2 in a world of one, and the programs that it transpiles to."""

from dataclasses import replace
from functools import partial

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

import transpiler
from passes.ir import FORWARD
from tests.support import models as m
from tests.support.harness import Case, assert_matches, started, train, under
from tests.support.programs import compile_case
from transpiler.runtime.pipeline import Pipeline


def case_of(build, data=m.vectors, configs=None, **more):
    configs = {"use_pure_bf16": True, "use_pure_fp16": True, **(configs or {})}
    return Case("pure", build, data, ranks=1, options={"amp": True, "amp_configs": configs}, **more)


def compiled(case):
    return compile_case(replace(case, ranks=2)).program


def stored_in_16_bits(program):
    ops = (op for op in program.ops if op.role == FORWARD and op.key is not None)
    return [op.type for op in ops if program.types[op.outputs[0]].dtype == "bfloat16"]


def rounded(x):
    return x.astype("bfloat16").astype("float32")


def layers(narrow=lambda x: x):
    first, second = nn.Linear(m.WIDTH, m.WIDTH), nn.Linear(m.WIDTH, m.CLASSES)
    hidden = narrow(narrow(m.features()) @ narrow(first.weight))
    hidden = narrow(F.gelu(narrow(hidden + narrow(first.bias))))
    logits = narrow(hidden @ narrow(second.weight)) + second.bias
    return {"loss": F.cross_entropy(logits, m.labels()), "hidden": hidden, "logits": logits}


def test_equals_plain_paddle_with_the_casts_written_out():
    case = case_of(layers, micro_batches=1, rows=(8,))
    ours, expected = train(case, 0), train(replace(case, build=partial(layers, rounded)))
    assert ours.keys() == expected.keys()
    assert {value.dtype for value in ours.values()} == {np.dtype("float32")}
    for key, value in under("0", expected).items():
        np.testing.assert_allclose(ours[f"0/{key}"], value, rtol=1e-6, err_msg=key)
    assert not np.allclose(ours["0/hidden"], train(case)["0/hidden"], rtol=1e-4)
    assert_matches(replace(case, build=partial(layers, rounded)), [ours], 5e-3)


def test_weights_activations_and_transfers_have_16_bits_and_masters_and_sums_have_32():
    program = compiled(case_of(partial(m.language_model, tied=True), m.tokens))

    def dtypes(names):
        return {program.types[name].dtype for name in names}

    def operands(*types):
        return [name for op in program.ops if op.type in types for name in op.inputs]

    assert dtypes(operands("send_v2", "matmul", "matmul_grad", "gelu_grad")) == {"bfloat16"}
    assert dtypes([*program.gradients, *program.gradients.values(), program.loss]) == {"float32"}
    copies = [
        (op.rank, *op.inputs)
        for op in program.ops
        if op.type == "convert" and op.section == "begin"
    ]
    assert len(copies) == len(set(copies)) == 2 * 8 + 1


def test_steps_too_small_for_16_bits_add_up_in_the_masters():
    case = case_of(layers, optimizer=lambda: paddle.optimizer.SGD(1e-4), rows=(8,) * 4)
    ours = train(case, 0)
    before, after = ours["before/linear_0.w_0"], ours["after/linear_0.w_0"]
    assert 0 < np.abs(after - before).max() < 2**-9 * np.abs(before).mean()
    assert_matches(case, [ours], 0.02)


def test_a_language_model_learns_what_it_learns_in_float32():
    def same_text(rng, rows, step):
        return m.tokens(np.random.default_rng(0), rows, step)

    adamw = partial(paddle.optimizer.AdamW, 0.01)
    case = case_of(partial(m.language_model, 1, 2), same_text, optimizer=adamw, rows=(8,) * 30)
    ours, expected = (
        [run[f"{n}/loss"] for n in range(30)] for run in (train(case, 0), train(case))
    )
    assert expected[-1] < expected[0] / 2
    np.testing.assert_allclose(ours, expected, rtol=0.03)


def delicate():
    """Positions past 256, a row that is masked throughout, and a count of 301."""
    positions = paddle.arange(1000, 1000 + m.WIDTH).astype("float32")[:, None]
    rates = paddle.create_parameter(
        [m.WIDTH], "float32", "rates", default_initializer=nn.initializer.Constant(0.7)
    )
    rates.stop_gradient = True
    angles = (positions @ rates[None]).sin()[:, 0]
    hidden = m.dense(m.dense(m.features()) * angles)
    mask = paddle.full([m.WIDTH], paddle.finfo("float32").min)
    logits = m.logits_of(F.softmax(m.dense(hidden) + mask) + hidden)
    count = (logits[:, :1] * 0 + 301).mean()
    return {"loss": F.cross_entropy(logits, m.labels()), "angles": angles, "count": count}


def test_positions_masks_and_the_loss_stay_float32():
    case = case_of(delicate)
    ours = train(case, 0)
    expected = assert_matches(case, [ours], 0.03)
    for key in ("0/angles", "0/count"):
        np.testing.assert_allclose(ours[key], expected[key], rtol=1e-6)


@pytest.mark.parametrize(
    ("configs", "expected"),
    [
        ({}, ["matmul", "add", "tanh"] * 2 + ["matmul"]),
        ({"custom_black_list": ["tanh"]}, ["matmul", "add"] * 2 + ["matmul"]),
        ({"custom_black_varnames": ["x"]}, ["matmul", "add", "tanh", "matmul"]),
        (
            {"custom_white_list": ["elementwise_add"]},
            ["matmul", "add", "tanh"] * 2 + ["matmul", "add"],
        ),
    ],
)
def test_the_lists_choose_what_is_cast(configs, expected):
    assert stored_in_16_bits(compiled(case_of(m.chain, configs=configs))) == expected


def test_control_flow_and_ops_without_a_rule_get_float32():
    def build():
        hidden = m.dense(m.features())
        turned = paddle.static.nn.cond(paddle.full([], 1.0) > 0, hidden.sin, hidden.cos)
        return m.classify(m.dense(turned.cumsum(1) + hidden))

    case = case_of(build)
    assert_matches(case, [train(case, 0)], 0.03)


def test_norm_kernels_get_their_gains_and_statistics_in_float32():
    def build():
        return m.classify(nn.BatchNorm1D(m.WIDTH)(nn.LayerNorm(m.WIDTH)(m.dense(m.features()))))

    program = compile_case(case_of(build, micro_batches=1)).program
    norms = [op for op in program.ops if "norm" in op.type]
    assert len(norms) == 4
    for op in norms:
        types = [program.types[name] for name in (*op.inputs, *op.outputs) if name]
        floats = (each for each in types if each.is_float)
        assert all((each.dtype == "bfloat16") == (len(each.shape) == 2) for each in floats), op


def test_evaluation_sees_new_weights_and_no_copies_outlive_a_step():
    case = case_of(layers)
    with started(case, 0) as run:
        test = transpiler.for_test(run.main)
        for step in range(2):
            (loss,) = run.executor.run(test, case.feed(step), [run.values["loss"]])
            assert run.step(step)["loss"] == loss
        runners = Pipeline.find(run.main).here.runners.values()
        assert not [name for each in runners for name in each.interpreter.values if "CAST" in name]
