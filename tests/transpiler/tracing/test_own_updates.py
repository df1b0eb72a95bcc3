"""The user's own optimizers and clips train as in eager mode, or are refused at their line."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.optimizer import SGD, AdamW, Optimizer

import transpiler
from tests.support import layers
from tests.support.layers import Net, assert_trains_as_eager, built, vectors

pytestmark = pytest.mark.filterwarnings("error::transpiler.TranspileWarning")


@pytest.fixture(autouse=True)
def eager_mode():
    paddle.disable_static()


class Lion(Optimizer):
    memory = 0.5

    def _create_accumulators(self, block, parameters):
        for each in parameters:
            if each.name not in self._accumulators["trend"]:
                self._add_accumulator("trend", each)

    def _append_optimize_op(self, block, pair):
        weight, gradient = pair
        trend = self._accumulators["trend"][weight.name]
        weight.subtract_(self.get_lr() * paddle.tanh(trend + gradient))
        trend.scale_(self.memory).add_(gradient)


class ClipButBiases(nn.ClipGradByValue):
    def _dygraph_clip(self, pairs):
        return [(p, g if ".b_" in p.name else g.clip_(self.min, self.max)) for p, g in pairs]


def tensor_betas(model):
    betas = {"beta1": paddle.to_tensor([0.5]), "beta2": paddle.to_tensor([0.6])}
    return AdamW(0.05, epsilon=1e-3, parameters=model.parameters(), **betas)


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda model: Lion(0.1, model.parameters()),
        lambda model: SGD(0.1, model.parameters(), grad_clip=ClipButBiases(0.05)),
        lambda model: SGD(0.1, model.parameters(), None, nn.ClipGradByGlobalNorm(0.3, "a", True)),
        tensor_betas,
    ],
)
def test_it_trains_as_in_eager_mode(optimizer):
    def between(model, optimizer, step):
        optimizer.set_lr(optimizer.get_lr() / 2)
        optimizer.memory = 0.9

    assert_trains_as_eager(Net, optimizer=optimizer, between=between)


def test_a_setting_may_be_a_number_of_numpys():
    def between(model, optimizer, step):
        optimizer._weight_decay = np.linspace(1, 3, 3)[step]

    assert_trains_as_eager(Net, optimizer=layers.adamw, between=between)


class Counting(SGD):
    steps = 0

    def _finish_update(self, block, pairs):
        self.steps += 1


class Remembering(SGD):
    def _finish_update(self, block, pairs):
        self.table.add_(pairs[0][1].sum())


class Branching(SGD):
    def _append_optimize_op(self, block, pair):
        if pair[1].norm() < 1:
            super()._append_optimize_op(block, pair)


class OwnPass(SGD):
    def _create_optimization_pass(self, pairs, param_group_idx=0):
        return super()._create_optimization_pass(pairs[1:])


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (Counting, r"test_own_updates.py:\d+: `Counting.steps` changes"),
        (Remembering, r"test_own_updates.py:\d+: .*accumulators"),
        (Branching, r"test_own_updates.py:\d+: .*tensor's value"),
        (OwnPass, "own `step`"),
    ],
)
def test_what_a_graph_cannot_do_is_left_to_the_optimizers_step(kind, words):
    def make(model):
        optimizer = kind(0.1, model.parameters())
        optimizer.table = paddle.zeros([])
        return optimizer

    with pytest.raises(transpiler.TranspileError, match=words):
        transpiler.parallelize(*built(Net, make), vectors(0), eager=False)
    layers.assert_trains_as_eager(Net, optimizer=make)


def test_heads_that_take_turns_within_a_merged_update():
    class Heads(Net):
        def forward(self, x, y, head):
            return (getattr(self, head)(self.a(x)) - y).square().mean()

    (model, optimizer), (twin, its_optimizer) = built(Heads), built(Heads)
    merge = {"gradient_merge": True, "gradient_merge_configs": {"k_steps": 2}}
    trainer = transpiler.parallelize(model, optimizer, (*vectors(0), "b"), **merge)
    for step, head in enumerate("bccb"):
        trainer.step((*vectors(step), head))
        optimizer.clear_grad(False)
        (twin(*map(paddle.to_tensor, vectors(step)), head) / 2).backward()
        if step % 2:
            its_optimizer.step(), its_optimizer.clear_grad()
    layers.assert_same_weights(transpiler.state_dict(trainer), layers.weights_of(twin))
