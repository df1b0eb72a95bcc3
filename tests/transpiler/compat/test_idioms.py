"""The idioms of fleet scripts, and the patches' silence towards other programs."""

import subprocess
import sys

import numpy as np
import paddle
import pytest
from paddle.static import CompiledProgram

from tests.support.models import CLASSES, chain, classify, dense, features, labels, on
from tests.support.scripting import (
    assert_trained_on,
    batch,
    fresh_programs,
    pipelined,
    run,
    sgd,
    start,
    strategy_with,
    weights_of,
)
from transpiler import TranspileError, for_test, layout
from transpiler.runtime.pipeline import Pipeline

FEEDS = [batch(0), batch(1)]


@pytest.fixture(autouse=True)
def main():
    with fresh_programs() as (main, _):
        yield main


@pytest.fixture
def loss():
    loss = chain()
    pipelined().minimize(loss)
    start()
    return loss


def inputs_of(main):
    found = [op.result(0) for op in main.global_block().ops if op.name() == "pd_op.data"]
    return sorted(found, key=lambda value: value.name)


class Rows(paddle.io.Dataset):
    def __init__(self, as_dict):
        self.rows = [row for feed in FEEDS for row in zip(feed["x"], feed["y"])]
        self.as_dict = as_dict

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return dict(zip("xy", self.rows[index])) if self.as_dict else self.rows[index]


@pytest.mark.parametrize("return_list", [False, True])
@pytest.mark.parametrize("as_dict", [False, True])
def test_a_data_loaders_batches(main, loss, as_dict, return_list):
    for feed in paddle.io.DataLoader(
        Rows(as_dict), inputs_of(main), paddle.CPUPlace(), return_list, batch_size=4
    ):
        run(main, feed)
    assert_trained_on(main, FEEDS)


@pytest.mark.parametrize("return_list", [False, True])
@pytest.mark.parametrize("home", [paddle.io, paddle.base.io], ids=["io", "base.io"])
def test_a_generators_batches(main, loss, home, return_list):
    loader = home.DataLoader.from_generator(inputs_of(main)[::-1], 2, return_list=return_list)
    loader.set_batch_generator(lambda: ((f["y"], f["x"]) for f in FEEDS), paddle.CPUPlace())
    for feed in loader():
        run(main, feed)
    assert_trained_on(main, FEEDS)


def test_a_list_whose_order_cannot_be_known(main):
    x, target = features(), paddle.static.data("target", [-1, 8])
    pipelined().minimize((paddle.nn.Linear(8, 8)(x) - target).square().mean())
    start()
    x, y = batch().values()
    with pytest.raises(TranspileError, match=r"item 0 .* fits \['target', 'x'\].*return_list"):
        run(main, [x, x])
    with pytest.raises(TranspileError, match=r"item 1 \(int64 \[4, 1\]\) fits no input"):
        run(main, [x, y])


def test_fc_and_compiled_programs(main):
    def build():
        with on(0):
            hidden = paddle.static.nn.fc(features(), 6, 1, "w0", "b0", activation="tanh")
        with on(1):
            logits = paddle.static.nn.fc(hidden, CLASSES, 1, "w1", "b1")
            return paddle.nn.functional.cross_entropy(logits, labels())

    loss = build()
    pipelined().minimize(loss)
    assert layout(main).stages == [0, 1]
    run(CompiledProgram(paddle.static.default_startup_program()))
    (tested,) = run(CompiledProgram(for_test(main)), FEEDS[0], [loss])
    compiled = CompiledProgram(main, build_strategy=paddle.static.BuildStrategy())
    np.testing.assert_allclose(run(compiled, FEEDS[0], [loss])[0], tested, 1e-6)
    run(feed=FEEDS[1])
    assert_trained_on(main, FEEDS, build)


def test_what_pir_lacks_is_refused_with_its_replacement(main, loss):
    executor, startup = paddle.static.Executor(), paddle.static.default_startup_program()
    generator = paddle.base.io.DataLoader.from_generator
    for idiom, replacement in [
        (lambda: main._pipeline_opt["section_program"], "executor.run"),
        (lambda: startup._pipeline_opt["startup_program"], "executor.run"),
        (lambda: main.clone(for_test=True), "transpiler.for_test"),
        (main.set_is_test_attr, "transpiler.for_test"),
        (lambda: paddle.static.Program().clone(True), "transpiler.for_test"),
        (lambda: executor.train_from_dataset(main), "DataLoader"),
        (lambda: executor.train_from_dataset(dataset=None), "DataLoader"),
        (lambda: executor.infer_from_dataset(for_test(main)), "DataLoader"),
        (lambda: generator(inputs_of(main), 2, iterable=False), "iterable=True"),
        (lambda: generator(inputs_of(main), 2, False, False), "iterable=True"),
    ]:
        with pytest.raises(TranspileError, match=replacement):
            idiom()
    assert getattr(main, "_pipeline_opt", None) is None
    run(main, FEEDS[0])
    assert_trained_on(main, FEEDS[:1])


def test_other_programs_fail_as_in_plain_paddle(loss):
    other = paddle.static.Program()
    assert not hasattr(other, "_pipeline_opt") and "_pipeline_opt" not in dir(other)
    for idiom, kind, message in [
        (lambda: other._pipeline_opt, AttributeError, "object has no attribute '_pipeline_opt'"),
        (lambda: paddle.static.Executor().train_from_dataset(other), AttributeError, "_pipeline"),
        (lambda: CompiledProgram(other), TypeError, "program_to_graph"),
        (lambda: other.clone(1, 2), TypeError, "incompatible"),
    ]:
        with pytest.raises(kind, match=message) as caught:
            idiom()
        assert type(caught.value) is kind
    with pytest.raises(TypeError):
        other.clone(for_test=True)
    other._pipeline_opt = {"local_rank": 0}
    assert other._pipeline_opt == {"local_rank": 0}


