"""Drawn Layers, and scripts that change them between steps, against eager training."""

import paddle
import pytest

from tests.support import random_layers
from tests.support.jobs import run_ok

pytestmark = pytest.mark.filterwarnings("error::transpiler.TranspileWarning")


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(each, marks=pytest.mark.slow) for each in range(8, 60))]
)
def test_in_one_process(seed):
    paddle.disable_static()
    random_layers.check(seed)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 4])
def test_on_real_ranks(ranks, tmp_path):
    seeds = 100 * ranks, 100 * ranks + 10
    run_ok(["-m", "tests.support.random_layers", *seeds], ranks, tmp_path, timeout=900)
