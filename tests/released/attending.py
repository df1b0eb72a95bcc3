"""The script that the plan of each precision is for. It takes the precision, and then the plan."""

import sys

import paddle
import paddle.nn.functional as F
from paddle import nn

from transpiler import fleet

precision, plan = sys.argv[1:]
paddle.enable_static()
h = paddle.static.data("x", [-1, 16, 32])
for _ in range(3):
    qkv = nn.Linear(32, 96)(h).reshape([0, 0, 2, 48]).split(3, -1)
    h = h + F.scaled_dot_product_attention(*qkv, is_causal=True).flatten(2)
    h = nn.Linear(32, 32)(h).tanh()
fleet.init(is_collective=True)
strategy = fleet.DistributedStrategy()
strategy.pipeline = True
strategy.pipeline_configs = {"accumulate_steps": 2, "micro_batch_size": 2}
strategy.amp = precision != "float32"
strategy.amp_configs = {"use_pure_bf16": True, "use_pure_fp16": precision == "O2"}
optimizer = paddle.optimizer.SGD(0.1)
fleet.distributed_optimizer(optimizer, strategy, pipeline_degree=3, plan=plan).minimize(h.mean())
