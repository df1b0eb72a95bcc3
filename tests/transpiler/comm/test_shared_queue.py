"""Both ends of a shared queue in one process, against a plain list."""

import mmap
import os
import random
from queue import Empty

import numpy as np
import pytest

from transpiler.comm import shared_queue
from transpiler.comm.packing import pack, unpack
from transpiler.comm.shared_queue import SharedQueue

CAPACITY = 1 << 20


@pytest.fixture
def ends(monkeypatch):
    monkeypatch.setattr(shared_queue, "_CAPACITY", CAPACITY)
    memory, pipe = mmap.mmap(-1, CAPACITY), os.pipe()
    opened = [os.open(f"/proc/self/fd/{pipe[0]}", os.O_RDWR | os.O_NONBLOCK) for _ in range(2)]
    for each in pipe:
        os.close(each)
    return [SharedQueue(memory, each) for each in opened]


def take(receiver):
    (array,) = (each.copy() for each in unpack(receiver.get(0)))
    receiver.release()
    return array


@pytest.mark.parametrize("seed", range(5))
def test_messages_arrive_whole_and_in_order_whichever_way_they_go(seed, ends):
    (sender, receiver), draw = ends, random.Random(seed)
    waiting, on_the_wire, shared = [], [], 0
    for number in range(2000):
        if draw.random() < (0.5 if len(waiting) < 12 else 0):
            waiting.append(np.full(draw.choice([0, 3, 9_000, 50_000, 300_000]), number, "int32"))
            if sender.offer(waiting[-1:]) is None:
                on_the_wire.append(pack(waiting[-1:]))
            else:
                shared += 1
        elif on_the_wire and draw.random() < 0.3:
            receiver.put(on_the_wire.pop(0))
        else:
            try:
                np.testing.assert_array_equal(take(receiver), waiting.pop(0), strict=True)
            except Empty:
                assert on_the_wire or not waiting
    assert 100 < shared < 800


def test_a_full_pipe_sends_messages_the_other_way(ends):
    sender, receiver = ends
    numbers = [np.array(number) for number in range(5000)]
    refused = [each for each in numbers if sender.offer([each]) is None]
    assert refused
    for each in refused:
        receiver.put(pack([each]))
    assert [take(receiver) for _ in numbers] == numbers


def test_a_steady_stream_stays_at_the_start_of_the_memory(ends):
    sender, receiver = ends
    message = [np.ones(1000, "uint8")]
    sender.offer(message)
    for _ in range(500):
        assert sender.offer(message)
        take(receiver)
    assert not sender._bytes[4000:].any()
