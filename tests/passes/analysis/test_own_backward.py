"""Backward functions of the user's, against eager training."""

from dataclasses import replace

import paddle
import pytest
from paddle.static.nn import cond, static_pylayer

import transpiler
from passes.errors import VerificationError
from passes.rewrites.update import dynamic_loss_scale
from tests.support import layers, models
from tests.support import py_layers as p
from tests.support.harness import Case, assert_matches, train
from tests.support.jobs import run_ok

pytestmark = pytest.mark.filterwarnings("error::transpiler.TranspileWarning")


@pytest.fixture(autouse=True)
def dynamic_mode():
    paddle.disable_static()
    yield
    paddle.enable_static()


@pytest.mark.parametrize("name", p.PIPELINED)
def test_it_is_exact_under_a_loss_scale_and_stays_pipelined(name):
    assert p.assert_exact(p.PIPELINED[name], **p.scaled()) == []


@pytest.mark.parametrize("name", p.ON_ALL_ROWS)
def test_what_needs_the_whole_gradient_runs_on_all_rows(name, caplog):
    assert "c.weight" in p.assert_exact(p.ON_ALL_ROWS[name], **p.scaled())
    (message,) = [each.message for each in caplog.records if each.name == "transpiler"]
    assert "py_layers.py" in message and "backward function" in message


@pytest.mark.parametrize(
    "options",
    [
        {"loss": p.masked},
        {"loss": p.counted_by_the_model},
        {"loss": lambda *given: p.errors(*given).sum(), "loss_reduction": "sum"},
        {"accumulate_steps": 1, **p.scaled()},
        {"amp": True, "amp_configs": {"use_pure_bf16": True}, "tolerance": 0.05},
    ],
    ids=["masked", "counted", "given", "one micro-batch", "bfloat16"],
)
@pytest.mark.parametrize("name", ["mean", "clipped rows"])
def test_any_kind_of_loss_stays_pipelined(name, options):
    assert p.assert_exact(p.PIPELINED[name], **options) == []


def test_under_gradient_merge_a_step_is_that_of_its_own_batch():
    reference, optimizer = layers.built(lambda: p.model(p.twice))
    layers.eager_step(reference, optimizer, batch := layers.vectors(0))
    merge = {"gradient_merge": True, "gradient_merge_configs": {"k_steps": 2}, **p.scaled()}
    built = layers.built(lambda: p.model(p.twice))
    trainer = transpiler.parallelize(*built, batch, accumulate_steps=3, **merge)
    trainer.step(batch), trainer.step(batch)
    layers.assert_same_weights(transpiler.state_dict(trainer), layers.weights_of(reference))


def noisy(n, h):
    """Draws, to no effect, in its backward and between that and its forward."""
    h = p.changing(lambda g, x: p.clipped(g, x) + 0 * paddle.randn(x.shape))(n.b(h))
    return h * (1 + 0 * paddle.rand(h.shape)) * n.b(h).tanh()


@pytest.mark.parametrize("recompute", [False, True])
def test_what_it_saved_outlasts_the_seeding_of_random_ops(recompute):
    assert p.assert_exact(noisy, recompute=recompute) == []


def test_the_verifier_lets_no_factor_through_it(monkeypatch):
    monkeypatch.setattr(dynamic_loss_scale, "_without_scale", lambda op, _, out: out.ops.append(op))
    with pytest.raises(VerificationError):
        p.assert_exact(p.PIPELINED["clipped rows"], **p.scaled())


def test_it_is_refused_where_the_true_gradient_cannot_be_had():
    with pytest.raises(transpiler.TranspileError, match=r"py_layers.py:\d+: .*whole_batch=False"):
        p.assert_exact(p.PIPELINED["clipped rows"], loss=p.counted_by_the_model, whole_batch=False)


def static_graph(is_written_out, in_a_branch=False):
    """The side loss and the term for each row are the gradients of terms of a loss."""
    with models.on(0):
        h = models.dense(models.features())
        side = models.dense(h).square().mean()
    with models.on(1):
        if is_written_out:
            extra = side + 0.05 * h.abs().sum()
            return models.classify(h) + (extra - extra.detach())

        def layer():
            def backward(gradient):
                return gradient + 0.05 * h.sign(), paddle.ones([])

            return static_pylayer(lambda x, _: x * 1, [h, side], backward)

        return models.classify(
            cond(paddle.ones([1]) > 0, layer, lambda: h * 2) if in_a_branch else layer()
        )


@pytest.mark.parametrize("in_a_branch", [False, True])
def test_a_static_graph_has_the_same(in_a_branch):
    case = Case("static", lambda: static_graph(True), models.vectors, ranks=1, options=p.scaled())
    found = train(replace(case, build=lambda: static_graph(False, in_a_branch)), rank=0)
    assert_matches(case, [found])


def test_on_replicas_and_tensor_ranks(tmp_path):
    run_ok(["-m", "tests.support.py_layers", "on_replicas", "on_tensor_ranks"], 4, tmp_path)
