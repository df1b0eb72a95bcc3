"""The control links, with threads for ranks."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from passes.errors import PeerError, TranspileError
from transpiler.cluster.environment import Membership
from transpiler.cluster.rendezvous import interface_of, join
from transpiler.comm.exchange import exchange
from transpiler.comm.links import free_port
from transpiler.comm.peers import Peers


def on_ranks(positions, work, timeout=20, port=None):
    """What `work(peers)` returns or raises for each (rank, size)."""
    port = port or free_port()

    def rank_main(position):
        peers = Peers(*position)
        peers.timeout = timeout
        try:
            join(peers, Membership(*position, master_port=port))
            return work(peers)
        except TranspileError as error:
            return error
        finally:
            peers.close()

    with ThreadPoolExecutor(len(positions)) as pool:
        return list(pool.map(rank_main, positions))


def world_of(size):
    return [(rank, size) for rank in range(size)]


def replica_of(peers, degree):
    return range(peers.rank // degree * degree, (peers.rank // degree + 1) * degree)


@pytest.mark.parametrize("size", [48, pytest.param(256, marks=pytest.mark.slow)])
def test_exchanges_in_a_large_world(size):
    def work(peers):
        groups = (range(size), replica_of(peers, 8), replica_of(peers, 2)[::-1])
        return all(exchange(peers, g, "t", peers.rank, "t") == list(g) for g in groups * 3)

    assert on_ranks(world_of(size), work) == [True] * size


@pytest.mark.parametrize("odd_one", [6, 9])
def test_crossed_exchanges_are_found_through_relays(odd_one):
    def work(peers):
        if peers.rank == odd_one:
            return exchange(peers, replica_of(peers, 6), "step", None, "stepping")
        return exchange(peers, range(12), "save", None, "saving")

    for error in on_ranks(world_of(12), work):
        assert isinstance(error, PeerError)
        assert f"rank {odd_one}: stepping" in str(error)
        assert ": saving" in str(error)


def test_a_timeout_names_the_late_rank_behind_the_relay():
    def work(peers):
        peers.timeout = 0.5 if peers.rank == 2 else 20
        time.sleep(1.5 if peers.rank == 5 else 0)
        return exchange(peers, range(6), "t", None, "saving")

    for error in on_ranks(world_of(6), work):
        assert "rank 0 is waiting for rank 5 at saving" in str(error)


@pytest.mark.parametrize(
    ("positions", "message"),
    [
        ([(0, 2), (1, 3)], "rank 1 has a world size of 3, but rank 0 has 2"),
        ([(0, 3), (1, 3), (1, 3)], "two processes both have rank 1"),
        ([(0, 3), (1, 3)], "for rank 2 at start-up"),
        ([(1, 2)], "rank 1 waited 1 s for rank 0 at start-up"),
    ],
)
def test_a_job_that_cannot_form_says_why(positions, message):
    for error in on_ranks(positions, lambda _: None, timeout=1):
        assert message in str(error)


def test_a_taken_port_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        (error,) = on_ranks([(0, 2)], lambda _: None, port=holder.getsockname()[1])
    assert "Set TRANSPILER_PORT" in str(error)


def test_a_stray_connection_is_dropped():
    def work(peers):
        if peers.rank == 0:
            with socket.create_connection(peers.links.addresses[1], timeout=10) as stray:
                stray.sendall(b"GET / HTTP/1.1\r\n\r\n")
                assert stray.recv(1) == b""
        return exchange(peers, (0, 1), "t", peers.rank, "t")

    assert on_ranks(world_of(2), work) == [[0, 1], [0, 1]]


def test_loopback_addresses_are_on_the_loopback_interface():
    assert interface_of("127.0.0.1") == interface_of("127.0.1.1") == "lo"
