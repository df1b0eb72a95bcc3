"""Jobs in which something goes wrong: python fault_scripts.py NAME, on every rank."""

import ctypes
import os
import resource
import signal
import sys
import time

import numpy as np
import paddle

from passes.errors import PeerError
from transpiler.bindings.tensors import from_array, to_array
from transpiler.cluster import session
from transpiler.cluster.world import world

PAST_GLOO_DEADLINE = 35

paddle.enable_static()
if sys.argv[1] == "slow" and os.environ["PADDLE_TRAINER_ID"] == "1":
    time.sleep(PAST_GLOO_DEADLINE)
channels = session.start().channels
RANK, SIZE = world().rank, world().size
ALL = tuple(range(SIZE))
channels.describe({rank: f"stage {rank}" for rank in ALL})
groups = channels.open([(1, ALL, False), *((20 + r, (r, r + 1), True) for r in ALL[:-1])])
outgoing, incoming = groups.get(20 + RANK), groups.get(19 + RANK)
world().barrier()


def tensor(value, count=1):
    return from_array(np.full(count, value, "float32"), paddle.CPUPlace())


def pass_along(value, count=1):
    if incoming:
        assert to_array(incoming.recv("RECV")[0]).tolist() == [value] * count
    if outgoing:
        outgoing.send([tensor(value, count)], "SEND")


def sum_ranks():
    total = tensor(RANK, 100)
    groups[1].all_reduce(total, "all_reduce")
    assert to_array(total).tolist() == [sum(ALL)] * 100


def hold_the_gil(seconds):
    ctypes.PyDLL(None).sleep(seconds)


def start_a_loader():
    """Forks a worker, which inherits the rank's sockets."""
    paddle.disable_static()
    batches = iter(paddle.io.DataLoader(np.zeros((999, 1), "float32"), num_workers=1))
    next(batches)
    paddle.enable_static()
    return batches


def killed():
    """Rank 1 dies with a forked child alive. Rank 2 waits for it; ranks 0 and 3 do not."""
    if RANK == 1:
        if os.fork() == 0:
            time.sleep(60)
        print("killed at", time.time())
        os.kill(os.getpid(), signal.SIGKILL)
    if RANK == 0:
        time.sleep(60)
    pass_along(1)


def raises():
    if RANK == 1:
        raise ValueError("bad batch")
    sum_ranks()


def aborts():
    if RANK == 0:
        channels.abort("out of memory")
    else:
        incoming.recv("RECV of micro-batch 3")


def leaves_early():
    if RANK == 0:
        outgoing.send([tensor(5)], "SEND")
    else:
        time.sleep(1)
        assert to_array(incoming.recv("first RECV")[0]).tolist() == [5]
        incoming.recv("second RECV")


def finishes_first():
    """Rank 0 leaves, as do loaders' workers and a forked child, and the others carry on."""
    if RANK == 0:
        return
    if (child := os.fork()) == 0:
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
    start_a_loader()
    time.sleep(6)
    assert channels.exchange(ALL[1:], "late", RANK, "late") == list(ALL[1:])
    outgoing.send([tensor(7)], "SEND") if RANK == 1 else incoming.recv("RECV")


def times_out():
    channels.timeout = 2 if RANK == 2 else 60
    if RANK == 0:
        time.sleep(4)
    pass_along(1)


def crosses():
    if RANK == 2:
        channels.exchange((1, 2), "step", None, "a step")
    else:
        world().barrier()


def interrupted():
    if RANK == 1:
        signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGINT))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.alarm(1)
        incoming.recv("RECV")
    world().barrier()


def blocking_send():
    channels.timeout = 1
    pass_along(3)
    if RANK == 0:
        outgoing.send([tensor(0)], "the second SEND")
    try:
        channels.timeout = 60
        world().barrier()
    except PeerError as error:
        print(error)


def slow():
    for late_rank, call in ((0, lambda: pass_along(1)), (1, sum_ranks)):
        sum_ranks()
        if late_rank == RANK:
            time.sleep(PAST_GLOO_DEADLINE)
        call()


def frozen():
    for late_rank in ALL:
        world().barrier()
        if late_rank == RANK:
            hold_the_gil(PAST_GLOO_DEADLINE + 5)
        for value, count in enumerate((1, 1, 3_000_000, 1)):
            pass_along(value, count)


def frozen_at_the_end():
    """Rank 0 has finished, and has only its last message to deliver."""
    if RANK:
        hold_the_gil(PAST_GLOO_DEADLINE + 5)
    else:
        time.sleep(1)
    pass_along(1, 3_000_000)


def long_run():
    peaks = []
    for step in range(5000):
        channels.exchange(ALL, f"step {step}", step, "step")
        pass_along(step, 1000 + step)
        sum_ranks()
        if step in (500, 4999):
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    assert peaks[1] - peaks[0] < 2048, peaks  # KiB


try:
    globals()[sys.argv[1]]()
finally:
    print("unwound")
