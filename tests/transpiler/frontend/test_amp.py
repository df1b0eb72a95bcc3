"""Mixed precision in a world of one, and the programs that it transpiles to."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn, optimizer

import transpiler
from passes.errors import TranspileError
from tests.support import models as m
from tests.support.harness import Case, started, train, under
from tests.support.programs import compile_case
from transpiler.bindings import precision
from transpiler.runtime.pipeline import Pipeline


def case_of(build, data=m.vectors, configs=None, **more):
    options = {"amp": True, "amp_configs": {"use_pure_bf16": True, **(configs or {})}}
    return Case("amp", build, data, ranks=1, options=options, **more)


def compiled(case, world_size=2):
    return compile_case(replace(case, replicas=world_size)).program


def narrow_types(program):
    ops = [op for op in program.ops if op.role == "forward" and op.key is not None]
    return [op.type for op in ops if "16" in program.types[op.outputs[0]].dtype]


def rounded(x):
    return x.astype("bfloat16").astype("float32")


def convolutional(narrow=lambda x: x):
    image = m.features().reshape([-1, 2, 2, 2])
    kernel, weight = nn.Conv2D(2, 3, 2).weight, nn.Linear(3, m.CLASSES).weight
    hidden = narrow(F.conv2d(narrow(image), narrow(kernel))).flatten(1).tanh()
    logits = narrow(narrow(hidden) @ narrow(weight))
    return {"loss": F.cross_entropy(logits, m.labels()), "logits": logits}


def test_equals_plain_paddle_with_the_casts_written_out():
    case = case_of(convolutional, micro_batches=1)
    ours, expected = train(case, 0), train(replace(case, build=partial(convolutional, rounded)))
    assert ours.keys() == expected.keys()
    for key, value in expected.items():
        assert ours[key].dtype == np.float32
        np.testing.assert_allclose(ours[key], value, rtol=1e-6, atol=1e-7, err_msg=key)


def test_the_users_values_serve_as_checkpoints_and_weights_and_in_test_mode():
    def build():
        hidden = m.trunk(2) @ nn.Linear(m.WIDTH, m.WIDTH).weight
        ones = paddle.ones_like(hidden)[:, 0]
        options = {"recompute": True, "checkpoints": [hidden], "loss_weight": ones @ ones}
        return {"loss": m.classify(hidden), "hidden": hidden, "options": options}

    case = case_of(build)
    with started(case, 0) as run:
        tested = run.executor.run(
            transpiler.for_test(run.main), case.feed(0), [run.values["hidden"]]
        )
        np.testing.assert_array_equal(run.step(0)["hidden"], tested[0])
    ours, expected = train(case, 0), train(case)
    for key, value in expected.items():
        np.testing.assert_allclose(ours[key], value, atol=0.03, err_msg=key)


def test_a_loss_that_divides_by_a_count_stays_exact():
    case = case_of(partial(m.chain, 2, ignore_index=0))
    ours, expected = train(case, 0), train(case)
    for name, weight in under("after", expected).items():
        move = np.linalg.norm(weight - expected[f"before/{name}"])
        assert np.linalg.norm(ours[f"after/{name}"] - weight) < 0.03 * move


OPTIMIZERS = "SGD Momentum Adam AdamW Adamax Adagrad Adadelta RMSProp Lamb NAdam RAdam ASGD Rprop"


@pytest.mark.parametrize("name", OPTIMIZERS.split())
def test_a_skipped_step_changes_only_the_loss_scale(name):
    make = partial(getattr(optimizer, name), 0.1)
    case = case_of(lambda: m.classify(m.features()), optimizer=make, micro_batches=1)
    with started(case, 0) as run:
        pipeline = Pipeline.find(run.main)

        def step(factor):
            feed = case.feed(0)
            run.executor.run(run.main, {**feed, "x": feed["x"] * factor})
            found = np.array(pipeline.here.last_runner.interpreter.values["@found_inf"]).item()
            state = {
                n: pipeline.here.scope.find_var(n).get_tensor() for n in pipeline.program.state
            }
            return found, {n: np.array(tensor).tobytes() for n, tensor in state.items()}

        flags, states = zip(step(1), step(np.nan), step(np.nan), step(1))
    assert flags == (0, 1, 1, 0)
    changes = [{n for n in a if a[n] != b[n]} for a, b in pairwise(states)]
    assert changes[:2] == [{"@good_steps", "@bad_steps"}, {"@bad_steps", "@loss_scale"}]
    assert changes[2] >= set(run.parameters)


@pytest.mark.parametrize("merge_steps", [1, 2])
def test_gradients_are_left_unscaled(merge_steps):
    def gradient(case):
        with started(case, 0) as run:
            run.step(0)
            pipeline = Pipeline.find(run.main)
            name = pipeline.program.gradients["linear_0.w_0"]
            return np.array(pipeline.here.last_runner.interpreter.values[name])

    merge = {"gradient_merge": True, "gradient_merge_configs": {"k_steps": merge_steps}}
    configs = {"custom_black_list": ["matmul"], "use_dynamic_loss_scaling": False}
    case = case_of(m.chain, configs=configs, strategy=merge)
    plain = train(replace(case, rows=case.rows[:1]))
    expected = (plain["before/linear_0.w_0"] - plain["after/linear_0.w_0"]) / 0.1
    np.testing.assert_allclose(gradient(case), expected, atol=1e-6)


def test_float16_transpiles_with_casts_but_does_not_run_on_a_cpu():
    case = case_of(m.chain, configs={"use_pure_bf16": False})
    program = compiled(case, world_size=4)
    products = [op for op in program.ops if op.type == "matmul"]
    assert [op.stage for op in products] == [0, 1, 1]
    made_by = {name: op for op in program.ops for name in op.outputs}
    for op in products:
        assert {program.types[name].dtype for name in (*op.inputs, *op.outputs)} == {"float16"}
        assert [(made_by[name].type, made_by[name].section) for name in op.inputs] == [
            ("convert", "F"),
            ("convert", "begin"),
        ]
    assert {program.types[g].dtype for g in program.gradients.values()} == {"float32"}
    assert [op.attrs["scale"] for op in program.ops if op.type == "scale"] == [1 / (4 * 2)]
    with pytest.raises(TranspileError, match=r"float16.*use_pure_bf16"), started(case, 0):
        pass


@pytest.mark.parametrize(
    ("configs", "expected"),
    [
        ({}, ["matmul"] * 3),
        ({"custom_white_list": ["tanh"], "custom_black_list": ["matmul_v2"]}, ["tanh"] * 2),
        ({"custom_white_list": ["elementwise_add"]}, ["matmul", "add"] * 3),
        ({"custom_black_varnames": ["x", "linear_2.w_0"]}, ["matmul"]),
    ],
)
def test_the_lists_choose_what_is_cast(configs, expected):
    assert narrow_types(compiled(case_of(m.chain, configs=configs))) == expected


def test_weight_gradients_still_wait_for_the_w_tasks():
    program = compiled(case_of(m.chain, schedule="ZBH1"))
    late = [op for op in program.ops if op.type == "matmul_grad" and op.section == "W"]
    assert [op.stage for op in late] == [1, 1, 0]


def test_a_wide_white_list_trains():
    white = ["layer_norm", "softmax", "gelu", "add", "scale", "dropout", "reshape2", "transpose"]
    build = partial(m.language_model, 1, dropout=1e-6)
    case = case_of(build, m.tokens, {"custom_white_list": white}, rows=(4, 4), micro_batches=1)
    ours, expected = train(case, 0), train(case)
    for key, value in expected.items():
        np.testing.assert_allclose(ours[key], value, atol=0.03, err_msg=key)


def float64():
    return paddle.create_parameter([2], "float64").sum()


def casting():
    return nn.Linear(m.WIDTH, 1)(m.features().astype("float64").astype("float32")).mean()


@pytest.mark.parametrize(
    ("build", "configs", "message"),
    [
        (m.chain, {"custom_black_list": ["matmull"]}, "'matmull', which is not one of Paddle's"),
        (m.chain, {"custom_white_list": ["tanh"], "custom_black_list": ["tanh"]}, "in both"),
        (m.chain, {"custom_black_varnames": ["tmp_0"]}, "names no parameter or input"),
        (casting, {"custom_white_list": ["cast"]}, r"test_amp.py:\d+.*`cast`"),
        (float64, {}, "is float64"),
    ],
)
def test_refusals(build, configs, message):
    with pytest.raises(TranspileError, match=message), started(case_of(build, configs=configs), 0):
        pass


def test_old_names_of_ops_are_known():
    names = [
        "matmul",
        "matmul_v2",
        "elementwise_add",
        "reduce_sum",
        "reshape2",
        "gelu",
        "no_such_op",
    ]
    expected = ["matmul", "matmul", "add", "sum", "reshape", "gelu", None]
    assert [precision.op_type(name) for name in names] == expected
    assert all(map(precision.op_type, ["softmax_with_cross_entropy", "lookup_table", "mul"]))
