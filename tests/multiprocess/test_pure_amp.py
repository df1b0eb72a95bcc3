"""Level O2 in bfloat16 on real processes, beside plain Paddle in float32."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import paddle
import pytest

import transpiler
from tests.support import models as m
from tests.support.harness import Case, assert_copies_agree, assert_matches, started
from tests.support.programs import PURE

TIED = partial(m.language_model, tied=True)


def momentum():
    return paddle.optimizer.Momentum(0.1, grad_clip=paddle.nn.ClipGradByGlobalNorm(0.5))


def resuming(run):
    """Saves, takes a step, loads, and takes it again. Ranks are run as `harness MODULE FOLDER`."""
    if run.replica is None:
        return {}
    transpiler.save_checkpoint(folder := Path(sys.argv[2], run.case.name), run.main)
    run.step(0)
    straight = run.weights()
    transpiler.load_checkpoint(folder, run.main)
    run.step(0)
    is_same = [np.array_equal(value, straight[name]) for name, value in run.weights().items()]
    return {"folder": str(folder), "is_same": is_same}


SAVED = Case("saved", TIED, m.tokens, optimizer=momentum, strategy=PURE, after=resuming)
CASES = [
    SAVED,
    Case("zero bubble", TIED, m.tokens, schedule="ZBH1", strategy=PURE | {"recompute": True}),
    Case("ignored", partial(m.language_model, ignore_index=0), m.tokens, strategy=PURE),
    Case(
        "sharded",
        partial(TIED, 1),
        m.tokens,
        1,
        2,
        optimizer=momentum,
        strategy=PURE | {"sharding": True},
    ),
    Case("split", partial(TIED, 1), m.tokens, 1, strategy=PURE, tensor=2),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_learns_what_float32_learns(case, trained):
    assert_matches(case, trained(case), 0.04)


def test_a_checkpoint_has_the_masters_and_resumes_exactly(trained):
    results = trained(SAVED)
    assert all(result["is_same"].all() for result in results)
    weights = assert_copies_agree(SAVED, results)
    assert all((each.view("uint32") & 0xFFFF).any() for each in weights.values())
    with started(replace(SAVED, ranks=1, after=None), 0) as run:
        transpiler.load_checkpoint(str(results[0]["folder"]), run.main)
        for name, loaded in run.weights().items():
            np.testing.assert_array_equal(loaded, weights[name], strict=True)
