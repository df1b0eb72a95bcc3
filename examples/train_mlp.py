"""A classifier in two stages. Copy this file to start a script of your own.

python examples/train_mlp.py                        # both stages in one process
transpiler run -n 2 examples/train_mlp.py           # a pipeline
transpiler run -n 4 examples/train_mlp.py           # two replicas of it
transpiler run -n 2 examples/train_mlp.py -- run/   # saves there, also on SIGTERM, and resumes
transpiler dump examples/train_mlp.py --world-size 4
"""

import sys

import numpy as np
import paddle
from paddle import nn

import transpiler
from transpiler import fleet  # instead of: from paddle.distributed import fleet

paddle.enable_static()
paddle.seed(0)
fleet.init(is_collective=True)

with paddle.static.device_guard("gpu:0"):  # a stage number, on any hardware
    points = paddle.static.data("points", [-1, 2])
    hidden = nn.functional.relu(nn.Linear(2, 64)(points))
with paddle.static.device_guard("gpu:1"):
    inside = paddle.static.data("inside", [-1, 1], "int64")
    logits = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))(hidden)
    loss = nn.functional.cross_entropy(logits, inside)

strategy = fleet.DistributedStrategy()
strategy.pipeline = True
strategy.pipeline_configs = {"accumulate_steps": 4, "schedule_mode": "1F1B"}
fleet.distributed_optimizer(paddle.optimizer.AdamW(1e-2), strategy).minimize(loss)

main = paddle.static.default_main_program()
executor = paddle.static.Executor()
executor.run(paddle.static.default_startup_program())

folder = sys.argv[1] if sys.argv[1:] else None
start = transpiler.load_checkpoint(folder, main, missing_ok=True).step if folder else 0


def batch(step, rows):
    """Points, and whether each lies inside the unit circle."""
    # The ranks of one replica feed the same rows, and each replica has its own.
    generator = np.random.default_rng([transpiler.layout(main).replica, step])
    x = generator.normal(size=(rows, 2)).astype("float32")
    return {"points": x, "inside": (np.linalg.norm(x, axis=1, keepdims=True) < 1).astype("int64")}


for step in range(start, 101):
    (value,) = executor.run(main, feed=batch(step, 64), fetch_list=[loss])
    if step % 20 == 0 and fleet.is_first_worker():
        print(f"step {step:3}  loss {value:.4f}")
    stop = transpiler.world().stop_requested()  # SIGTERM or SIGUSR1, on any rank
    if folder and (stop or step % 50 == 0):
        transpiler.save_checkpoint(folder, main)
    if stop:
        sys.exit()

held_out = batch(101, 1000)
(scores,) = executor.run(transpiler.for_test(main), feed=held_out, fetch_list=[logits])
if fleet.is_first_worker():
    print(f"accuracy {np.mean(scores.argmax(axis=1) == held_out['inside'][:, 0]):.3f}")
