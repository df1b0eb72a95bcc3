"""Checks that run on the simulated device, as the ranks of a job: `device_checks.py NAME...`."""

import ctypes
import os
import signal
import sys
import time
import warnings

import numpy as np
import paddle
import pytest

from passes.errors import PeerError, TranspileError, TranspileWarning
from tests.support.uneven_parts import assert_parts_travel
from transpiler.bindings import device_memory
from transpiler.bindings.tensors import from_array, to_array
from transpiler.cluster import session
from transpiler.devices import CustomDevice, accelerator
from transpiler.devices.places import check_executor_place

paddle.enable_static()
job = session.start()
RANK, SIZE = job.membership.rank, job.membership.size
device = accelerator()
HOST = paddle.CPUPlace()
rings = job.channels.open([(1, tuple(range(SIZE)), False), (20, (0, 1), True), (21, (1, 0), True)])
everyone = rings[1]


def put(array):
    tensor = from_array(np.asarray(array), device.place)
    device.synchronize()
    return tensor


def assert_same(tensors, arrays):
    assert len(tensors) == len(arrays)
    for tensor, array in zip(tensors, arrays):
        np.testing.assert_array_equal(to_array(tensor), array, strict=True)


def selection():
    assert (device.name, device.count, device.index) == ("sim", 4, RANK)
    assert device is accelerator("sim") and isinstance(device, CustomDevice)
    assert paddle.get_device() == f"sim:{RANK}"
    assert device.backend == os.environ.get("TRANSPILER_BACKEND", "xccl")
    assert device.dtypes == {"float16", "float32", "float64"}
    assert device.visible_devices_variables == ("SIM_VISIBLE_DEVICES",)
    with pytest.raises(TranspileError, match="only: cpu, sim"):
        accelerator("npu")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLAGS_selected_sims", "3,2")
        device.select(1)
        assert device.place.get_device_id() == 2
        with pytest.raises(TranspileError, match="Local rank 2 has no sim device: there are 2"):
            device.select(2)
        patch.setenv("FLAGS_selected_sims", "4")
        with pytest.raises(TranspileError, match=r"FLAGS_selected_sims is '4'.*sees 4"):
            device.select(0)
        patch.delenv("FLAGS_selected_sims")
        with pytest.raises(TranspileError, match="Local rank 4 has no sim device"):
            device.select(4)
    device.select(RANK)


def executor_places():
    with warnings.catch_warnings(), pytest.MonkeyPatch.context() as patch:
        warnings.simplefilter("error")
        check_executor_place(paddle.static.Executor().place)
        check_executor_place(paddle.CustomPlace("sim", 0))
        with pytest.warns(TranspileWarning, match=f"for sim:3, but this rank trains on sim:{RANK}"):
            check_executor_place(paddle.CustomPlace("sim", 3))
        with pytest.raises(TranspileError, match="TRANSPILER_DEVICE=cpu"):
            check_executor_place(HOST)
        patch.setenv("TRANSPILER_DEVICE", "sim")
        with pytest.warns(TranspileWarning, match="takes precedence"):
            check_executor_place(HOST)


def random_state():
    own = paddle.base.core.default_custom_device_generator(device.place)
    generators = [own, paddle.base.core.default_cpu_generator()]
    device.manual_seed(11)
    assert [device.initial_seed(), *(each.initial_seed() for each in generators)] == [11] * 3
    state = device.get_rng_state()
    drawn = [each.random() for each in generators]
    assert [each.random() for each in generators] != drawn
    device.set_rng_state(state)
    assert [each.random() for each in generators] == drawn


def memory_figures():
    before = device.memory().allocated
    tensor = device_memory.empty_bytes(1 << 20, device.place)
    assert device.memory().allocated - before == 1 << 20
    del tensor
    after = device.memory()
    assert after.allocated == before
    assert min(after.peak_allocated, after.reserved) >= before + (1 << 20)


def streams():
    """Needs streams slow enough that the host is surely ahead."""
    source, target = put(np.ones(4, "float32")), put(np.zeros(4, "float32"))
    device_memory.copy_into(target, source)
    event, other = device.event(), device.stream()
    event.record(device.current_stream())
    other.wait_event(event)
    assert not (event.query() or other.query() or device.current_stream().query())
    device.synchronize()
    assert event.query() and device.current_stream().query()
    other.synchronize()
    assert other.query()
    assert_same([target], [np.ones(4, "float32")])


