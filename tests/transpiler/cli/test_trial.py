"""`check --run`."""

import pytest

SCRIPT = """
import sys
import paddle
import transpiler
from paddle import nn
from tests.support.layers import *

paddle.disable_static()
is_traced = lambda h: type(h) is not paddle.Tensor  # which no check of the trace can see


class Wrong(nn.Layer):
    def forward(self, h):
        return h * (2 if is_traced(h) else 1)


with paddle.LazyGuard():
    model, example = LanguageModel(), tokens(0)
make = lambda model: paddle.optimizer.AdamW(0.01, parameters=model.parameters())
exec(" ".join(sys.argv[1:]))
transpiler.parallelize(model, make(model), example, accumulate_steps=2, pipeline_degree=2)
"""
NET = "example = vectors(0); model = Net({}, wrong=Wrong(), norm=nn.BatchNorm1D(4))"


@pytest.fixture
def job(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    return "check", tmp_path / "train.py", "--world-size", 4, "--run"


@pytest.mark.parametrize(
    "given",
    [
        "pass",
        "make = lambda model: None",
        "example = vectors(0); model = Net().to(dtype='bfloat16')",
        NET.format("lambda n, h: n.norm(nn.functional.dropout(n.b(h)) + h * paddle.rand(h.shape))"),
    ],
)
def test_a_model_that_trains_alike_passes(given, cli, job):
    assert cli.json(*job, given=given)["difference"] is None


@pytest.mark.parametrize(
    ("middle", "words"),
    [
        ("lambda n, h: n.b(n.wrong(h))", "the result of `wrong`"),
        ("lambda n, h: n.b(h.detach() + 0.5 * (h - h.detach()) if is_traced(h) else h)", "of `a."),
        (
            "lambda n, h: (n.norm._mean.add_(paddle.ones([4]) * is_traced(h)), h)[1]",
            "the new value of `norm._mean`",
        ),
    ],
)
def test_the_first_difference_is_named(middle, words, cli, job):
    said = cli(*job, "--", NET.format(middle), exit_code=1).stdout
    assert "Verified 4 ranks" in said and "Step 1 differs" in said and words in said


def test_what_cannot_be_compared_is_refused(cli, job, script):
    drawing = NET.format("lambda n, h: n.b(h) * paddle.bernoulli(paddle.full_like(h, 0.5))")
    assert "`bernoulli` draws other numbers" in cli.refusal(*job, "--", drawing)
    assert "static graph has none" in cli.refusal("check", script(), *job[2:])