def test_a_clone_of_the_pipeline_trains_unless_it_was_changed(main, loss):
    run(main.clone(), FEEDS[0], [loss])
    clone = main.clone(paddle.pir.IrMapping()).clone()
    run(clone, FEEDS[1])
    with paddle.static.program_guard(clone):
        paddle.ones([1])
    with pytest.raises(TranspileError, match="after minimize"):
        run(clone, FEEDS[1])
    assert_trained_on(main, FEEDS)


def test_clones_that_were_made_for_inference_do_not_train(main):
    loss, mapping = chain(), paddle.pir.IrMapping()
    early = main.clone(mapping)
    pipelined().minimize(loss)
    start()
    run(main, FEEDS[0])
    (expected,) = run(for_test(main), FEEDS[1], [loss])
    np.testing.assert_allclose(run(early, FEEDS[1], [mapping.look_up(loss)])[0], expected, 1e-6)
    pruned = paddle.static.normalize_program(main, inputs_of(main), [loss])
    (mean,) = [op.operand_source(0) for op in pruned.global_block().ops if "fetch" in op.name()]
    np.testing.assert_allclose(run(pruned, FEEDS[1], [mean])[0], expected, 1e-6)
    mapping = paddle.pir.IrMapping()
    late = main.clone(mapping)
    late.set_is_test_attr()
    np.testing.assert_allclose(run(late, FEEDS[1], [mapping.look_up(loss)])[0], expected, 1e-6)
    assert_trained_on(main, FEEDS[:1])


def test_a_clone_of_a_plain_program_trains(main):
    sgd().minimize(chain())
    start()
    before = weights_of(main)
    run(main.clone(), FEEDS[0])
    assert all((weight != before[name]).any() for name, weight in weights_of(main).items())


LATE_IMPORT = """
import warnings
import paddle
import transpiler
import __main__ as unguarded

paddle.enable_static()
main = paddle.static.Program()
with paddle.static.program_guard(main), paddle.static.device_guard("gpu:1"):
    loss = paddle.static.nn.fc(paddle.static.data("x", [-1, 2]), 1).mean()

import sys
from transpiler.cluster import session

for name, value, size, options in [
    ("ranks", loss, 2, {}), ("off", loss, 2, {"pipeline": False}), ("alone", loss, 1, {}),
    ("unguarded", unguarded.loss, 2, {}),
]:
    with session.pretend(0, size) as job, warnings.catch_warnings(record=True) as seen:
        job.on_minimize = lambda _: sys.exit()  # so that the program can be minimized again
        warnings.simplefilter("always", transpiler.TranspileWarning)
        try:
            transpiler.PipelineOptimizer(paddle.optimizer.SGD(), **options).minimize(value)
        except transpiler.TranspileError as error:
            print(name, "refused", error)
        except SystemExit:
            print(name, "passed", *(w.message for w in seen if "Transpile" in str(w.category)))
"""
UNGUARDED = """
import paddle

paddle.enable_static()
loss = paddle.static.nn.fc(paddle.static.data("x", [-1, 2]), 1).mean()
import late
"""


def test_marks_made_before_the_import_are_not_lost_in_silence(tmp_path):
    (tmp_path / "late.py").write_text(LATE_IMPORT)
    (tmp_path / "unguarded.py").write_text(UNGUARDED)
    command = [sys.executable, tmp_path / "unguarded.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    said = dict(line.split(" ", 1) for line in done.stdout.splitlines())
    assert said["ranks"].startswith(f"refused {tmp_path / 'late.py'}: ")
    assert said["off"] == "passed"
    assert said["alone"].startswith("passed") and said["unguarded"].startswith("passed")
    for name in ("ranks", "alone", "unguarded"):
        assert "are lost. Put `from transpiler import fleet` at the top" in said[name]


def test_save_persistables_names_its_replacement(main, loss, tmp_path):
    with pytest.raises(TranspileError, match="save_checkpoint"):
        paddle.distributed.io.save_persistables(paddle.static.Executor(), str(tmp_path), main)


def test_activations_in_recompute_configs():
    def ops_with(spell):
        with fresh_programs() as (main, _):
            hidden = dense(features())
            loss = classify(dense(hidden))
            fields, options = spell(hidden)
            pipelined(strategy=strategy_with(recompute=True, **fields), **options).minimize(loss)
            return Pipeline.find(main).program.ops

    ops = ops_with(lambda hidden: ({"recompute_configs": {"checkpoints": [hidden]}}, {}))
    assert ops == ops_with(lambda hidden: ({}, {"checkpoints": [hidden]}))
    assert ops != ops_with(lambda _: ({}, {}))
    with pytest.raises(TranspileError, match=r"'fc_0.tmp_2'.*checkpoints=\["):
        ops_with(lambda _: ({"recompute_configs": {"checkpoints": ["fc_0.tmp_2"]}}, {}))


def test_an_input_without_its_batch_axis_is_named():
    with fresh_programs():
        x, y = paddle.static.data("x", [32]), paddle.static.data("y", [1], "int64")
        prediction = paddle.nn.functional.softmax(paddle.nn.Linear(32, 2)(x))
        loss = paddle.nn.functional.cross_entropy(prediction, y, use_softmax=False)
        with pytest.raises(TranspileError, match=r"`x` is declared as \[32\].* as \[-1, 32\]"):
            pipelined().minimize(loss)
