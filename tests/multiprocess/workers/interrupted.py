"""Gets Ctrl-C at awkward moments, and saves: python interrupted.py FOLDER, on every rank."""

import os
import signal
import sys
import time

import paddle

import transpiler
from tests.support import layers
from transpiler.cluster import interrupts
from transpiler.runtime.runner import Runner

WORLD, PLAIN_RUN = transpiler.world(), Runner._run
signal.signal(signal.SIGINT, signal.default_int_handler)
interrupts.PATIENCE, interrupts._ECHO = 0.3, 0.0
model, optimizer = layers.built(layers.Net, layers.adamw)
trainer = transpiler.parallelize(model, optimizer, layers.vectors(0), cuts=["b"])
trainer.step(layers.vectors(0))


def ctrl_c():
    if WORLD.rank == WORLD.size - 1:
        os.kill(os.getpid(), signal.SIGINT)


def in_the_update():
    def run(runner, key, *rest):
        if key.section == "update":
            Runner._run = PLAIN_RUN
            ctrl_c()
        PLAIN_RUN(runner, key, *rest)

    Runner._run = run


def in_a_slow_loader():
    ctrl_c()
    time.sleep(60 * (WORLD.rank == WORLD.size - 1))


for moment in (in_the_update, ctrl_c, in_a_slow_loader):
    try:
        moment()
        for _ in range(3):
            trainer.step(layers.vectors(0))
            optimizer._learning_rate.step()
        sys.exit(f"Ctrl-C {moment.__name__} was lost.")
    except KeyboardInterrupt:
        transpiler.save_checkpoint(sys.argv[1], trainer)

assert not WORLD.stop_requested()
ctrl_c()
assert WORLD.stop_requested() and WORLD.stop_requested()
assert paddle.in_dynamic_mode() and trainer.step(layers.vectors(0)) > 0
