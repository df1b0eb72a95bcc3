"""The Layer and its optimizer are the trainer's own. The checks run here and on real ranks."""

import paddle
import pytest

from tests.support import own_tensors
from tests.support.jobs import run_ok
from tests.support.simulated_device import environment
from tests.support.simulated_device.fixtures import plug_in  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error::transpiler.TranspileWarning")


@pytest.mark.parametrize("check", own_tensors.CHECKS)
def test_in_one_process(check, tmp_path):
    paddle.disable_static()
    check(tmp_path, cuts=["b"])


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, "stages"),
        pytest.param(2, "replicas", marks=pytest.mark.slow),
        pytest.param(2, "tensors", marks=pytest.mark.slow),
        pytest.param(4, "sharded stages", marks=pytest.mark.slow),
        pytest.param(4, "sharded tensors", marks=pytest.mark.slow),
    ],
)
def test_on_real_ranks(ranks, layout, tmp_path):
    run_ok(["-m", "tests.support.own_tensors", tmp_path, layout], ranks, tmp_path, timeout=600)


@pytest.mark.slow
def test_on_the_simulated_device(tmp_path, plug_in):  # noqa: F811
    command = ["-m", "tests.support.own_tensors", tmp_path, "stages"]
    run_ok(command, 2, tmp_path, timeout=600, env=environment(plug_in))
