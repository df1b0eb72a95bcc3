import os
import socket

import numpy as np
import paddle
import pytest

from passes.errors import TranspileError
from transpiler.cluster import session
from transpiler.cluster.world import world


@pytest.fixture
def no_sockets(monkeypatch):
    monkeypatch.setattr(socket, "socket", lambda *_: pytest.fail("opened a socket"))
    session.stop()
    yield
    session.stop()


def test_a_world_of_one_needs_no_peers_and_restores_the_environment(no_sockets):
    before = dict(os.environ)
    here = world()
    assert session.start() is session.current()
    assert (here.rank, here.size, here.is_primary, here.is_local_primary) == (0, 1, True, True)
    assert os.environ["PADDLE_TRAINERS_NUM"] == "1"
    here.barrier()
    assert (here.reduce_sum(3), here.reduce_mean(3), here.all_gather("a")) == (3, 3.0, ["a"])
    session.stop()
    assert dict(os.environ) == before


def test_a_pretended_rank_sees_its_own_value_on_all_ranks(no_sockets):
    with session.pretend(2, 4):
        here = world()
        assert session.current().offline
        assert (here.rank, here.size, paddle.distributed.get_rank()) == (2, 4, 2)
        assert (here.reduce_sum(3), here.reduce_mean(0.5), here.broadcast([1])) == (12, 0.5, [1])
        np.testing.assert_array_equal(here.reduce_sum(np.ones(9999)), np.full(9999, 4))
    assert (session.current().offline, paddle.distributed.get_rank()) == (False, 0)


def test_values_keep_their_types(no_sockets):
    value = {1: (2.5, None, True), "k": [b"\xff", np.float32(2), float("inf"), 1j], (0,): "é"}
    back = world().broadcast(value)
    assert back == value
    assert type(back["k"][1]) is np.float32


def test_tensors_come_back_as_arrays(no_sockets):
    with paddle.base.dygraph.guard(), session.pretend(0, 2):
        for dtype in ("float32", "bfloat16"):
            total = world().reduce_sum(paddle.to_tensor([1.5, -2.0]).astype(dtype))
            np.testing.assert_array_equal(total, np.float32([3, -4]), strict=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda here: here.all_gather(object()), "it holds a value of type object"),
        (lambda here: here.all_gather(np.array([None])), "array of type object"),
        (lambda here: here.reduce_sum("text"), "got a str on rank 0"),
        (lambda here: here.broadcast(1, source=1), "Give a rank from 0 to 0"),
    ],
)
def test_refusals(no_sockets, call, message):
    with pytest.raises(TranspileError, match=message):
        call(world())
