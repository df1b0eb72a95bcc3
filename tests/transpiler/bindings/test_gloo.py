"""What the channel layer assumes of Paddle's tensors. Groups are tested on real processes."""

import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from transpiler.bindings import gloo
from transpiler.bindings.store import open_store, serve_store
from transpiler.bindings.tensors import from_array, to_array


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


@pytest.fixture
def store_address():
    listener = socket.create_server(("127.0.0.1", 0))
    serve_store(listener)
    return listener.getsockname()


def test_paddles_clients_share_a_store_quietly(store_address, capfd):
    first, second = open_store(*store_address), open_store(*store_address)
    with ThreadPoolExecutor() as pool:
        awaited = pool.submit(first.get, "key")
        second.set("key", "value" * 100_000)
        assert awaited.result(30) == b"value" * 100_000
    assert (first.add("count", 3), second.add("count", -5), first.get("count")) == (3, -2, b"-2")
    assert capfd.readouterr().err == ""


def test_a_store_hangs_up_on_another_protocol_and_goes_on(store_address):
    with socket.create_connection(store_address, timeout=30) as client:
        client.sendall(b"GET ")
        assert client.recv(1) == b""
    assert open_store(*store_address).add("count", 1) == 1
