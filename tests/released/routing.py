"""Usage: routing.py [PLAN]. A Layer with a mixture of experts, which 0.1.0 traced one by one."""

import sys

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

import transpiler


class Mixture(nn.Layer):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(64, 4)
        self.experts = nn.LayerList(nn.Linear(64, 64) for _ in range(4))

    def forward(self, x):
        scores, out = F.softmax(self.router(x)), paddle.zeros_like(x)
        chosen = scores.argmax(-1)
        for number, expert in enumerate(self.experts):
            rows = paddle.nonzero(chosen == number)[:, 0]
            out = out.index_add(rows, 0, expert(x[rows]))
        return (out * scores.max(-1, keepdim=True)).square().mean()


model = Mixture()
optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
example, plan = (np.zeros((8, 64), "float32"),), next(iter(sys.argv[1:]), None)
transpiler.parallelize(model, optimizer, example, pipeline_degree=2, accumulate_steps=2, plan=plan)
