"""Tensor parallelism through both doors, on real processes."""

import importlib.util
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import paddle
import pytest

import transpiler
from tests.support import models as m
from tests.support.blocks import AWKWARD, SPELLINGS
from tests.support.harness import Case, assert_matches, started, train, under
from tests.support.jobs import run_ok, slow
from tests.support.scripting import assert_close
from tests.support.simulated_device import environment
from tests.support.simulated_device.fixtures import plug_in  # noqa: F401

WORKERS = Path(__file__).with_name("workers")


def with_fetches():
    """The hidden value is split, and so are the logits."""
    hidden = m.dense(m.features(), 15)
    logits = m.logits_of(m.dense(m.dense(m.dense(hidden), 16)))
    loss = paddle.nn.functional.cross_entropy(logits, m.labels())
    return {"loss": loss, "hidden": hidden, "peak": hidden.max(), "best": logits.argmax(1)}


def beside_another_program():
    loss = m.classify(m.dense(m.dense(m.features(), 16)))
    with paddle.static.program_guard(paddle.static.Program()):
        m.dense(m.features())
    return loss


def with_unique_words():
    table, y = paddle.nn.Embedding(m.CLASSES, m.WIDTH), m.labels().flatten()
    rows = m.dense(m.dense(m.features()) + table(y)).mean()
    return rows + table(paddle.unique(y)).square().sum()


def look_ahead():
    return paddle.incubate.LookAhead(paddle.optimizer.SGD(0.1), 0.5, 2)


def saving(run):
    """Ranks are run as `harness MODULE FOLDER`."""
    if run.replica is not None:
        transpiler.save_checkpoint(folder := Path(sys.argv[2], "saved"), run.main)
        return {"folder": str(folder)}
    return {}


TIED = partial(m.language_model, 1, tied=True)
FETCHES = Case("fetches", with_fetches, m.vectors, 1, tensor=2)
SAVED = Case("saved", TIED, m.tokens, 1, optimizer=m.adamw_recipe, after=saving, tensor=2)
SHARED = Case("shared", beside_another_program, m.vectors, 1, optimizer=m.adamw_recipe, tensor=2)
WHOLE = {"whole_batch": True}
UNUSUAL = [
    SHARED,
    Case("unique", with_unique_words, m.vectors, 1, options=WHOLE, tensor=2),
    Case("look-ahead", partial(m.chain, 1), m.vectors, 1, optimizer=look_ahead, tensor=2),
]
CASES = [FETCHES, SAVED, *UNUSUAL]


@pytest.mark.parametrize("case", UNUSUAL, ids=str)
def test_matches_one_process(case, trained):
    assert_matches(case, trained(case))


def test_fetches_are_the_whole_models(trained):
    results = trained(FETCHES)
    expected = under("2", assert_matches(FETCHES, results))
    for result in results:
        for key, array in expected.items():
            np.testing.assert_allclose(result[f"2/{key}"], array, atol=1e-5, err_msg=key)


def test_a_fleet_script_trains_with_tensor_parallel_and_resumes_without(trained):
    assert_matches(SAVED, results := trained(SAVED))
    longer = replace(SAVED, tensor=1, rows=(*SAVED.rows, 8), after=None)
    with started(longer, rank=0) as run:
        assert transpiler.load_checkpoint(str(results[0]["folder"]), run.main).step == 3
        run.step(3)
        found = run.weights()
    assert_close(found, under("after", train(longer)))


@pytest.mark.parametrize(
    ("ranks", "checks"),
    [
        (2, "grouped-slices gradient_norm weights dropout words_out_of_range"),
        slow(2, " ".join([*SPELLINGS, *AWKWARD])),
        slow(2, "optimizers checkpoints nothing_to_split gradient_merge"),
        slow(4, "optimizers checkpoints gradient_merge"),
        slow(4, "strategies"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_eager_layers(ranks, checks, tmp_path):
    run_ok([WORKERS / "tensor_checks.py", tmp_path, *checks.split()], ranks, tmp_path, timeout=900)


@pytest.mark.slow
def test_three_axes_on_the_simulated_device(tmp_path, plug_in):  # noqa: F811
    checks = [WORKERS / "tensor_checks.py", tmp_path, "three_axes"]
    run_ok(checks, 8, tmp_path, timeout=400, env=environment(plug_in, SIM_DEVICE_COUNT="8"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["transformer", "llama", "phi3"])
def test_library_models(name, tmp_path):
    if name != "transformer" and not importlib.util.find_spec("paddleformers"):
        pytest.skip("needs PaddleFormers")
    run_ok([WORKERS / "library_models.py", f"{name}:split"], 2, tmp_path, timeout=900)