def messages():
    random = np.random.default_rng(0)

    def mixed():
        return [
            random.normal(size=(3, 5)).astype("float32"),
            random.integers(2, size=7).astype("bool"),
            np.array(random.integers(1 << 40)),
            np.zeros((0, 3), "float32"),
            random.normal(size=(300, 100)),
            random.integers(1 << 16, size=5).astype("uint16"),
            random.normal(size=2).astype("complex64"),
        ]

    single = [[random.normal(size=shape).astype("float16")] for shape in [(2, 3), (2, 3), (3, 2)]]
    sent = [[], mixed(), mixed(), *single, [], mixed()]
    for sender, ring in [(0, 20), (1, 21)]:
        if sender == RANK:
            for arrays in sent:
                # Some are on the host, and the memory of all is free for reuse at once.
                places = [HOST if index % 4 == 1 else device.place for index in range(len(arrays))]
                rings[ring].send(list(map(from_array, arrays, places)), "send")
                put(np.zeros((300, 100)))
            rings[ring].wait("sync")
        elif 1 - sender == RANK:
            received = [rings[ring].recv("receive") for _ in sent]
            rings[ring].wait("sync")
            for tensors, arrays in zip(received, sent):
                assert_same(tensors, arrays)
                assert all(tensor._place().is_custom_place() for tensor in tensors)


def uneven_parts():
    for dtype in ("float32", "float16", "int64", "bool"):
        assert_parts_travel(everyone, RANK, SIZE, put, dtype, adds=dtype != "bool")
    assert_parts_travel(everyone, RANK, SIZE, put, "float32", large=200_000)
    assert_parts_travel(everyone, RANK, SIZE, put, "float32", wire_dtype="float16")
    assert_parts_travel(everyone, RANK, SIZE, lambda array: from_array(array, HOST), "float32")


def collectives():
    def values(rank, dtype):
        return (np.arange(6).reshape(2, 3) * (rank - 0.5) * 2).astype(dtype)

    for place in (device.place, HOST):
        for op, dtype in [("sum", "float32"), ("max", "float64"), ("sum", "int64")]:
            tensor = from_array(values(RANK, dtype), place)
            everyone.all_reduce(tensor, "reduce", op)
            everyone.wait("sync")
            expected = getattr(np, op)([values(rank, dtype) for rank in range(SIZE)], axis=0)
            assert_same([tensor], [expected])

    # 1 + 2**-12 is 1 in float16. A view's neighbours in its bucket must not change.
    bucket = put(np.full(8, 1 + 2**-12, "float32"))
    everyone.all_reduce(bucket._slice(2, 5), "reduce", wire_dtype="float16")
    everyone.all_reduce(put(np.zeros(0, "float32")), "reduce nothing")
    everyone.wait("sync")
    expected = np.full(8, 1 + 2**-12, "float32")
    expected[2:5] = SIZE
    assert_same([bucket], [expected])

    def state(rank):
        return [values(rank, "float32"), np.array(rank == 1), np.zeros(0), values(rank, "int16")]

    tensors = list(map(from_array, state(RANK), [device.place] * 3 + [HOST]))
    everyone.broadcast(tensors, 1, "broadcast")
    everyone.wait("sync")
    assert_same(tensors, state(1))


def stale_until_wait():
    """Needs transfers slow enough that the host is surely ahead."""
    tensor = put(np.ones(4, "float32"))
    everyone.all_reduce(tensor, "reduce")
    assert_same([tensor], [np.ones(4, "float32")])
    everyone.wait("sync")
    assert_same([tensor], [np.full(4, SIZE, "float32")])


