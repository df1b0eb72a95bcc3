"""Run as every rank of a job: checks the channel layer against values worked out locally."""

import os

import numpy as np
import paddle
import pytest

from passes.errors import PeerError, TranspileError
from tests.support.uneven_parts import assert_parts_travel
from transpiler.bindings.tensors import from_array, to_array
from transpiler.cluster import session
from transpiler.cluster.world import world
from transpiler.comm.gloo_pair import FRAME_BYTES, WINDOW_BYTES
from transpiler.comm.group import Parts
from transpiler.comm.shared_memory import SLOT_BYTES, SharedSlots

TYPES = "bool int8 uint8 int16 int32 int64 uint16 float16 float32 float64 complex64 complex128"
SHAPES = [(), (0,), (3, 0), (5,), (2, 3, 7)]

paddle.enable_static()
environment_before = dict(os.environ)
channels = session.start().channels
RANK, SIZE = world().rank, world().size
ALL = tuple(range(SIZE))
NEXT, PREVIOUS = (RANK + 1) % SIZE, (RANK - 1) % SIZE
RINGS = [(1, ALL, False), *((20 + rank, (rank, (rank + 1) % SIZE), True) for rank in ALL)]
groups = channels.open(RINGS)
ring, outgoing, incoming = groups[1], groups[20 + RANK], groups[20 + PREVIOUS]


def tensor(array):
    return from_array(np.asarray(array), paddle.CPUPlace())


def bfloat16(values):
    return np.asarray(np.asarray(values, "float32").view("uint32") >> 16, "uint16")


def numbers(rank, dtype, shape):
    """Small whole numbers, whose sums every type holds exactly."""
    values = np.asarray(np.random.default_rng(rank).integers(0, 9, shape))
    return np.asarray(values * (1 + 2j) if dtype.startswith("complex") else values)


def stored(values, dtype):
    return bfloat16(values) if dtype == "uint16" else np.asarray(values).astype(dtype)


def samples(rank):
    return [stored(numbers(rank, t, shape), t) for t in TYPES.split() for shape in SHAPES]


def same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def check_a_message_of_every_type_and_shape():
    for message in (samples, lambda rank: []):
        outgoing.send([tensor(array) for array in message(RANK)], "send")
        for received, expected in zip(incoming.recv("recv"), message(PREVIOUS), strict=True):
            same(to_array(received), expected)


