"""What the channel layer assumes of Paddle's tensors. Groups are tested on real processes."""

import socket

import numpy as np
import pytest

from transpiler.bindings import gloo
from transpiler.bindings.store import disconnect_clients, open_store
from transpiler.bindings.tensors import from_array, to_array
from transpiler.comm.links import free_port


@pytest.mark.parametrize("dtype", ["bool", "int16", "uint16", "float16", "float64", "complex64"])
def test_a_flat_view_is_the_memory_of_a_slice(dtype):
    tensor = from_array(np.zeros((3, 2), dtype), gloo.HOST)
    view = gloo.flat_view(tensor._slice(1, 2))
    assert (view.dtype, view.shape) == (dtype, (2,))
    view[:] = 1
    assert to_array(tensor).tolist() == [[0, 0], [1, 1], [0, 0]]


def test_overwriting_a_slice_reaches_its_buffer():
    tensor = from_array(np.zeros(4, "float32"), gloo.HOST)
    gloo.overwrite(tensor._slice(1, 3), np.float32([5, 6]))
    assert to_array(tensor).tolist() == [0, 5, 6, 0]


def test_a_store_opens_quietly_before_its_other_users_come(capfd):
    port = free_port()
    host = open_store("127.0.0.1", port, is_host=True)
    host.set("key", "value")
    assert open_store("127.0.0.1", port, is_host=False).get("key") == b"value"
    assert capfd.readouterr().err == ""


def test_a_store_can_be_made_to_hang_up_on_its_clients():
    port = free_port()
    host = open_store("127.0.0.1", port, is_host=True)
    with socket.create_connection(("127.0.0.1", port), timeout=10) as client:
        # A later client's answer shows that the store has accepted this one.
        open_store("127.0.0.1", port, is_host=False).add("count", 1)
        assert host.add("count", 1) == 2
        disconnect_clients()
        assert client.recv(1) == b""
