"""How the ranks of a job find each other, and which network interface they use."""

import contextlib
import fcntl
import os
import resource
import secrets
import socket
import struct
import time
import warnings

from passes.errors import PeerError, TranspileError, TranspileWarning
from transpiler.cluster.environment import LOOPBACK, Membership, is_loopback
from transpiler.comm.exchange import exchange
from transpiler.comm.links import EVERYWHERE, is_own, listener_at
from transpiler.comm.peers import Peers

_TASK = "start-up"
_SIOCGIFADDR = 0x8915  # Linux: read an interface's IPv4 address
_PATIENCE_WITH_NAMES = 20.0  # seconds before a name that does not resolve gets a warning
_PATIENCE_WITH_MASTER = 10.0  # seconds for ranks to come to the address that its name has here


def join(peers: Peers, membership: Membership) -> None:
    """Links every rank to rank 0, and tells each where all the others listen."""
    _allow_descriptors(peers.size)
    links, everyone = peers.links, range(peers.size)
    links.job = membership.job
    if peers.rank == 0:
        _listen_as_master(peers, membership)
        ends = None
    else:
        connection = _dial_master(membership, peers.timeout)
        seen = connection.getpeername()[0]
        ends = [seen if is_own(seen) else connection.getsockname()[0], seen]
        links.adopt(0, connection)
    _, *found = exchange(peers, everyone, "join", ends, _TASK)
    links.listen(None)  # frees the port for the next job
    # A host's own name often resolves to loopback, so go by how other hosts see rank 0's.
    master = next((seen for _, seen in found if not is_loopback(seen)), found[0][0])
    hosts = [master, *(master if is_loopback(host) else host for host, _ in found)]
    if len(set(hosts)) == 1:
        hosts = [LOOPBACK] * peers.size
    if peers.rank == 0:
        listener, port, token = None, membership.master_port, secrets.token_hex(16)
    else:
        listener, token = listener_at(hosts[peers.rank]), None
        port = listener.getsockname()[1]
    has_gloo = bool(os.environ.get("GLOO_SOCKET_IFNAME") or interface_of(hosts[peers.rank]))
    ports, tokens, with_gloo = zip(
        *exchange(peers, everyone, "listen", [port, token, has_gloo], _TASK)
    )
    peers.beyond_gloo = {rank for rank in everyone if not with_gloo[rank]}
    # Jobs may have equal ids, or none, so from here on a greeting needs a token of this one's.
    links.addresses = list(zip(hosts, ports))
    links.job, links.turned_away = tokens[0], ""
    links.listen(listener)


def interface_of(address: str) -> str | None:
    """The interface on which Gloo takes this address. It takes an interface's first."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                own = socket.inet_ntoa(reply[20:24])
                if own == address and len(name) > 1:  # Paddle ignores a shorter name
                    return name
    return None


def _listen_as_master(peers: Peers, membership: Membership) -> None:
    """On the master's address alone, unless it is a name that other hosts know as another.

    A host's own name often stands for loopback there, and some of Kubernetes' operators give
    only their first pod "localhost".
    """
    name, port = membership.master_address, membership.master_port
    address, is_localhost = _resolved(name), name == "localhost"
    # A guess counts all ranks as local if the master is localhost, and otherwise as few as can be.
    is_told = is_localhost or not membership.local_is_guess
    spans_hosts = is_told and membership.local_size < membership.size
    if address != name and is_loopback(address) and spans_hosts:
        address = EVERYWHERE
    peers.links.listen(_server(address, port))
    if address in (name, EVERYWHERE) or _is_reached(peers, by_any=is_localhost):
        return
    if is_localhost and "KUBERNETES_SERVICE_HOST" not in os.environ:
        message = (
            "No rank has joined rank 0 yet. It listens on loopback alone, since its address is "
            '"localhost". If the job has other hosts, set MASTER_ADDR to an address of this one.'
        )
        warnings.warn(message, TranspileWarning, stacklevel=2)
        return
    peers.links.listen(None)
    peers.links.listen(_server(EVERYWHERE, port))


def _resolved(name: str) -> str:
    try:
        return socket.gethostbyname(name)
    except OSError:  # a pod's name resolves only once it runs
        return EVERYWHERE


def _is_reached(peers: Peers, by_any: bool) -> bool:
    """Whether all ranks come soon, or one from another host, or with `by_any` one at all."""
    deadline = time.monotonic() + min(_PATIENCE_WITH_MASTER, peers.timeout / 2)
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):  # a rank has hung up
            hosts = [each.getpeername()[0] for each in peers.links.sockets()]
            if len(hosts) == peers.size - 1 or (by_any and hosts) or not all(map(is_own, hosts)):
                return True
        time.sleep(0.01)
    return False


def _server(address: str, port: int) -> socket.socket:
    try:
        return listener_at(address, port)
    except OSError as error:
        raise TranspileError(
            f"Rank 0 cannot listen on port {port}: {error.strerror}. "
            "Set TRANSPILER_PORT to a free port, on every rank."
        ) from None


def _dial_master(membership: Membership, timeout: float) -> socket.socket:
    host, port = membership.master_address, membership.master_port
    start, patience = time.monotonic(), _PATIENCE_WITH_NAMES
    while True:
        connection = socket.socket()
        connection.settimeout(min(5.0, timeout))
        try:
            connection.connect((host, port))
            if connection.getsockname() == connection.getpeername():
                raise ConnectionRefusedError("nothing listens there")  # TCP lets it dial itself
            return connection
        except OSError as error:
            connection.close()
            waited = time.monotonic() - start
            if isinstance(error, socket.gaierror) and patience < waited <= timeout:
                patience = timeout  # a pod's name resolves only once it runs
                message = (
                    f"Rank 0's host {host!r} does not resolve yet. Waiting up to {timeout:g} s."
                )
                warnings.warn(message, TranspileWarning, stacklevel=2)
            if waited > timeout:
                raise PeerError(
                    f"rank {membership.rank} waited {waited:.0f} s for rank 0 at {_TASK}, on "
                    f"{host}:{port} ({error}). Check that rank 0 runs, and that this is an IPv4 "
                    "address or a name of its host."
                ) from None
            time.sleep(min(1.0, 0.01 + waited / 50))


def _allow_descriptors(size: int) -> None:
    """Rank 0 has a link to every rank, and Gloo two to every member of a ring."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 8 * size + 512
    if soft != resource.RLIM_INFINITY and soft < wanted:
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
