"""Wrote the .pdmodel files beside it, under paddlepaddle 2.6.2. They hold no weights."""

import paddle
from paddle import nn


def save(program, path):
    for op in program.global_block().ops:
        op._set_attr("op_callstack", [""])  # leaves local paths out
    paddle.save(program, path)


paddle.enable_static()
main = paddle.static.default_main_program()
with paddle.static.device_guard("gpu:0"):
    x = paddle.static.data("x", [-1, 4])
    hidden = nn.functional.dropout(nn.Linear(4, 8)(x), 0.1)
with paddle.static.device_guard("gpu:1"):
    y = paddle.static.data("y", [-1, 1], "int64")
    loss = nn.functional.cross_entropy(paddle.static.nn.fc(hidden, 3), y)
forward = main.clone()
paddle.optimizer.Momentum().minimize(loss)
save(main, "training.pdmodel")
feeds, fetch = [forward.global_block().var(n) for n in "xy"], forward.global_block().var(loss.name)
save(paddle.static.normalize_program(forward, feeds, [fetch]), "inference.pdmodel")
