"""Trains while it forks, through both doors: python forking.py, on every rank."""

import gc
import os
import signal
import sys
import tempfile

import numpy as np
import paddle
from paddle import nn

import transpiler

ROWS = np.random.default_rng(0).normal(size=(16, 8)).astype("float32")
CUTS = ["2"] if transpiler.world().size > 1 else None


class Collecting(paddle.io.Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        if index < 8 and index % 4 == 0:  # each worker's first
            gc.collect()
        return [ROWS[index]]


def loss_of(model, batch):
    return (model(batch[0]) - batch[0]).square().mean()


def built():
    paddle.seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    return model, paddle.optimizer.SGD(0.1, parameters=model.parameters())


def new_trainer():
    return transpiler.parallelize(*built(), [ROWS[:4]], loss=loss_of, cuts=CUTS, accumulate_steps=2)


def plain_losses():
    (model, optimizer), losses = built(), []
    for rows in [*np.split(ROWS, 4)] * 2:
        (loss := loss_of(model, [paddle.to_tensor(rows)])).backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    return losses


def leave_a_static_program_as_garbage():
    paddle.enable_static()
    main, startup = paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(main, startup), paddle.utils.unique_name.guard():
        loss = nn.Linear(8, 8)(paddle.static.data("x", [-1, 8])).mean()
        transpiler.PipelineOptimizer(paddle.optimizer.SGD(0.1)).minimize(loss)
    executor = paddle.static.Executor()
    executor.run(startup)
    executor.run(main, {"x": ROWS}, [loss])
    with paddle.static.program_guard(plain := paddle.static.Program()):
        executor.run(plain, fetch_list=[paddle.ones([2]) + 1])
    paddle.disable_static()
    return executor


def exit_code_of(work):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        work()
        sys.exit(3)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def drop_everything_and_write():
    global trainer, unclosed
    del trainer
    gc.collect()
    unclosed = open(f"/dev/fd/{log.fileno()}", "w")  # noqa: SIM115
    unclosed.write("written by the child")


gc.disable()  # so that the garbage is still there at each fork
new_trainer().step([ROWS[:4]])
executor = leave_a_static_program_as_garbage()
trainer, losses = new_trainer(), []
for is_persistent in (False, True):
    loader = paddle.io.DataLoader(
        Collecting(), batch_size=4, num_workers=2, persistent_workers=is_persistent
    )
    losses += [trainer.step(batch) for batch in loader]
np.testing.assert_allclose(losses, plain_losses(), rtol=1e-5)

before = trainer.evaluate([ROWS])
with tempfile.TemporaryFile() as log:
    assert exit_code_of(lambda: None) == exit_code_of(drop_everything_and_write) == 3
    assert log.read() == b"written by the child"
assert not gc.isenabled() and trainer.evaluate([ROWS]) == before