def check_messages_keep_their_order_and_are_copied():
    lengths = [1, FRAME_BYTES // 4 - 12, 3, FRAME_BYTES // 4, FRAME_BYTES // 2 + 5, 2, 70_000, 1]
    for length in lengths:
        sent = tensor(np.arange(length, dtype="float32") + RANK)
        outgoing.send([sent], "send")
        outgoing.wait("wait")
        sent.set(np.zeros(length, "float32"), paddle.CPUPlace())
    received = [incoming.recv("recv")[0] for _ in lengths]
    for value, length in zip(received, lengths):
        same(to_array(value), np.arange(length, dtype="float32") + PREVIOUS)


def check_more_than_a_window_of_data():
    block = tensor(np.full(WINDOW_BYTES // 8, RANK, "uint8"))
    for _ in range(20):
        outgoing.send([block], "send")
        assert to_array(incoming.recv("recv")[0])[-1] == PREVIOUS


def check_all_reduce_of_every_type():
    for dtype in TYPES.split():
        for shape in SHAPES:
            for op in ("sum",) if dtype.startswith("complex") else ("sum", "max"):
                value = tensor(stored(numbers(RANK, dtype, shape), dtype))
                ring.all_reduce(value, "reduce", op)
                expected = getattr(np, op)([numbers(rank, dtype, shape) for rank in ALL], axis=0)
                same(to_array(value), stored(expected, dtype))


def check_collectives_in_one_slot_of_shared_memory_and_in_several():
    """Calls follow each other at once, so a slot that was reused too early would show."""
    full = SLOT_BYTES // 4
    for number, size in enumerate([*[100_000] * 20, full, full + 1, 5 * full - 1]):
        base, root = np.arange(size, dtype="float32") % 999 + number, number % SIZE
        summed, sent = tensor(base + RANK), tensor(base + RANK)
        ring.all_reduce(summed, "reduce")
        ring.broadcast([sent], root, "broadcast")
        same(to_array(summed), SIZE * base + sum(ALL))
        same(to_array(sent), base + root)


def check_collectives_on_uneven_parts():
    for dtype in TYPES.replace("uint16", "bfloat16").split():
        assert_parts_travel(ring, RANK, SIZE, tensor, dtype, adds=dtype != "bool")
    assert_parts_travel(ring, RANK, SIZE, tensor, "float32", large=5 * SLOT_BYTES // 4 + 3)
    assert_parts_travel(ring, RANK, SIZE, tensor, "float32", wire_dtype="float16")


def check_parts_of_other_sizes_are_refused_on_every_rank():
    ones = tensor(np.ones(SIZE + RANK, "float32"))
    uneven = Parts(ones, [1 + RANK] + [1] * (SIZE - 1))
    with pytest.raises(PeerError, match="all-gather of"):
        ring.all_gather([uneven], "gather")
    with pytest.raises(ValueError, match="and expect"):
        ring.all_to_all(uneven, uneven, "deal")


def check_a_sum_that_meets_another_call_is_refused_and_the_next_is_right():
    ones = tensor(np.ones(100, "float32"))
    with pytest.raises(PeerError, match="doing different things"):
        channels.exchange(ALL, "other", None, "other") if RANK else ring.all_reduce(ones, "reduce")
    ring.all_reduce(ones, "reduce")
    same(to_array(ones), np.full(100, SIZE, "float32"))


def check_memory_that_one_rank_cannot_open_is_shared_by_none():
    def meet(payload):
        if RANK == 1 and isinstance(payload, list):
            payload = [payload[0], "of another host", *payload[2:]]
        return world().all_gather(payload)

    assert SharedSlots.among(meet, RANK) is None


def check_all_reduce_in_float16():
    values = [np.random.default_rng(rank).normal(size=999).astype("float32") for rank in ALL]
    value = tensor(values[RANK])
    ring.all_reduce(value, "reduce", wire_dtype="float16")
    rounded = np.sum([each.astype("float16").astype("float64") for each in values], axis=0)
    np.testing.assert_allclose(to_array(value), rounded, atol=1e-6)
    assert len(set(world().all_gather(to_array(value).tobytes()))) == 1


def check_views_into_a_flat_buffer():
    flat = tensor(np.full((8, 20), RANK + 1, "float32"))
    ring.all_reduce(flat._slice(1, 3), "reduce")
    ring.broadcast([flat._slice(5, 7)], SIZE - 1, "broadcast")
    own, total = RANK + 1, SIZE * (SIZE + 1) // 2
    assert to_array(flat)[:, 19].tolist() == [own, total, total, own, own, SIZE, SIZE, own]
    outgoing.send([flat._slice(2, 4)], "send")
    assert to_array(incoming.recv("recv")[0])[:, 0].tolist() == [total, PREVIOUS + 1]


def check_broadcast_of_every_type():
    def values(rank):
        return [*samples(rank), np.arange(50_000) + rank]

    tensors = [tensor(array) for array in values(RANK)]
    ring.broadcast(tensors, 1, "broadcast")
    for value, expected in zip(tensors, values(1)):
        same(to_array(value), expected)


def check_groups_are_reused():
    assert channels.open(RINGS) == groups
    if RANK < 2:
        pair = channels.open_among((0, 1), [(7, (1, 0), True)])[7]
        if RANK:
            pair.send([tensor([4])], "send")
        else:
            assert to_array(pair.recv("recv")[0]).tolist() == [4]


def check_exchange_and_gather():
    assert channels.exchange(ALL, "a", {"r": (RANK,)}, "t") == [{"r": [rank]} for rank in ALL]
    assert channels.exchange(ALL, "b", "é\n" * 500_000, "t") == ["é\n" * 500_000] * SIZE

    def arrays(rank):
        return {"none": np.zeros((0, 2)), f"w{rank}": np.arange(40_000 * rank, dtype="uint16")}

    for rank, found in enumerate(channels.gather_arrays(ALL, "c", arrays(RANK), "t")):
        assert list(found) == list(arrays(rank))
        for name, array in found.items():
            same(array, arrays(rank)[name])


def check_disagreements_are_refused_on_all_ranks():
    doing = "saving" if RANK == 1 else "training"
    with pytest.raises(PeerError, match=r"rank 0.*: training; rank 1: saving"):
        channels.exchange(ALL, doing, None, doing)
    with pytest.raises(PeerError, match=r"sum of 1 .*sum of 2 "):
        ring.all_reduce(tensor(np.ones(1 + RANK, "float32")), "reduce")
    with pytest.raises(TranspileError, match=r"rank 1's value: .* of type set"):
        world().all_gather({1} if RANK == 1 else 1)
    with pytest.raises(TranspileError, match=r"shape \(1,\) on rank 0 and \(2,\) on rank 1"):
        world().reduce_sum(np.ones(1 + RANK))


def check_world():
    here = world()
    assert (paddle.distributed.get_rank(), paddle.distributed.get_world_size()) == (RANK, SIZE)
    assert (here.local_rank, here.is_primary) == (RANK, RANK == 0)
    total = here.reduce_sum(RANK)
    assert (total, type(total)) == (sum(ALL), int)
    assert here.reduce_mean(RANK) == (SIZE - 1) / 2
    same(here.reduce_mean(tensor(np.float32([RANK]))), np.float32([(SIZE - 1) / 2]))
    same(here.reduce_sum(np.full(9000, RANK)), np.full(9000, sum(ALL)))
    assert here.all_gather({RANK: ("a", None)}) == [{rank: ("a", None)} for rank in ALL]
    same(here.broadcast({"x": np.eye(2) * RANK} if RANK else object(), 1)["x"], np.eye(2))


def check_stop_delivers_then_restores_the_environment():
    if RANK == 0:
        outgoing.send([tensor(np.ones(3 * FRAME_BYTES, "uint8"))], "send")
    if RANK == 1:
        assert to_array(incoming.recv("recv")[0]).sum() == 3 * FRAME_BYTES
    session.stop()
    assert dict(os.environ) == environment_before


def check_a_second_session():
    value = tensor([RANK] * 20)
    session.start().channels.open(RINGS)[1].all_reduce(value, "reduce")
    assert to_array(value).tolist() == [sum(ALL)] * 20


for name, check in list(globals().items()):
    if name.startswith("check_"):
        check()
        print("passed", name)