def known_shapes():
    """Only the first message of a kind needs a meeting, and another shape is never sent as one."""
    sent = [("a", 3), ("b", 5), ("a", 3), ("a", 3), (None, 2), ("b", 5), (None, 2)]
    arrays = [np.full(size, index, "float32") for index, (_, size) in enumerate(sent)]
    meetings = sum(job._peers.entered.values())
    if RANK == 0:
        for (kind, _), array in zip(sent, arrays):
            rings[20].send([put(array)], "send", kind)
        with pytest.raises(TranspileError, match=r"had the shapes \[\(3,\)\], and now has \[\(5,"):
            rings[20].send([put(arrays[1])], "send", "a")
    elif RANK == 1:
        received = [rings[20].recv("receive", kind)[0] for kind, _ in sent]
        rings[20].wait("sync")
        assert_same(received, arrays)
    assert sum(job._peers.entered.values()) - meetings == (4 if RANK < 2 else 0)
    everyone.before_host_copy("the end")


def receive_overtakes_compute():
    """Rank 1's compute stream waits for a sum that rank 0 joins once both messages are taken."""
    total, message = put(np.ones(4, "float32")), put(np.ones(2, "float32"))
    everyone.all_reduce(total, "connect")
    job.channels.timeout = 10
    if RANK == 0:
        for _ in range(2):
            rings[20].send([message], "send", "kind")
        everyone.before_host_copy("the messages")
        everyone.all_reduce(total, "reduce")
    else:
        rings[20].recv("receive", "kind")
        everyone.all_reduce(total, "reduce")
        everyone.wait("sync")
        rings[20].recv("receive", "kind")
    everyone.before_host_copy("the end")


def late_peer():
    """No meeting comes before a second call, so the clock runs while the device waits."""
    tensor = put(np.ones(4, "float32"))
    everyone.all_reduce(tensor, "connect")
    everyone.before_host_copy("a copy")
    if RANK == 1:
        time.sleep(4)
        return
    job.channels.timeout = 0.3
    everyone.all_reduce(tensor, "the lost sum")
    assert_raises_soon(
        r"waited 0\.3 s for rank 1 at the lost sum", everyone.before_host_copy, "a copy"
    )


def absent_peer():
    if RANK == 0:
        job.channels.timeout = 0.3
        with pytest.raises(PeerError, match=r"waited 0\.3 s for rank 1 at the lost receive"):
            rings[21].recv("the lost receive")
        device.synchronize()  # nothing is stuck on the device
    else:
        time.sleep(1.5)


def assert_raises_soon(message, call, *arguments):
    start = time.monotonic()
    with pytest.raises(PeerError, match=message):
        call(*arguments)
    assert time.monotonic() - start < 20
    print("raised")


def killed_in_transfer():
    everyone.all_reduce(put(np.ones(4, "float32")), "reduce")
    if RANK == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    assert_raises_soon("rank 1 died", everyone.before_host_copy, "sync")


def fails_in_transfer():
    """Rank 1 stays alive. Rank 0 waits for the transfer, and comes to copies that would too."""
    tensor = put(np.ones(4, "float32"))
    everyone.all_reduce(tensor, "reduce")
    if RANK == 1:
        time.sleep(0.3)
        job.channels.abort("out of memory")
        time.sleep(3)
    else:
        assert_raises_soon("out of memory", rings[21].before_host_copy, "a copy")
        assert_raises_soon("out of memory", rings[20].send, [tensor], "a send with a header")
        assert_raises_soon("out of memory", everyone.all_reduce, tensor, "a call with no meeting")


def leaves_in_transfer():
    everyone.all_reduce(put(np.ones(4, "float32")), "reduce")
    if RANK == 1:
        job._peers.close()
        os._exit(0)
    assert_raises_soon("rank 1 exited while", everyone.before_host_copy, "sync")


def hangs_with_the_gil():
    everyone.all_reduce(put(np.ones(4, "float32")), "reduce")
    if RANK == 1:
        time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)
    ctypes.PyDLL(None).sleep(600)


def holds_the_gil_in_a_healthy_job():
    tensor = put(np.ones(4, "float32"))
    everyone.all_reduce(tensor, "reduce")
    ctypes.PyDLL(None).sleep(14)
    everyone.wait("sync")
    assert_same([tensor], [np.full(4, SIZE, "float32")])


def stuck_transfer():
    everyone.all_reduce(put(np.ones(4, "float32")), "reduce")
    with pytest.raises(PeerError, match=r"had not ended after 0\.2 s, at reduce"):
        everyone.before_host_copy("a copy")


for name in sys.argv[1:]:
    globals()[name]()
    print("passed", name)
