"""The control links, with threads for ranks."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from passes.errors import PeerError, TranspileError, TranspileWarning
from tests.support.jobs import free_port
from transpiler.cluster import rendezvous
from transpiler.cluster.environment import Membership
from transpiler.cluster.rendezvous import interface_of, join
from transpiler.comm import links
from transpiler.comm.exchange import exchange
from transpiler.comm.peers import Fault, Peers
from transpiler.comm.socket_ring import SocketRing


def on_ranks(positions, work, timeout=20, port=None):
    """What `work(peers)` returns or raises for each (rank, size), or each Membership."""
    port = port or free_port()

    def rank_main(position):
        member = position if isinstance(position, Membership) else Membership(*position)
        peers = Peers(member.rank, member.size)
        peers.timeout = timeout
        try:
            join(peers, replace(member, master_port=port))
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


@pytest.mark.parametrize(
    "greeting",
    [
        b"GET / HTTP/1.1\r\n",
        b'["hello", [1, 8]]',
        b'["hello", [1, 8, ""]]',
        b'["hello", [0, 2, ""]]',
    ],
)
def test_a_stray_connection_is_dropped(greeting):
    def work(peers):
        if peers.rank == 0:
            with socket.create_connection(peers.links.addresses[1], timeout=10) as stray:
                stray.sendall(greeting + b'\n["trouble", "from a stranger"]\n')
                while stray.recv(4096):
                    pass
        return exchange(peers, (0, 1), "t", peers.rank, "t")

    assert on_ranks(world_of(2), work) == [[0, 1], [0, 1]]


@pytest.mark.parametrize(
    ("stranger", "message"),
    [
        (Membership(1, 2, job="b"), "rank 1 (b) and rank 0 (a) are of different jobs"),
        (Membership(1, 2), "rank 1 (no job id) and rank 0 (a)"),
        (Membership(1, 3, job="a"), "rank 1 has a world size of 3"),
    ],
)
def test_a_stranger_is_turned_away_and_the_job_goes_on(stranger, message):
    def start(member):
        return on_ranks([member], lambda peers: exchange(peers, (0, 1), "t", 7, "t"), port=port)[0]

    port = free_port()
    with ThreadPoolExecutor() as pool:
        first = pool.submit(start, Membership(0, 2, job="a"))
        assert message in str(start(stranger))
        assert start(Membership(1, 2, job="a")) == first.result() == [7, 7]


def test_a_job_on_one_host_listens_on_loopback_alone(monkeypatch):
    bound, create_server = [], socket.create_server

    def noted(address, **options):
        bound.append(socket.gethostbyname(address[0]))
        return create_server(address, **options)

    monkeypatch.setattr(socket, "create_server", noted)
    for is_guess in (False, True):
        members = [Membership(r, 2, r, 2, "localhost", local_is_guess=is_guess) for r in range(2)]
        assert on_ranks(members, lambda peers: peers.rank) == [0, 1]
    assert set(bound) == {"127.0.0.1"}


def test_rank_0_stays_on_loopback_while_a_rank_is_late(monkeypatch):
    def work(peers):
        return peers.links.addresses[0][0]

    def start(rank):
        member = Membership(rank, 2, rank, 2, "localhost", local_is_guess=True)
        return on_ranks([member], work, port=port)

    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setattr(rendezvous, "_PATIENCE_WITH_MASTER", 0)
    port = free_port()
    with ThreadPoolExecutor() as pool, pytest.warns(TranspileWarning, match="loopback") as warned:
        first = pool.submit(start, 0)
        while not warned and not first.done():
            time.sleep(0.01)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.2", port))
        assert start(1) == first.result() == ["127.0.0.1"]


@pytest.mark.parametrize("size", [2, 3])
def test_plain_sockets_stand_in_for_gloo(size):
    def work(peers):
        ring = SocketRing(peers, range(size), "t", None)
        total, most, copy = (rows[peers.rank].copy() for _ in range(3))
        ring.all_reduce(total, "sum")
        ring.all_reduce(most, "max")
        ring.broadcast(copy, 1)
        ring.all_gather(gathered := np.empty(rows.size), rows[peers.rank])
        ring.send(rows[peers.rank, :3], (peers.rank + 1) % size)
        ring.recv(received := np.zeros(4), peers.rank - 1)
        return total, most, copy, gathered, received

    rows = np.random.default_rng(0).normal(size=(size, 500_001))
    for rank, found in enumerate(on_ranks(world_of(size), work)):
        wanted = rows.sum(0), rows.max(0), rows[1], rows.ravel(), [*rows[rank - 1, :3], 0]
        np.testing.assert_equal(found, wanted)


def test_a_name_may_take_until_the_timeout_to_resolve(monkeypatch):
    connect, failures = socket.socket.connect, iter(range(20))

    def late(connection, address):
        if next(failures, None) is not None:
            raise socket.gaierror("Name or service not known")
        connect(connection, address)

    monkeypatch.setattr(socket.socket, "connect", late)
    monkeypatch.setattr(rendezvous, "_PATIENCE_WITH_NAMES", 0.05)
    with pytest.warns(TranspileWarning, match="does not resolve yet") as caught:
        assert on_ranks(world_of(2), lambda peers: peers.rank) == [0, 1]
    assert len(caught) == 1


def test_a_peer_that_reads_nothing_for_a_while_is_not_lost(monkeypatch):
    monkeypatch.setattr(links, "_UNACKNOWLEDGED_MILLISECONDS", 100)
    ended, line = [], bytes(8 << 20)
    own = links.Links(1, 2, print, lambda *end: ended.append(end))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        own.adopt(0, socket.create_connection(listener.getsockname()))
        own.send(0, line)
        time.sleep(1)
        with listener.accept()[0] as peer, peer.makefile("rb") as stream:
            assert not ended and b"hello" in stream.readline() and stream.read(len(line)) == line
            own.abandon()


def test_gloo_can_take_only_the_first_address_of_an_interface():
    assert (interface_of("127.0.0.1"), interface_of("127.0.1.1")) == ("lo", None)


def test_a_failure_is_the_reason_even_if_a_pair_rings_end_comes_first():
    def work(peers):
        if peers.rank == 0:
            peers.post(1, "the ring has ended")
            return peers.left_early([1], "RECV")
        peers.take_from(0, peers.mailbox("the ring has ended", 0), "t")
        time.sleep(0.1)
        peers.report(Fault(1, "failed: a bad label", False))
        return None

    assert "rank 1 failed: a bad label" in str(on_ranks(world_of(2), work)[0])
