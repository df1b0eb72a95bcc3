"""Training jobs in which something goes wrong. The first argument names the function to run."""

import os
import signal
import sys
import threading
import time

import numpy as np
import paddle

from tests.support import models
from tests.support.scripting import (
    assert_trained_on,
    batch,
    fresh_programs,
    pipelined,
    run,
    start,
    strategy_with,
)
from transpiler import accelerator, fleet, for_test, world


def started(build, **options):
    loss = build()
    pipelined(**options).minimize(loss)
    start()
    return loss


def three_stages():
    return models.chain(3)


def killed(main):
    """Rank 1 dies in a step, in which rank 2 waits for it and rank 0 is busy computing."""
    started(three_stages)
    run(main, batch())
    if world().rank == 0:
        stall_once(60)
    if world().rank == 1:
        threading.Timer(1, die).start()
    run(main, batch())


def die():
    print("killed at", time.time())
    os.kill(os.getpid(), signal.SIGKILL)


def kernel_error(main):
    """Only the second micro-batch has a label out of range, and only the last stage can tell."""
    started(three_stages)
    run(main, batch())
    feed = batch()
    feed["y"][-1] = 99
    run(main, feed)


def times_out(main):
    """The last stage stalls in its forward pass. Rank 0 is the first to lose patience."""
    loss = three_stages()
    pipelined(timeout=60 if world().rank else 3).minimize(loss)
    world().barrier()
    start()
    if world().rank == 2:
        stall_once(4.5)
    run(main, batch(), [loss])


def stall_once(seconds):
    """Makes the next section that this rank computes take that long."""
    naps = iter([seconds])
    accelerator().after_section = lambda: time.sleep(next(naps, 0))


def pauses(main):
    """Longer than Gloo waits: once between steps, and once inside one."""
    started(models.chain)
    feeds = [batch(step, rows=8) for step in range(3)]
    replica = world().rank // 2
    for step, feed in enumerate(feeds):
        if (step, world().rank) == (1, 1):
            time.sleep(35)
        if (step, world().rank) == (2, 2):
            stall_once(35)
        run(main, {name: array[4 * replica :][:4] for name, array in feed.items()})
    assert_trained_on(main, feeds)


def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def long_run(main):
    def branches(h):
        return paddle.static.nn.cond(h.sum() > 0, lambda: h.tanh().sin(), lambda: h * h)

    def twice(h):
        start = [paddle.full([1], 0, "int64"), h]
        return paddle.static.nn.while_loop(lambda i, h: i < 2, lambda i, h: [i + 1, h.sin()], start)

    with models.on(0):
        hidden = branches(models.dense(models.features()))
    with models.on(1):
        loss = models.classify(paddle.nn.functional.dropout(twice(models.dense(hidden))[1], 0.1))
    strategy = strategy_with(pipeline_configs={"accumulate_steps": 3})
    pipelined(models.adamw_recipe(), strategy).minimize(loss)
    start()
    sizes = []
    for step in range(5500):
        feed = batch(step, rows=1 + step % 7)
        assert np.isfinite(run(main, feed, [loss, hidden])[0])
        if step % 5 == 0:
            run(for_test(main), feed, [loss])
        if step % 500 == 499:
            sizes.append(resident_bytes())
    growth = [size - sizes[0] for size in sizes]
    print("growth", growth)
    assert growth[-1] < 4 << 20, growth


if __name__ == "__main__":
    fleet.init(is_collective=True)
    with fresh_programs() as (main_program, _):
        globals()[sys.argv[1]](main_program)
