"""The most that a step allocates at once, by Paddle's own counter."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

import transpiler
from tests.support import layers

MIB = 2**20


def growth_of_a_step(make, batch):
    paddle.disable_static()
    trainer, _ = layers.assert_trains_as_eager(
        make, lambda step: batch, steps=1, pipeline_degree=1, accumulate_steps=1, tolerance=1e-3
    )
    paddle.base.core.host_memory_stat_reset_peak_value("Allocated", 0)
    before = transpiler.accelerator().memory().allocated
    trainer.step(batch)
    return transpiler.accelerator().memory().peak_allocated - before


def test_a_value_whose_gradient_needs_only_its_shape_is_freed_at_once():
    class Sums(nn.Layer):
        def __init__(self):
            super().__init__()
            self.biases = nn.ParameterList([self.create_parameter([4]) for _ in range(64)])

        def forward(self, x):
            for bias in self.biases:
                x = x + bias
            return x.mean()

    assert growth_of_a_step(Sums, (np.ones((4, 1 << 16, 4), "float32"),)) < 32 * 4 * MIB


def test_long_attention_keeps_no_scores():
    class Attends(nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            for _ in range(12):
                x = F.scaled_dot_product_attention(x, x, x, is_causal=True)
            return x.square().mean()

    x = np.random.default_rng(0).normal(size=(1, 1024, 4, 4)).astype("float32")
    assert growth_of_a_step(lambda: Attends(4, 4), (x,)) < 6 * 16 * MIB
