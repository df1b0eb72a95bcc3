"""The script that plan.json is for. Its argument is the plan; with none, Paddle trains alone."""

import json
import sys

import numpy as np
import paddle
from paddle import nn

from transpiler import fleet

paddle.enable_static()
paddle.seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
loss = model(paddle.static.data("x", [-1, 4])).square().mean()
optimizer = paddle.optimizer.SGD(0.1)
if sys.argv[1:]:
    fleet.init(is_collective=True)
    strategy = fleet.DistributedStrategy()
    strategy.pipeline = True
    strategy.pipeline_configs = {"accumulate_steps": 2, "micro_batch_size": 2}
    optimizer = fleet.distributed_optimizer(
        optimizer, strategy, pipeline_degree=2, plan=sys.argv[1]
    )
optimizer.minimize(loss)

executor = paddle.static.Executor(paddle.CPUPlace())
executor.run(paddle.static.default_startup_program())
feed = {"x": np.linspace(-1, 1, 16, dtype="float32").reshape(4, 4)}
losses = [executor.run(feed=feed, fetch_list=[loss])[0].item() for _ in range(3)]
print(f"losses {json.dumps(losses)}")  # in one write, since both ranks print
